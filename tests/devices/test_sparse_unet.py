"""The sparse U-Net's GPU path: its kernel launches, and its compiled graph."""

import pytest
import torch
from torch.testing import assert_close

from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.unet import MinkowskiUNet
from segwright.models.ops.sparse import SparseConv
from support.kernels import expect_kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def create_model(name, **settings):
    torch.manual_seed(0)
    model = MinkowskiUNet(MinkowskiUNetConfig(name=name, width=0.125, **settings), 3, 5)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                tensor.data.uniform_(0.5, 1.5)
    return model


def create_inputs(row_count, extent, device=DEVICE):
    torch.manual_seed(row_count)
    coords = torch.randint(-extent, extent, (row_count, 4))
    coords[:, 0] %= 2
    return coords.to(device), (torch.rand(row_count, 3) - 0.5).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.exhaustive)], ids=str)
@torch.no_grad()
def test_inference_launches_one_kernel_for_each_layer(dtype):
    pytest.importorskip("triton")
    model = create_model("ResUNet14", block_order="cube").eval()
    expected = model(*create_inputs(12, 2, "cpu"))
    with (
        expect_kernels("search", "sort_key", "block_index", "convolution") as launches,
        torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32),
    ):
        actual = model.to(DEVICE)(*create_inputs(12, 2))
    assert_close(actual.float().cpu(), expected, atol=1e-5 if dtype == torch.float32 else 1e-2, rtol=0)
    layer_count = sum(isinstance(module, SparseConv) for module in model.modules()) - 2  # without the classifier
    assert launches[-layer_count:] == ["convolution"] * layer_count
    assert launches.count("convolution") == layer_count


@pytest.mark.parametrize(
    ("name", "has_crf", "is_training"),
    [
        pytest.param("Res16UNet14A", False, False, marks=pytest.mark.slow),
        pytest.param("Res16UNet14A", False, True, marks=pytest.mark.exhaustive),
        pytest.param("MinkUNetHyper14INBN", True, False, marks=pytest.mark.exhaustive),
    ],
)
def test_static_part_is_one_graph_for_all_voxel_counts(name, has_crf, is_training):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager" if is_training else "eager")(graph, example_inputs)

    def run_model(model, inputs):
        with torch.set_grad_enabled(is_training):
            logits = model(*inputs)
        return logits, *(torch.autograd.grad(logits.square().sum(), list(model.parameters())) if is_training else ())

    torch.compiler.reset()
    eager_model, compiled_model = (
        create_model(name, crf=has_crf, crf_iterations=2).to(DEVICE).train(is_training) for _ in range(2)
    )
    compiled_model.compile_static(backend=record_graph, fullgraph=True)
    for row_count, extent in [(27, 3), (400, 9), (5000, 20)]:  # the first has equal sizes on several levels
        inputs = create_inputs(row_count, extent)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(run_model(compiled_model, inputs), run_model(eager_model, inputs), atol=1e-3, rtol=1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "offset"),
    [("Res16UNet14A", 0), ("STResUNet14", -(2**31) + 9), ("MinkUNetHyper14INBN", 2**20)],
)
def test_accelerator_fallback_matches_cpu(name, offset, monkeypatch):
    """An accelerator builds all levels in one sort, and gathers zeros for missing neighbors."""
    model = create_model(name, crf=True, crf_iterations=1, stem=2).double().eval()
    coords, feats = create_inputs(150, 6, "cpu")
    coords = coords[:, [0, 1, 2, 3, 0][: 1 + model.config.variant.dimensions]]
    coords[::2] += offset  # also the batch index; several keys are needed for the widest range

    def run_model():
        logits = model(coords, feats.double())
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    expected = run_model()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr("segwright.models.ops.sparse.fallback.MAX_GATHERED_ELEMENTS", 50_000)
    for actual, reference in zip(run_model(), expected, strict=True):
        assert (actual - reference).norm() <= 1e-4 * reference.norm() + 1e-9  # the CRF and instance norms use float32
