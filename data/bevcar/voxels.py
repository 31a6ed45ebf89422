"""Voxelization of radar points."""

import numpy as np

from segwright.common.geometry import Grid

MAX_POINTS_PER_VOXEL = 10


def voxelize_points(points: np.ndarray, fields: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Group points into one row per occupied voxel, which keeps the voxel's first `MAX_POINTS_PER_VOXEL` points.

    Args:
        points: Array of shape (N, 3): x, y, z in the grid's frame, in meters.
        fields: Array of shape (N, field_count).
        grid: The voxel grid. Points outside it are discarded.

    Returns:
        Float32 features of shape (voxel_count, 10, 3 + field_count + 1): z, y, x in grid coordinates, the fields and
        a constant 1. Int32 coordinates (z, y, x) of shape (voxel_count, 3). Rows are ordered by their first point.
    """
    positions = grid.to_grid_coordinates(points)[:, ::-1].astype(np.float32)  # z, y, x
    rounded_positions = np.rint(positions)
    keep_mask = ((positions > -0.5) & (positions < np.subtract(grid.shape, 0.5))).all(1)
    # The upstream padding occupies these positions, so the published weights were never trained on points there.
    keep_mask &= rounded_positions.any(1) & (positions[:, 0] != 0)
    keep_mask &= np.linalg.norm(positions - grid.to_grid_coordinates(np.zeros(3))[::-1], axis=1) >= 0.1
    coordinates = rounded_positions[keep_mask].astype(np.int32)
    point_features = np.column_stack([positions[keep_mask], fields[keep_mask], np.ones(len(coordinates))])

    keys = np.ravel_multi_index(tuple(coordinates.T), grid.shape)
    _, first_points, voxel_indices, point_counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    sorted_points = np.argsort(keys, kind="stable")
    index_in_voxel = np.arange(len(keys)) - np.repeat(np.cumsum(point_counts) - point_counts, point_counts)
    within_limit = index_in_voxel < MAX_POINTS_PER_VOXEL
    selected_points = sorted_points[within_limit]
    features = np.zeros((len(first_points), MAX_POINTS_PER_VOXEL, point_features.shape[1]), np.float32)
    features[voxel_indices[selected_points], index_in_voxel[within_limit]] = point_features[selected_points]
    row_order = np.argsort(first_points)
    return features[row_order], coordinates[first_points[row_order]]


def scatter_to_dense_grid(features: np.ndarray, coordinates: np.ndarray, grid: Grid) -> np.ndarray:
    """Return an array (field_count + 1, Z, Y, X) with the fields of each voxel's first point and a constant 1."""
    dense_grid = np.zeros((features.shape[2] - 3, *grid.shape), np.float32)
    dense_grid[:, *coordinates.T] = features[:, 0, 3:].T
    return dense_grid
