"""Descriptors of each point's neighborhood at several scales: its shape, and the height above the local ground.

The scales are multiples of the voxel size. The grids cover the whole cloud, and descriptors are computed only for the
requested points. Apart from rounding, their values do not depend on how the points are requested.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from segwright.data.minkowski.voxelize import MAX_CELLS_PER_AXIS, voxelize

# Stored weights depend on all of these values. Each cell size, in voxels, divides the next.
SHAPE_CELL_SIZES = (1 / 32, 2, 4, 8)  # the first only merges duplicates, on which a k-d tree is quadratic
GROUND_CELL_SIZES = (1, 2, 4, 8, 16, 64)
SHAPE_NEIGHBOR_COUNT = 14
GROUND_NEIGHBOR_COUNT = 9
_SHAPE_CHANNELS = 11
# Beyond this cell size only heights are described. Other values would identify a location, which a model memorizes.
_MAX_DETAILED_CELL_SIZE = 8
_DETAILED_GROUND_CHANNELS = 9
_COARSE_GROUND_CHANNELS = 2
_FINE_GROUND_LEVEL_COUNT = 2
_HEIGHT_RESOLUTION = 0.05  # in voxels; the encoding of a length is linear below it and logarithmic above

_MAX_CELL_INDEX = MAX_CELLS_PER_AXIS // 4
_CHUNK_SIZE = 2**12  # points whose neighborhoods are in memory at once


def count_geometry_channels(attribute_count: int) -> int:
    """Return the column count of `LocalGeometry.describe_points`."""
    ground_channels = sum(
        _DETAILED_GROUND_CHANNELS if size <= _MAX_DETAILED_CELL_SIZE else _COARSE_GROUND_CHANNELS
        for size in GROUND_CELL_SIZES
    )
    return len(SHAPE_CELL_SIZES) * (_SHAPE_CHANNELS + attribute_count) + ground_channels


def count_fine_geometry_channels(attribute_count: int) -> int:
    """Return the number of leading columns that depend only on the nearest points."""
    return _SHAPE_CHANNELS + attribute_count + _FINE_GROUND_LEVEL_COUNT * _DETAILED_GROUND_CHANNELS


class _ShapeLevel(NamedTuple):
    """The centroids of the occupied cells of a 3D grid."""

    tree: scipy.spatial.KDTree
    attributes: np.ndarray  # (cell_count, A): the mean of each cell
    cell_indices: np.ndarray  # for each cell of the previous level, or each point


class _GroundLevel(NamedTuple):
    """The occupied cells of a grid in the ground plane."""

    tree: scipy.spatial.KDTree  # of the horizontal coordinates of `lowest_points`
    lowest_points: np.ndarray  # (cell_count, 3)
    max_heights: np.ndarray  # (cell_count,)
    cell_indices: np.ndarray  # for each cell of the previous level, or each point


class LocalGeometry:
    """The multi-scale index of one cloud.

    Args:
        points: At least one finite float64 point, of shape (N, 3), in voxels and with z up.
        attributes: Float32 values of shape (N, A), which are averaged over each neighborhood.
    """

    def __init__(self, points: np.ndarray, attributes: np.ndarray) -> None:
        self._points = points
        self._shape_levels = _build_shape_levels(points, attributes)
        self._ground_levels = _build_ground_levels(points)
        self._channel_count = count_geometry_channels(attributes.shape[1])

    def describe_points(self, indices: np.ndarray) -> np.ndarray:
        """Return the float32 descriptors (len(indices), channel_count). They are invariant to horizontal mirroring."""
        descriptors = np.empty((len(indices), self._channel_count), np.float32)
        # In spatial order, the points of a chunk share most of their cells.
        order = np.argsort(self._ground_levels[0].cell_indices[indices], kind="stable")
        for start in range(0, len(indices), _CHUNK_SIZE):
            rows = order[start : start + _CHUNK_SIZE]
            descriptors[rows] = self._describe_chunk(indices[rows])
        return descriptors

    def _describe_chunk(self, indices: np.ndarray) -> np.ndarray:
        points = self._points[indices]
        shape_groups = []
        cells = indices
        for shape_level in self._shape_levels:
            cells = shape_level.cell_indices[cells]
            shape_groups.append(_describe_shape(shape_level, cells, points))
        ground_groups = []
        cells = indices
        for ground_level, cell_size in zip(self._ground_levels, GROUND_CELL_SIZES, strict=True):
            cells = ground_level.cell_indices[cells]
            ground_groups.append(_describe_ground(ground_level, cell_size, cells, points))
        groups = [shape_groups[0], *ground_groups, *shape_groups[1:]]  # the fine columns are first
        return np.array([column for group in groups for column in group], np.float32).T


def _build_tree(points: np.ndarray) -> scipy.spatial.KDTree:
    return scipy.spatial.KDTree(points, 16, compact_nodes=False, balanced_tree=False)


def _build_shape_levels(points: np.ndarray, attributes: np.ndarray) -> list[_ShapeLevel]:
    levels = []
    point_counts = np.ones(len(points), np.float32)
    for cell_size in SHAPE_CELL_SIZES:
        # The finest grid cannot span the distance to an outlier, such as (0, 0, 0) in a survey, so cell indices wrap.
        cell_indices = voxelize(np.fmod(points, _MAX_CELL_INDEX * cell_size), cell_size).voxel_indices
        cell_counts = np.bincount(cell_indices, point_counts).astype(np.float32)
        points = _average_cells(points, point_counts, cell_indices, cell_counts)
        attributes = _average_cells(attributes, point_counts, cell_indices, cell_counts)
        point_counts = cell_counts
        levels.append(_ShapeLevel(_build_tree(points), attributes, cell_indices))
    return levels


def _average_cells(
    values: np.ndarray, weights: np.ndarray, cell_indices: np.ndarray, cell_weights: np.ndarray
) -> np.ndarray:
    """Return the weighted mean of the rows of `values` (N, C) in each cell, with the same dtype."""
    means = np.empty((len(cell_weights), values.shape[1]), values.dtype)
    for index, column in enumerate(values.T):
        means[:, index] = np.bincount(cell_indices, column * weights) / cell_weights
    return means


def _build_ground_levels(points: np.ndarray) -> list[_GroundLevel]:
    levels = []
    heights = points[:, 2]
    for cell_size in GROUND_CELL_SIZES:
        grid = voxelize(points, cell_size, np.diag([1.0, 1.0, 0.0]))
        cell_indices = grid.voxel_indices
        min_heights = np.full(len(grid.coords), np.inf)
        np.minimum.at(min_heights, cell_indices, points[:, 2])
        max_heights = np.full(len(grid.coords), -np.inf)
        np.maximum.at(max_heights, cell_indices, heights)
        candidates: np.ndarray = np.flatnonzero(points[:, 2] == min_heights[cell_indices])
        # Equal heights are common. Ordering them by position makes the result independent of the order of the points.
        candidates = candidates[np.lexsort((points[candidates, 0], points[candidates, 1], cell_indices[candidates]))]
        points = points[candidates[np.diff(cell_indices[candidates], prepend=-1) != 0]]
        heights = max_heights
        levels.append(_GroundLevel(_build_tree(points[:, :2]), points, max_heights, cell_indices))
    return levels


def _find_neighbors(tree: scipy.spatial.KDTree, cells: np.ndarray, count: int) -> np.ndarray:
    """Return the indices (len(cells), min(count, tree.n)) of each cell's nearest cells, itself included."""
    neighbors: np.ndarray = tree.query(tree.data[cells], min(count, tree.n))[1]
    return neighbors.reshape(len(cells), -1)


