"""Each task's model with one synthetic batch and its loss, at the size of its demo or at the published size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device

from segwright.data.minkowski.synthetic import generate_room
from segwright.data.smnet.crops import Crop, collate_crops
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.models.bevcar.registry import create_model
from segwright.models.esr.losses import compute_step_losses
from segwright.models.esr.registry import MODELS as ESR_MODELS
from segwright.models.esr.registry import create_model as create_event_model
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.losses import compute_pixel_loss
from segwright.models.imagenet_s.registry import MODELS as IMAGENET_S_MODELS
from segwright.models.losses import compute_cross_entropy, compute_lovasz_loss
from segwright.models.minkowski.registry import MODELS as MINKOWSKI_MODELS
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.smnet.registry import MODELS as SMNET_MODELS
from segwright.models.spec import ModelIO, TaskModel
from segwright.train.recipes import bevcar, esr, imagenet_s, minkowski, smnet
from support.recorded import create_model_inputs, load_recording


class Workload(NamedTuple):
    model: TaskModel
    batch: Any
    forward: Callable  # takes the model and the batch
    compute_loss: Callable  # takes the outputs and the batch

    def to(self, device):
        """Return the workload on `device`, with the model optimized in place as the commands do."""
        model = optimize_for_device(self.model.to(device), torch.device(device))
        return self._replace(model=model, batch=send_to_device(self.batch, device))


def _build_model(models, config, in_channels, num_classes):
    return models[config.architecture].build_model(config, ModelIO(in_channels, num_classes))


def _create_bevcar_workload(published):
    config = bevcar.RECIPES["bevcar" if published else "demo"].model
    grid_size = config.grid.cells
    inputs = create_model_inputs(load_recording("inputs"), (448, 896) if published else (64, 128))
    inputs["images"] = (255 * inputs["images"]).byte()
    inputs["voxel_coords"] = inputs["voxel_coords"] % grid_size
    del inputs["radar_grid"]
    labels = torch.rand(1, len(config.classes), grid_size, grid_size) < 0.2

    def compute_loss(logits, batch):
        _, labels = batch
        return sum(compute_unweighted_losses(logits, labels, torch.ones_like(labels[:, 0]), config.classes).values())

    return Workload(
        create_model(config),
        (inputs, labels),
        lambda model, batch: model(**batch[0]),
        compute_loss,
    )


def _create_esr_workload(published):
    sensor_size = (90, 160) if published else (26, 40)
    counts = torch.poisson(torch.full((2, 9, 2, *sensor_size), 0.1))
    return Workload(
        _build_model(ESR_MODELS, esr.RECIPES["esr" if published else "demo"].model, 2, 2),
        (counts.byte(), counts[:, 1:-1].roll(1, 3).byte()),
        lambda model, batch: model(batch[0], every_step=True, clipped=False)[0],
        lambda outputs, batch: compute_step_losses(outputs, batch[1], straight_through=True).sum(),
    )


def _create_bmcnet_workload(published):
    config = esr.RECIPES["bmcnet"].model.apply_overrides({} if published else {"channels": 8, "rounds": 2})
    height, width = (45, 80) if published else (9, 14)
    inputs = torch.poisson(torch.full((2, 9, 2, height, width), 0.1))
    targets = torch.poisson(torch.full((2, 8, 2, 4 * height, 4 * width), 0.1))
    return Workload(
        create_event_model(config, 4),
        (inputs.byte(), targets.byte()),
        lambda model, batch: model(batch[0], every_step=True)[0],
        lambda outputs, batch: compute_step_losses(outputs, batch[1], straight_through=False, clipped=False).sum(),
    )


def _create_imagenet_s_workload(published):
    config = imagenet_s.RECIPES["vit_small_sere"].model if published else SegmenterConfig(backbone="test_vit")
    batch_size = 32 if published else 4
    image_size = 224 if published else 96
    class_count = 920 if published else 5
    images = torch.randint(256, (batch_size, 3, image_size, image_size)).byte()
    labels = torch.randint(class_count, (batch_size, image_size, image_size)).short()
    return Workload(
        _build_model(IMAGENET_S_MODELS, config, 3, class_count),
        (images, labels),
        lambda model, batch: model(batch[0]),
        lambda logits, batch: compute_pixel_loss(logits, batch[1]),
    )


def _generate_room_coords(room_count, published, max_voxel_count=None):
    rng = np.random.default_rng(0)
    voxel_size = 0.02 if published else 0.1
    room_coords = []
    for batch_index in range(room_count):
        points, _, _ = generate_room(rng, (3, 3), 3000) if published else generate_room(rng, (2, 2), 100)
        cells = np.unique((points - points.min(0)) // voxel_size, axis=0)[:max_voxel_count]
        room_coords.append(np.pad(cells, ((0, 0), (1, 0)), constant_values=batch_index))
    return torch.from_numpy(np.concatenate(room_coords)).int()


def _create_minkowski_workload(published):
    coords = _generate_room_coords(9 if published else 2, published)
    return Workload(
        _build_model(MINKOWSKI_MODELS, minkowski.RECIPES["scannet" if published else "demo"].model, 3, 20),
        (coords, torch.rand(len(coords), 3) - 0.5, torch.randint(20, (len(coords),))),
        lambda model, batch: model(*batch[:2]),
        lambda logits, batch: compute_cross_entropy(logits, batch[2]),
    )


def _create_ptv3_workload(published):
    coords = _generate_room_coords(3 if published else 2, published, 102_400)  # the recipe's micro-batch and crop
    config = minkowski.RECIPES["ptv3_scannet"].model.apply_overrides({"width": 1 if published else 0.0625})
    return Workload(
        _build_model(MINKOWSKI_MODELS, config, 6, 20),
        (coords, 2 * torch.rand(len(coords), 6) - 1, torch.randint(20, (len(coords),))),
        lambda model, batch: model(*batch[:2]),
        lambda logits, batch: compute_cross_entropy(logits, batch[2]) + compute_lovasz_loss(logits, batch[2]),
    )


def _create_smnet_workload(published):
    crop_size = 250 if published else 32
    frame_count = 20 if published else 4
    cells_per_frame = 10_000 if published else 300
    channel_count = 64 if published else 4
    cells = torch.cat([torch.randperm(crop_size**2 // 2)[:cells_per_frame] for _ in range(frame_count)])
    crop = Crop(torch.randn(len(cells), channel_count).half(), cells, torch.randint(13, (crop_size, crop_size)).byte())
    return Workload(
        _build_model(SMNET_MODELS, smnet.RECIPES["smnet" if published else "demo"].model, channel_count, 13),
        collate_crops([crop]),
        lambda model, batch: model(*batch.model_inputs),
        lambda logits, batch: compute_cross_entropy(*batch.select_observed(logits)),
    )


WORKLOAD_FACTORIES = {
    "bevcar": _create_bevcar_workload,
    "bmcnet": _create_bmcnet_workload,
    "esr": _create_esr_workload,
    "imagenet_s": _create_imagenet_s_workload,
    "minkowski": _create_minkowski_workload,
    "ptv3": _create_ptv3_workload,
    "smnet": _create_smnet_workload,
}


def create_workload(task, *, published=False):
    """Return the task's workload on the CPU. Noise is added to all weights, since a zero layer blocks gradients."""
    torch.manual_seed(0)
    workload = WORKLOAD_FACTORIES[task](published)
    for parameter in workload.model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return workload
