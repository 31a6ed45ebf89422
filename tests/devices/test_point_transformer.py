"""Point Transformer V3's GPU path: batched patches, half precision, synchronizations and the compiled graph."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.network import PointTransformer
from support.commands import ROOT, run_process

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = {"width": 0.0625, "encoder_depths": (2, 1), "decoder_depths": (1,), "patch_size": 32, "drop_path": 0}
SIZES |= {"encoder_channels": (288, 576), "decoder_channels": (288,), "shuffle_curves": False}
FORMS = {"bias": {"position_bias": True, "release": "v1.5.1"}, "utonia": {"variant": "utonia", "decoder": False}}


def create_model(**settings):
    torch.manual_seed(0)
    return PointTransformer(PointTransformerConfig(**SIZES | settings), 4, 5)


def create_inputs(row_counts, device=DEVICE):
    generator = torch.Generator().manual_seed(sum(row_counts))
    batch_indices = torch.arange(len(row_counts)).repeat_interleave(torch.tensor(row_counts))
    coords = torch.column_stack([batch_indices, torch.randint(-9, 9, (sum(row_counts), 3), generator=generator)])
    return coords.to(device), torch.randn(len(coords), 4, generator=generator).to(device)


def compute_logits_and_gradients(model, inputs):
    logits = model(*inputs).float()
    gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
    return logits.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)], ids=str)
@pytest.mark.parametrize("row_counts", [(150, 90), (150, 7)], ids=["full", "padded"])
@pytest.mark.parametrize("form", FORMS)
def test_accelerator_path_matches_cpu(form, row_counts, dtype, tolerance, monkeypatch):
    model = create_model(**FORMS[form]).eval()
    expected = compute_logits_and_gradients(model, create_inputs(row_counts, "cpu"))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        actual = compute_logits_and_gradients(model.to(DEVICE), create_inputs(row_counts))
    for values, expected_values in zip(actual, expected, strict=True):
        assert (values - expected_values).norm() <= tolerance * expected_values.norm()


@pytest.mark.parametrize(
    ("form", "is_training"),
    [pytest.param("utonia", False, marks=pytest.mark.slow), pytest.param("bias", True, marks=pytest.mark.exhaustive)],
)
def test_static_part_is_one_graph_for_all_voxel_counts(form, is_training):
    def run_model(model, inputs):
        with torch.set_grad_enabled(is_training):
            return compute_logits_and_gradients(model, inputs) if is_training else model(*inputs)

    torch.compiler.reset()
    eager_model, compiled_model = (create_model(**FORMS[form]).to(DEVICE).train(is_training) for _ in range(2))
    compiled_model.compile_static(backend="aot_eager" if is_training else "eager", fullgraph=True)
    for row_counts in [(100, 7), (300, 20, 90), (4000, 3)]:
        inputs = create_inputs(row_counts)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(run_model(compiled_model, inputs), run_model(eager_model, inputs), atol=1e-2, rtol=1e-2)


@pytest.mark.exhaustive
def test_training_step_has_only_expected_synchronizations(tmp_path):
    arguments = ["train/minkowski.py", "--out", tmp_path / "run", "model.architecture=ptv3", "model.width=0.0625"]
    arguments += ["data.generated_rooms=3", "data.voxel=0.3", "train.steps=2", "train.batch_size=2"]
    arguments += ["train.micro_batch=2", "train.eval_every=0", "train.save_every=0", "train.log_every=9"]
    report_path = tmp_path / "steps.json"
    commands = json.dumps([arguments], default=str)
    run_process(sys.executable, ROOT / "tests/support/fake_device.py", "fake", report_path, commands)
    assert json.loads(report_path.read_text())[-1]["sync_counts"] == {
        "indices._move_clouds_to_origin": 1,
        "search.compute_bounds": 1,
        "voxels._build_levels_together": 1,
        "indices.compute_indices": 1,
        "update._reduce_step_values": 1,
    }
