"""Random inputs for a BEV model, for ONNX export and tests."""

import math

import torch
from torch import Tensor

from segwright.models.bevcar.config import BevModelConfig

POINTS_PER_VOXEL = 10


def create_random_inputs(
    config: BevModelConfig, camera_count: int, image_size: tuple[int, int], seed: int
) -> dict[str, Tensor]:
    """Return one sample from a ring of cameras. The poses, focal length and voxel count all depend on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    inputs = _create_camera_inputs(camera_count, image_size, generator)
    if config.radar != "none":
        inputs |= _create_radar_inputs(config, 200 + 90 * (seed % 8), generator)
    return {name: tensor[None] for name, tensor in inputs.items()}


def _create_camera_inputs(count: int, image_size: tuple[int, int], generator: torch.Generator) -> dict[str, Tensor]:
    height, width = image_size
    focal_length = width * (0.6 + 0.3 * torch.rand((), generator=generator).item())
    intrinsics = torch.eye(4).repeat(count, 1, 1)
    intrinsics[:, :2, :3] = torch.tensor([[focal_length, 0, width / 2], [0, focal_length, height / 2]])
    # The exponential of a skew-symmetric matrix is a rotation. Entry (0, 2) is the angle about the vertical axis.
    angles = 0.05 * torch.randn(count, 3, 3, generator=generator).triu(1)
    angles[:, 0, 2] += torch.arange(count) * (2 * math.pi / count)
    ref_from_cam = torch.eye(4).repeat(count, 1, 1)
    ref_from_cam[:, :3, :3] = torch.linalg.matrix_exp(angles - angles.mT)
    ref_from_cam[:, :3, 3] = 0.3 * torch.randn(count, 3, generator=generator)
    images = torch.randint(256, (count, 3, height, width), dtype=torch.uint8, generator=generator)
    return {"images": images, "intrinsics": intrinsics, "ref_from_cam": ref_from_cam}


def _create_radar_inputs(config: BevModelConfig, voxel_count: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Each voxel has one point."""
    coordinates = torch.stack([torch.randint(size, (voxel_count,), generator=generator) for size in config.grid.shape])
    fields = torch.randn(voxel_count, config.point_feature_count - 4, generator=generator)
    ones = torch.ones(voxel_count, 1)
    if config.radar == "voxelnet":
        features = torch.zeros(voxel_count, POINTS_PER_VOXEL, config.point_feature_count)
        features[:, 0] = torch.cat([coordinates.T.float(), fields, ones], 1)
        return {
            "voxel_features": features,
            "voxel_coords": coordinates.T.int().contiguous(),
            "voxel_count": torch.tensor(voxel_count),
        }
    radar_grid = torch.zeros(config.radar_grid_channels, *config.grid.shape)
    radar_grid[:, *coordinates] = torch.cat([fields, ones], 1).T[-config.radar_grid_channels :]
    return {"radar_grid": radar_grid}
