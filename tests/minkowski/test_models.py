"""The U-Net variants and the CRF, against recorded outputs of the upstream code."""

import pytest
import torch

from segwright.models import load
from segwright.models.losses import compute_cross_entropy
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.crf import MeanFieldCrf, compute_lattice_coords
from segwright.models.minkowski.unet import MinkowskiUNet
from segwright.models.minkowski.variants import VARIANTS
from segwright.models.ops.sparse import SparseTensor, cube, hybrid
from support.clouds import RECORDING_DIRECTORY, load_arrays, load_tensors, write_checkpoint
from support.recorded import generate_state_dict

VARIANT_BY_RECORDING = {
    "res16unet34c": "Res16UNet34C",
    "res16unet34c_k3": "Res16UNet34C",
    "res16unet18_s3dis": "Res16UNet18",
    "res16unet34_s3dis": "Res16UNet34",
    "res16unet14a_synthia": "Res16UNet14A",
    "res16unet18_synthia": "Res16UNet18",
    "resunet14": "ResUNet14",
    "stres16unet14a": "STRes16UNet14A",
    "strestesseract16unet18a": "STResTesseract16UNet18A",
}
PARAMETER_COUNTS = {
    "Res16UNet14": 22131572,
    "Res16UNet14A": 8015092,
    "Res16UNet14A2": 10781684,
    "Res16UNet14B": 8952180,
    "Res16UNet14B2": 12493172,
    "Res16UNet14B3": 13654260,
    "Res16UNet14C": 11910516,
    "Res16UNet14D": 43306356,
    "Res16UNet18": 40993524,
    "Res16UNet18A": 15483764,
    "Res16UNet18B": 17195252,
    "Res16UNet18D": 79865076,
    "Res16UNet34": 57145332,
    "Res16UNet34A": 36598004,
    "Res16UNet34B": 36217076,
    "Res16UNet34C": 37846644,
}


def assert_logits_match(model, recording, key="logits", tolerance=1e-4):
    """Compare with the recording, which has every 16th row, and return all logits."""
    logits = model(recording["coords"], recording["feats"])
    torch.testing.assert_close(logits[::16], recording[key], atol=tolerance, rtol=0)
    return logits


@pytest.mark.parametrize("case", VARIANT_BY_RECORDING)
@torch.no_grad()
def test_upstream_checkpoint_reproduces_logits(case, tmp_path):
    path = write_checkpoint(case, tmp_path)
    recording = load_tensors(case)
    model = load(path)
    assert model.config.name == VARIANT_BY_RECORDING[case]
    assert torch.equal(assert_logits_match(model, recording), model(recording["coords"], recording["feats"]))
    if "logits_legacy" in recording:
        assert_logits_match(load(path, stride_order="legacy"), recording, "logits_legacy")
        cube_model = load(path, block_order="cube")
        offset_order = [hybrid(3).index(offset) for offset in cube(3, 3, 3)]
        for name, kernel in cube_model.named_parameters():
            if name.startswith("block") and len(kernel) == 27:
                kernel.copy_(kernel[offset_order])
        assert_logits_match(cube_model, recording)
    path.unlink()


def test_training_step_matches_recording(tmp_path):
    model = load(write_checkpoint("res16unet34c", tmp_path)).train()
    recording = load_tensors("res16unet34c_train")
    labels = recording["labels"].long()
    logits = assert_logits_match(model, load_tensors("res16unet34c") | recording, tolerance=2e-4)
    loss = compute_cross_entropy(logits, labels.masked_fill(labels == 255, -1))
    assert loss.item() == pytest.approx(recording["loss"].item(), abs=1e-5)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradient_names = load_arrays("res16unet34c_train")["grad_names"]
    expected_norms = dict(zip(gradient_names, recording["grad_norms"].tolist(), strict=True))
    actual_norms = {name: gradient.norm().item() for name, gradient in gradients.items()}
    assert actual_norms == pytest.approx(expected_norms, rel=0.01)
    for key, expected in recording.items():
        prefix, _, name = key.partition(".")
        if prefix == "grad":
            assert (gradients[name] - expected).norm() <= 0.02 * expected.norm()
        elif prefix == "after":
            torch.testing.assert_close(model.state_dict()[name], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", ["bilateral", "trilateral", "lattice7d"])
def test_crf_matches_recording(case):
    recording = {key.removeprefix(f"{case}."): tensor for key, tensor in load_tensors("crf").items()}
    config = MinkowskiUNetConfig(name="Res16UNet14" if case == "bilateral" else "STRes16UNet14")
    crf = MeanFieldCrf(config, 6).eval()
    crf.conv.load_state_dict({"kernel": generate_state_dict("crf", RECORDING_DIRECTORY)[f"{case}.kernel"]})
    unary_logits = recording["unary"].requires_grad_()
    if "rgb" in recording:
        lattice_coords = compute_lattice_coords(recording["coords"], recording["rgb"].float(), config)
    else:
        lattice_coords = recording["lattice"]
    lattice, lattice_indices = SparseTensor.from_rows(lattice_coords, unary_logits)
    logits = crf(unary_logits, lattice.voxels, lattice_indices)
    logits.backward(recording["grad_out"])
    torch.testing.assert_close(logits, recording["out"], atol=1e-4, rtol=0)
    torch.testing.assert_close(unary_logits.grad, recording["grad_unary"], atol=1e-4, rtol=0)
    torch.testing.assert_close(crf.conv.kernel.grad, recording["grad_kernel"], atol=5e-4, rtol=0)


def test_parameter_counts_match_upstream():
    actual_counts = {}
    for name in PARAMETER_COUNTS:
        with torch.device("meta"):
            model = MinkowskiUNet(MinkowskiUNetConfig(name=name), 3, 20)
        actual_counts[name] = sum(parameter.numel() for parameter in model.parameters())
    assert actual_counts == PARAMETER_COUNTS


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.endswith(("50", "INBN", "14", "34F"))])
@pytest.mark.parametrize("voxel_count", [0, 1, 300])
def test_every_parameter_gets_finite_gradient(name, voxel_count):
    config = MinkowskiUNetConfig(name=name, width=0.125, crf=True, crf_spatial_sigma=2, crf_iterations=2)
    model = MinkowskiUNet(config, 3, 5)
    coords = torch.randint(-9, 9, (voxel_count, 1 + config.variant.dimensions))
    logits = model(coords, torch.rand(voxel_count, 3) - 0.5)
    assert logits.shape == (voxel_count, 5)
    logits.sum().backward()
    for parameter_name, parameter in model.named_parameters():
        assert parameter.grad is not None, parameter_name
        assert parameter.grad.isfinite().all(), parameter_name
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@torch.no_grad()
def test_batch_items_are_independent():
    model = MinkowskiUNet(MinkowskiUNetConfig(name="MinkUNetHyper14INBN", width=0.125), 3, 5).eval()
    coords = (torch.rand(2, 20, 20, 20) < 0.05).nonzero()
    feats = torch.rand(len(coords), 3)
    item_mask = coords[:, 0] == 1
    expected = model(coords[item_mask], feats[item_mask])
    torch.testing.assert_close(model(coords, feats)[item_mask], expected, atol=1e-4, rtol=0)
