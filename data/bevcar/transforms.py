"""Augmentations: random resize and crop, grid rotation, and simulated sensor failure."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_ZOOM = 0.2


class ResizeCrop(NamedTuple):
    """Resize an image, then crop it to the model's input size. Pixels outside the resized image are black."""

    resized_size: tuple[int, int]  # width, height
    crop_offset: tuple[int, int] = (0, 0)  # left, top


def sample_resize_crop(height: int, width: int, rng: np.random.Generator) -> ResizeCrop:
    """Return a random zoom and shift for a model input of size `height` × `width`."""
    scale = rng.uniform(1 - MAX_ZOOM, 1 + MAX_ZOOM)
    max_shift = int(MAX_ZOOM * height)
    resized_width = int(width * scale)
    resized_height = int(height * scale)
    left = int((resized_width - width) / 2) + int(rng.uniform(-max_shift, max_shift))
    top = int((resized_height - height) / 2) + int(rng.uniform(-max_shift, max_shift))
    return ResizeCrop((resized_width, resized_height), (left, top))


def compute_grid_rotation(ego_from_ref: np.ndarray, ego_from_cam: np.ndarray) -> np.ndarray:
    """Return the rotation (4, 4) about the grid's y axis that aligns its z axis with a camera's viewing direction."""
    x, _, z, _ = np.linalg.inv(ego_from_ref) @ ego_from_cam[:, 2]
    angle = np.arctan2(x, z)
    rotation = np.eye(4)
    rotation[0:3:2, 0:3:2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    return rotation


def drop_sensors(inputs: dict[str, Tensor], camera_indices: Collection[int], *, drop_radar: bool) -> dict[str, Tensor]:
    """Return a copy of the model inputs of a sample or a batch in which some sensors have failed.

    Shapes do not change: a dropped camera gets intrinsics that project every point outside its image.
    """
    intrinsics = inputs["intrinsics"].clone()
    for camera_index in camera_indices:
        intrinsics[..., camera_index, :2, :2] = 0
        intrinsics[..., camera_index, :2, 2] = -1e6
    modified_inputs = inputs | {"intrinsics": intrinsics}
    if drop_radar:
        for name, tensor in inputs.items():
            if name.startswith(("voxel", "radar")):
                modified_inputs[name] = torch.zeros_like(tensor)
    return modified_inputs
