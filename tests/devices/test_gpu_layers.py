"""The layers that `optimize_for_device` installs for a GPU, and the predictor's cache of weights, run on the CPU."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segwright import load_predictor
from segwright.data.bevcar.preprocess import BevInputs
from segwright.models.bevcar.registry import create_model
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.ops.weight_cache import WeightCache
from segwright.models.spec import TaskModel
from segwright.train.recipes.bevcar import RECIPES

GPU = torch.device("cuda")  # it selects the layers; no tensor is moved


class OperatorTrace(TorchDispatchMode):
    """Records each operator that is not a view, with its tensor arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            self.calls.append((function.overloadpacket.__name__, tensors))
        return function(*args, **(kwargs or {}))


@contextmanager
def run_inference(model):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), model.weight_cache.activate():
        yield


@pytest.fixture(scope="module")
def model_and_trace():
    """A small BEVCar with the published model's unaligned widths, and the operators of its second frame."""
    overrides = {"encoder": "dinov2_small", "multi_scale": True, "feed_forward_width": 36, "heads": 4, "layers": 1}
    model = create_model(RECIPES["demo"].model.apply_overrides(overrides))
    del model.encoder.backbone.blocks[1:]
    model.encoder.backbone.blocks.extend([nn.Identity()] * 11)
    optimize_for_device(model.eval(), GPU)
    model.weight_cache = WeightCache(model)
    inputs = model.create_example_inputs(0)
    inputs |= {name: inputs[name][:, :1] for name in ("images", "intrinsics", "ref_from_cam")}
    with run_inference(model):
        model(**inputs)
    with run_inference(model), OperatorTrace() as trace:
        model(**inputs)
    return model, trace.calls


def test_every_matrix_product_is_aligned(model_and_trace):
    _, calls = model_and_trace
    weight_shapes = {tuple(tensors[-1].shape) for name, tensors in calls if name in ("mm", "addmm")}
    assert (592, 384) in weight_shapes  # the patch embedding
    assert [shape for shape in weight_shapes if shape[0] % 8 or shape[1] % 8] == []


def test_no_operator_reads_only_weights(model_and_trace):
    model, calls = model_and_trace
    weight_addresses = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    names = [
        name
        for name, tensors in calls
        if tensors and all(tensor.untyped_storage().data_ptr() in weight_addresses for tensor in tensors)
    ]
    assert names == ["repeat"]  # VoxelNet fills its output with a bias


@pytest.mark.parametrize("batch_size", [1, 3])
def test_instance_norm_keeps_the_channels_last_layout(batch_size):
    model = TaskModel()
    model.norm = nn.InstanceNorm2d(8)
    x = torch.randn(batch_size, 5, 6, 8).permute(0, 3, 1, 2)
    expected = model.norm(x)
    with OperatorTrace() as trace:
        output = optimize_for_device(model, GPU).norm(x)
    assert_close(output, expected)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert not {"clone", "copy_", "_to_copy"} & {name for name, _ in trace.calls}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(7, 13), (2, 5, 7)),
        (nn.Linear(8, 3, bias=False), (0, 8)),
        (nn.Conv2d(3, 5, 14, 14), (2, 3, 30, 45)),
        (nn.Conv2d(4, 4, 3, 2, 1, groups=2), (2, 4, 9, 8)),
        (nn.Conv3d(2, 3, 3, padding=(0, 1, 1), bias=False), (1, 2, 4, 5, 6)),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
def test_gpu_layer_has_the_outputs_and_gradients_of_its_base_class(layer, shape):
    model = TaskModel()
    model.layer = copy.deepcopy(layer)
    optimize_for_device(model, GPU)
    assert type(model.layer) is not type(layer)
    x = torch.randn(shape, requires_grad=True)
    results = []
    for module in (model.layer, layer):
        output = module(x)
        results.append((output, torch.autograd.grad(output.square().sum(), [x, *module.parameters()])))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("assign", [False, True])
def test_predictor_uses_weights_that_were_loaded_after_its_first_frame(assign, demo_artifacts):
    with torch.inference_mode():
        predictor = load_predictor(demo_artifacts.get_run_directory("bevcar"), device="cpu")
    model = predictor.model
    camera = {
        "intrinsics": [[100, 0, 64], [0, 100, 32], [0, 0, 1]],
        "pose": {"translation": [1, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]},
    }
    image = torch.randint(256, (64, 128, 3), dtype=torch.uint8).numpy()
    batch = predictor.preprocess({"front": image}, {"cameras": {"front": camera}})
    (before,) = predictor.predict_batch(batch)
    model.load_state_dict(model.state_dict() | {"queries": torch.randn_like(model.queries)}, assign=assign)
    with torch.no_grad():
        expected = model(**batch.tensors)[0]
    (after,) = predictor.predict_batch(batch)
    assert torch.equal(after.logits, expected)
    assert not torch.equal(after.logits, before.logits)


def test_predictor_uses_weights_that_a_fused_optimizer_has_changed(demo_artifacts):
    predictor = load_predictor(demo_artifacts.get_run_directory("bevcar"), device="cpu")
    model = predictor.model
    batch = BevInputs(model.create_example_inputs(0), [None])
    (before,) = predictor.predict_batch(batch)
    model(**batch.tensors).mean().backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()  # it does not increment the tensors' versions
    with torch.no_grad():
        expected = model(**batch.tensors)[0]
    (after,) = predictor.predict_batch(batch)
    assert torch.equal(after.logits, expected)
    assert not torch.equal(after.logits, before.logits)


def test_radar_positions_are_not_rounded_under_autocast(model_and_trace):
    _, calls = model_and_trace
    first_product = next(tensors for name, tensors in calls if name == "addmm")
    assert first_product[-1].shape[0] == 8  # the 7 point features and their padding
    assert {tensor.dtype for tensor in first_product} == {torch.float32}
