"""Invariants of the three architectures, on small models with random weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.data.bevcar.transforms import drop_sensors
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models.bevcar.geometry import project_voxels
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.models.bevcar.pretrained import load_pretrained_backbone
from segwright.models.bevcar.registry import create_model
from segwright.models.bevcar.vit_adapter import create_dinov2_backbone
from segwright.models.ops.optimize import optimize_for_device
from segwright.train.recipes.bevcar import RECIPES

VARIANTS = [
    {"radar": "occupancy"},
    {"radar_fields": "all"},
    {"radar": "grid", "radar_fields": "all", "grid.heights": 2},
    {"architecture": "simple_lift_fuse"},
    {"architecture": "simple_lift_fuse", "radar": "none", "multi_scale": False},
    {"architecture": "simple_bev", "radar": "occupancy", "grid.cells": 27},
    {"architecture": "simple_bev", "radar": "grid", "radar_fields": "all"},
    {"architecture": "simple_bev", "radar": "none", "compress_heights": False},
]


def create_model_and_samples(root, **overrides):
    """Return a model without zero weights, its dataset, and two samples with different views and radar points."""
    config = RECIPES["demo"].apply_overrides({"model": overrides, "data.root": root, "data.random_crop": True})
    torch.manual_seed(0)
    model = optimize_for_device(create_model(config.model), torch.device("cpu"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    dataset = open_split(config.data, "train", config.model)
    return model, dataset, [dataset.load_sample(index, np.random.default_rng(index)) for index in (0, 7)]


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"radar": "none", "task": "map"},
        {"radar": "grid"},
        {"radar_occupancy": True, "grid": {"cells": 27, "heights": 5}},
        *VARIANTS,
    ],
    ids=str,
)
@torch.no_grad()
def test_batch_equals_separate_samples(synthetic_nuscenes_root, overrides):
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root, **overrides)
    expected = torch.cat([model.eval()(**dataset.collate([sample]).inputs) for sample in samples])
    assert_close(model(**dataset.collate(samples).inputs), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"learned_queries": False, "learned_fusion_queries": False},
        {"image_queries": False, "learn_loss_weights": True},
        *VARIANTS,
    ],
    ids=str,
)
def test_every_parameter_gets_a_gradient_and_inputs_are_unchanged(synthetic_nuscenes_root, overrides):
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root, flips=True, dropout=0.1, **overrides)
    batch = dataset.collate(samples)
    original_inputs = {name: tensor.clone() for name, tensor in batch.inputs.items()}
    losses = compute_unweighted_losses(model(**batch.inputs), batch.labels, batch.valid, model.classes)
    sum(weight * losses[name] for name, weight in model.loss_weights().items()).backward()
    assert not [name for name, gradient in get_gradients(model).items() if gradient is None]
    assert_close(batch.inputs, original_inputs, atol=0, rtol=0)


@torch.no_grad()
def test_every_flip_is_undone_once(synthetic_nuscenes_root):
    """With symmetric kernels and no strides, a flip that is undone does not change the output."""
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root, flips=True, bev_unet=False)
    for module in model.decoder.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight.copy_(sum(module.weight.flip(dims) for dims in ([], [2], [3], [2, 3])))
    weight = torch.randn(32, 3, 1, 1)
    model.encoder.forward = lambda images: [F.conv2d(F.avg_pool2d(images, stride), weight) for stride in (4, 8, 16, 8)]
    inputs = dataset.collate(samples).inputs
    expected = model.eval()(**inputs)
    model.training = True  # enables flips, while batch norm keeps using its running statistics
    for _ in range(3):
        assert_close(model(**inputs), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("use_sync_batch_norm", [False, True])
def test_gradient_checkpointing_changes_neither_gradients_nor_statistics(synthetic_nuscenes_root, use_sync_batch_norm):
    results = []
    for recompute in (False, True):
        model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root, dropout=0.1, recompute=recompute)
        if use_sync_batch_norm:
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model(**dataset.collate(samples).inputs).square().mean().backward()
        results.append((get_gradients(model), model.state_dict()))
    assert_close(*results)


@torch.no_grad()
def test_padding_rows_and_duplicate_voxels_are_ignored(synthetic_nuscenes_root):
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root)
    inputs = dataset.collate(samples[:1]).inputs
    expected = model.eval()(**inputs)
    features = inputs["voxel_features"]
    coordinates = inputs["voxel_coords"]
    zero_count = torch.zeros_like(inputs["voxel_count"])
    extended_radar = {
        "voxel_features": torch.cat([features, 2 * features[:, :2]], 1),
        "voxel_coords": torch.cat([coordinates, coordinates[:, :1], torch.tensor([[[1, 7, 1]]])], 1),
        "voxel_count": inputs["voxel_count"] + 1,
    }
    assert_close(model(**inputs | extended_radar), expected, atol=2e-4, rtol=0)
    empty_radar = {"voxel_features": features[:, :0], "voxel_coords": coordinates[:, :0], "voxel_count": zero_count}
    logits_without_radar = model(**inputs | empty_radar)
    assert_close(logits_without_radar, model(**inputs | {"voxel_count": zero_count}), atol=2e-4, rtol=0)
    assert (logits_without_radar - expected).abs().max() > 0.1


@pytest.mark.parametrize("architecture", ["transformer", "simple_lift_fuse"])
def test_dropped_camera_equals_an_absent_camera(synthetic_nuscenes_root, architecture):
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root, architecture=architecture)
    inputs = dataset.collate(samples).inputs
    reduced_inputs = inputs | {name: inputs[name][:, [1, 2, 3, 5]] for name in ("images", "intrinsics", "ref_from_cam")}
    with torch.no_grad():
        actual = model.eval()(**drop_sensors(inputs, [0, 4], drop_radar=False))
        assert_close(actual, model(**reduced_inputs), atol=2e-4, rtol=0)
    model.train()(**drop_sensors(inputs, range(6), drop_radar=True)).sum().backward()
    assert all(gradient.isfinite().all() for gradient in get_gradients(model).values())


def test_loss_and_gradient_are_zero_without_valid_cells():
    logits = torch.randn(1, 1, 4, 4, requires_grad=True)
    valid = torch.zeros(1, 4, 4, dtype=torch.bool)
    loss = compute_unweighted_losses(logits, logits > 0, valid, ["vehicle"])["vehicle"]
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@torch.no_grad()
def test_resnet_matches_torchvision(name, tmp_path):
    reference = torchvision.models.get_model(name)
    images = torch.randn(2, 3, 64, 64)
    reference(images)  # updates the running statistics
    state_dict = {key: tensor for key, tensor in reference.state_dict().items() if "num_batches" not in key}
    torch.save(state_dict, tmp_path / "resnet.pth")
    config = RECIPES["demo"].model.apply_overrides({"encoder": name, "resnet_width": 64})
    backbone = create_model(config).encoder.backbone
    load_pretrained_backbone(backbone, str(tmp_path / "resnet.pth"))
    expected = torch.nn.Sequential(*list(reference.eval().children())[:7])(images)
    assert_close(backbone.eval()(images)[-1], expected, atol=1e-3, rtol=1e-4)


def test_backbone_of_another_width_is_rejected(tmp_path):
    save_file(create_dinov2_backbone(64).state_dict(), tmp_path / "vit.safetensors")
    with pytest.raises(UserError, match=r"vit\.safetensors: the state dict does not match.*Shape mismatch"):
        load_pretrained_backbone(create_dinov2_backbone(128), str(tmp_path / "vit.safetensors"))


@pytest.mark.slow
def test_dinov2_is_the_same_in_the_transformers_and_timm_layouts():
    state_dicts = []
    for source in ("facebook/dinov2-small", "vit_small_patch14_dinov2.lvd142m"):
        backbone = create_dinov2_backbone(384)
        load_pretrained_backbone(backbone, source)
        state_dicts.append(backbone.state_dict())
    assert_close(*state_dicts, atol=0, rtol=0)


def test_projection_stays_float32_under_autocast(synthetic_nuscenes_root):
    model, dataset, samples = create_model_and_samples(synthetic_nuscenes_root)
    inputs = dataset.collate(samples).inputs
    arguments = (model.config.grid, inputs["intrinsics"], inputs["ref_from_cam"], 64, 128)
    with torch.autocast("cpu", torch.bfloat16):
        projection = project_voxels(*arguments)
    assert_close(projection, project_voxels(*arguments), atol=0, rtol=0)