def _encode_length(lengths: np.ndarray) -> np.ndarray:
    return np.asarray(np.arcsinh(lengths.astype(np.float32) / _HEIGHT_RESOLUTION) / 4)


def _describe_shape(level: _ShapeLevel, point_cells: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
    """Return columns from the covariance of each neighborhood, the point's position in it, and its mean attributes."""
    cells, rows = np.unique(point_cells, return_inverse=True)
    neighbors = _find_neighbors(level.tree, cells, SHAPE_NEIGHBOR_COUNT)
    positions = level.tree.data[neighbors.T]  # (neighbor_count, cell_count, 3)
    centers = positions.mean(0)
    offsets = positions - centers
    covariances = offsets.transpose(1, 2, 0) @ offsets.transpose(1, 0, 2) / len(offsets)
    variances, axes = np.linalg.eigh(covariances)
    thickness, width, length = np.sqrt(variances.clip(0)).T + 1e-3
    normals = axes[:, :, 0] * np.where(axes[:, 2:, 0] < 0, -1, 1)
    cell_columns = [
        width / length,
        thickness / length,
        _encode_length(thickness),
        _encode_length(length),
        _encode_length(np.sqrt(covariances[:, 2, 2])),
        np.sqrt((1 - normals[:, 2] ** 2).clip(0)),
        np.abs(axes[:, 2, 2]),
        *level.attributes[neighbors.T].mean(0).T,
    ]
    point_offsets = points - centers[rows]
    return [
        *(column[rows] for column in cell_columns),
        _encode_length(point_offsets[:, 2]),
        _encode_length(point_offsets[:, 2] - offsets[:, :, 2].min(0)[rows]),
        _encode_length(offsets[:, :, 2].max(0)[rows] - point_offsets[:, 2]),
        # The sign of a wall's normal is arbitrary, so the distance to the plane fades with the slope.
        _encode_length(np.einsum("ij,ij->i", point_offsets, normals[rows]) * normals[rows, 2]),
    ]


def _describe_ground(
    level: _GroundLevel, cell_size: int, point_cells: np.ndarray, points: np.ndarray
) -> list[np.ndarray]:
    """Return columns that relate each point to the lowest and highest points of the cells around it."""
    cells, rows = np.unique(point_cells, return_inverse=True)
    neighbors = _find_neighbors(level.tree, cells, GROUND_NEIGHBOR_COUNT).T
    origins = level.lowest_points[cells]
    offsets = (level.lowest_points[neighbors] - origins).astype(np.float32)
    x, y, z = np.ascontiguousarray(offsets.transpose(2, 0, 1))  # each (neighbor_count, cell_count)
    point_x, point_y, point_z = np.ascontiguousarray((points - origins[rows]).T, np.float32)
    slope_x, slope_y, intercept, roughness = _fit_lower_planes(x, y, z, cell_size)
    heights = [
        _encode_length(point_z - z.min(0)[rows]),
        _encode_length(point_z - intercept[rows] - slope_x[rows] * point_x - slope_y[rows] * point_y),
    ]
    if cell_size > _MAX_DETAILED_CELL_SIZE:
        return heights
    distances = np.hypot(x[:, rows] - point_x, y[:, rows] - point_y) + cell_size / 4
    drop_slopes = (point_z - z[:, rows]) / distances
    return [
        *heights,
        _encode_length(point_z),
        _encode_length(point_z - np.sort(z, 0)[len(z) // 2][rows]),
        _encode_length(level.max_heights[point_cells] - points[:, 2]),
        _encode_length(level.max_heights[neighbors].max(0)[rows] - points[:, 2]),
        _encode_length(drop_slopes.max(0)),
        _encode_length(np.hypot(slope_x, slope_y))[rows],
        _encode_length(roughness)[rows],
    ]


def _fit_lower_planes(x: np.ndarray, y: np.ndarray, z: np.ndarray, cell_size: int) -> tuple[np.ndarray, ...]:
    """Fit z = slope_x * x + slope_y * y + intercept to each column, with less weight on the points above the plane.

    Returns:
        `slope_x`, `slope_y`, `intercept` and the mean absolute residual, each of shape (cell_count,).
    """
    distance_weights = 1 / (1 + (x * x + y * y) / cell_size**2)
    residuals = (z - z.min(0)) / 4
    for _ in range(3):
        weights = distance_weights / (1 + np.square(residuals.clip(0) / (0.1 * cell_size)))
        weights /= weights.sum(0)
        mean_x, mean_y, mean_z = ((weights * values).sum(0) for values in (x, y, z))
        dx, dy, dz = x - mean_x, y - mean_y, z - mean_z
        weighted_x, weighted_y = weights * dx, weights * dy
        xx, xy, xz = ((weighted_x * values).sum(0) for values in (dx, dy, dz))
        yy, yz = ((weighted_y * values).sum(0) for values in (dy, dz))
        ridge = 0.01 * (xx + yy + cell_size**2)  # collinear points determine no plane
        determinants = (xx + ridge) * (yy + ridge) - xy * xy
        slope_x = (xz * (yy + ridge) - yz * xy) / determinants
        slope_y = (yz * (xx + ridge) - xz * xy) / determinants
        residuals = dz - slope_x * dx - slope_y * dy
    return slope_x, slope_y, mean_z - slope_x * mean_x - slope_y * mean_y, np.abs(residuals).mean(0)
