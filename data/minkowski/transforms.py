"""Training augmentations. Every random value comes from the `rng` argument."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from segwright.data.minkowski.cloud import GRAY, PointCloud
from segwright.data.minkowski.config import AugmentationConfig
from segwright.data.minkowski.voxelize import compute_bounds, create_rotation_matrix, find_points_in_cube

AUGMENTATION_PROBABILITY = 0.95  # of the elastic distortion, the color shift and the color noise
DROPOUT_KEEP_FRACTION = 0.8
MAX_ELASTIC_GRID_NODES = 50_000_000


class SquareCrop(NamedTuple):
    """An axis-aligned square in the ground plane, unbounded along the up axis."""

    center: np.ndarray  # (3,)
    half_extent: float


def sample_square_crop(
    cloud: PointCloud, point_count: int, up_axis: int, rng: np.random.Generator
) -> SquareCrop | None:
    """Return the smallest square of `point_count` points around a random labeled point; None if it is all points."""
    if point_count >= len(cloud.points):
        return None
    labeled_indices = np.flatnonzero(cloud.labels >= 0)
    center_index = rng.choice(labeled_indices) if len(labeled_indices) else rng.integers(len(cloud.points))
    center = cloud.points[center_index]
    distances = compute_horizontal_distances(cloud.points, center, up_axis)
    return SquareCrop(center, np.partition(distances, point_count - 1)[point_count - 1])


def sample_point_limit_crop(
    cloud: PointCloud, config: AugmentationConfig, up_axis: int, rng: np.random.Generator
) -> SquareCrop | None:
    """Return the square that `most_points` and `least_share` ask for; None if it is all points."""
    max_point_count = min(len(cloud.points), config.most_points or math.inf)
    return sample_square_crop(cloud, math.ceil(max_point_count * config.least_share ** rng.random()), up_axis, rng)


def find_points_in_square(points: np.ndarray, crop: SquareCrop | None, up_axis: int) -> np.ndarray:
    """Return the indices of the `points` inside `crop`, or all indices if `crop` is None."""
    if crop is None:
        return np.arange(len(points))
    return np.flatnonzero(compute_horizontal_distances(points, crop.center, up_axis) <= crop.half_extent)


def apply_square_crop(cloud: PointCloud, crop: SquareCrop | None, up_axis: int) -> PointCloud:
    """Return the points inside `crop`, or `cloud` itself if `crop` is None."""
    return cloud if crop is None else cloud.select(find_points_in_square(cloud.points, crop, up_axis))


def compute_horizontal_distances(points: np.ndarray, center: np.ndarray, up_axis: int) -> np.ndarray:
    """Return the Chebyshev distance of each point to `center` in the ground plane."""
    offsets = [np.abs(points[:, axis] - center[axis]) for axis in range(3) if axis != up_axis]
    return np.asarray(np.maximum(*offsets))


def apply_elastic_distortion(
    points: np.ndarray, passes: tuple[tuple[float, float], ...], rng: np.random.Generator
) -> np.ndarray:
    """Return `points` (N, 3) displaced by one random field for each (cell size, magnitude) in `passes`."""
    if passes and len(points) and rng.random() < AUGMENTATION_PROBABILITY:
        for cell_size, magnitude in passes:
            lower, upper = compute_bounds(points)
            grid_shape = (upper - lower) // cell_size + 3
            if np.prod(grid_shape) > MAX_ELASTIC_GRID_NODES:
                raise ValueError(
                    f"an elastic cell size of {cell_size} needs more than {MAX_ELASTIC_GRID_NODES:,} grid nodes; "
                    "increase it in data.augment.elastic"
                )
            noise = rng.standard_normal((*grid_shape.astype(int), 3), np.float32)
            points = displace_points(points, noise, cell_size, magnitude)
    return points


def displace_points(points: np.ndarray, noise: np.ndarray, cell_size: float, magnitude: float) -> np.ndarray:
    """Add a smoothed, trilinearly interpolated displacement field to the points.

    Args:
        points: Coordinates of shape (N, 3).
        noise: Float32 field of shape (X, Y, Z, 3). Its first node is one cell below the minimum of `points`.
        cell_size: Spacing of the field's nodes.
        magnitude: Factor on the displacements.

    Returns:
        The displaced points.
    """
    field = torch.from_numpy(noise).permute(3, 0, 1, 2)[None]
    for _ in range(2):
        field = F.avg_pool3d(field, 3, 1, 1)
    node_coords = (points - compute_bounds(points)[0]) / cell_size + 1
    grid = torch.from_numpy(2 * node_coords / np.subtract(noise.shape[:3], 1) - 1).float().flip(1)
    displacements = F.grid_sample(field, grid[None, None, None], align_corners=True).view(3, -1).T
    return np.asarray(points + magnitude * displacements.numpy())


def sample_cube_crop(
    points: np.ndarray, center: np.ndarray | None, config: AugmentationConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of the points in a randomly shifted cube around `center` (default: the bounding box's).

    A cloud whose extent is below `config.crop` is not cropped.
    """
    lower, upper = compute_bounds(points)
    if config.crop is None or (upper - lower).max() < config.crop:
        return np.arange(len(points))
    if center is None:
        center = (lower + upper) / 2
    shift = rng.uniform(-1, 1, 3) * config.crop_shift * (upper - lower)
    return find_points_in_cube(points, center + shift, config.crop)


