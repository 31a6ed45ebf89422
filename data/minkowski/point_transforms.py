"""The augmentations of `data.sampling=point`, on points with z up. Every random value comes from `rng`."""

import numpy as np

from segwright.data.minkowski.config import AugmentationConfig
from segwright.data.minkowski.transforms import apply_elastic_distortion
from segwright.data.minkowski.voxelize import VoxelGrid, compute_bounds, create_rotation_matrix

JITTER_LIMIT = 4  # in standard deviations


def augment_geometry(
    points: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate, scale, mirror, jitter and distort `points` (N, 3).

    Returns:
        The new points, and the orthogonal (3, 3) matrix that transforms their normals.
    """
    orientation = np.eye(3)
    for axis, max_degrees in ((2, config.turn), (0, config.tilt), (1, config.tilt)):
        if max_degrees and rng.random() < config.rotation_probability:
            rotation = create_rotation_matrix(axis, rng.uniform(-max_degrees, max_degrees))
            pivot = np.zeros(3) if axis == 2 else np.mean(compute_bounds(points), 0)
            points = (points - pivot) @ rotation.T + pivot
            orientation = rotation @ orientation
    signs = np.ones(3)
    if rng.random() < config.flip:
        signs[:2] = rng.choice([-1, 1], 2)
    points = points * (signs * rng.uniform(1 - config.scale, 1 + config.scale))
    if config.jitter:
        points += config.jitter * rng.standard_normal(points.shape).clip(-JITTER_LIMIT, JITTER_LIMIT)
    return apply_elastic_distortion(points, config.elastic, rng), signs[:, None] * orientation


def sample_voxel_points(grid: VoxelGrid, rng: np.random.Generator) -> np.ndarray:
    """Return the index of one uniformly drawn point for each voxel."""
    order = rng.permutation(len(grid.voxel_indices))
    ranks = np.zeros(len(grid.coords), np.int64)
    np.maximum.at(ranks, grid.voxel_indices[order], np.arange(len(order)))
    return np.asarray(order[ranks])


def sample_sphere_crop(points: np.ndarray, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of the `points` (V, 3), one for each voxel, that are nearest to a random one."""
    indices = np.arange(len(points))
    for count in (max(int(config.sphere_fraction * len(points)), 1), config.sphere_voxels or len(points)):
        if count < len(indices):
            distances = np.square(points[indices] - points[rng.choice(indices)]).sum(1)
            indices = indices[np.sort(distances.argpartition(count - 1)[:count])]
    return indices