def sample_linear_transform(config: AugmentationConfig, up_axis: int, rng: np.random.Generator) -> np.ndarray:
    """Return a (3, 3) matrix: random rotations about the three axes in random order, times a random scale."""
    rotations = []
    for axis in range(3):
        max_degrees = config.turn if axis == up_axis else config.tilt
        rotations.append(create_rotation_matrix(axis, rng.uniform(-1, 1) * max_degrees))
    rotation = reduce(np.matmul, [rotations[axis] for axis in rng.permutation(3)])
    return np.asarray(rotation * rng.uniform(1 - config.scale, 1 + config.scale))


def sample_voxel_dropout(voxel_count: int, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of the voxels to keep."""
    if rng.random() < config.dropout:
        return np.sort(rng.permutation(voxel_count)[: int(DROPOUT_KEEP_FRACTION * voxel_count)])
    return np.arange(voxel_count)


def flip_coords_in_place(
    coords: np.ndarray, config: AugmentationConfig, up_axis: int, rng: np.random.Generator
) -> None:
    """Mirror random columns of `coords` (V, 4), including the frame index but never `up_axis`."""
    if len(coords) and rng.random() < config.flip:
        for axis, column in enumerate(coords.T):
            if axis != up_axis and rng.random() < 0.5:
                column[:] = column.max() - column


def jitter_colors(colors: np.ndarray, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Return float32 `colors` (V, 3), from 0 to 255, after random color dropout, auto-contrast, shift and noise."""
    if rng.random() < config.no_colour:
        return np.full_like(colors, GRAY)
    return distort_colors(colors, config, rng)


def distort_colors(colors: np.ndarray, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Like `jitter_colors`, without the color dropout."""
    if rng.random() < config.contrast:
        lower, upper = compute_bounds(colors)
        stretched = np.where(upper > lower, (colors - lower) * 255 / np.maximum(upper - lower, 1e-6), colors)
        colors = colors + rng.random() * (stretched - colors)
    if rng.random() < AUGMENTATION_PROBABILITY:
        colors = (colors + 255 * config.colour_shift * rng.uniform(-1, 1, 3)).clip(0, 255)
    if rng.random() < AUGMENTATION_PROBABILITY:
        colors = (colors + 255 * config.colour_noise * rng.standard_normal(colors.shape, np.float32)).clip(0, 255)
    return colors.astype(np.float32)
