"""Quantization of points to voxels, and geometry functions on point arrays."""

import math
from typing import NamedTuple

import numpy as np

MAX_CELLS_PER_AXIS = 2**30


class VoxelGrid(NamedTuple):
    coords: np.ndarray  # (V, 3) int32
    first_point_indices: np.ndarray  # (V,): the lowest point index in each voxel
    voxel_indices: np.ndarray  # (N,): the voxel of each point
    origin: np.ndarray  # (3,): the grid cell that has coordinate 0

    def pool_labels(self, point_labels: np.ndarray, mixed_label: int = -1) -> np.ndarray:
        """Return the label of each voxel, or `mixed_label` for a voxel whose points have different labels."""
        labels: np.ndarray = point_labels[self.first_point_indices]
        labels[self.voxel_indices[point_labels != labels[self.voxel_indices]]] = mixed_label
        return labels


def voxelize(
    points: np.ndarray, voxel_size: float, transform: np.ndarray | None = None, *, shift_to_origin: bool = True
) -> VoxelGrid:
    """Quantize points to a grid.

    Args:
        points: Finite float64 coordinates of shape (N, 3).
        voxel_size: Edge length of a voxel.
        transform: Linear map of shape (3, 3), applied to the points first.
        shift_to_origin: Whether to translate the minimum voxel coordinate of each axis to 0.

    Returns:
        The occupied voxels in lexicographic order.
    """
    matrix = (np.eye(3) if transform is None else transform) * (1 / voxel_size)
    cells = matrix @ points.T  # (3, N), so that each axis is contiguous
    np.floor(cells, out=cells)
    lower, upper = compute_bounds(cells.T)
    origin = lower if shift_to_origin else np.zeros(3)
    if max(np.abs(lower - origin).max(), np.abs(upper - origin).max()) >= MAX_CELLS_PER_AXIS:
        raise ValueError(f"its points span more than {MAX_CELLS_PER_AXIS:,} voxels of size {voxel_size}")
    cells -= lower[:, None]
    cells = cells.astype(np.int32)
    extents = [int(extent) + 1 for extent in upper - lower]
    keys = cells[0].astype(np.int64) * extents[1] + cells[1]
    if math.prod(extents) >= 2**63:  # the linear index would overflow: replace the keys of two axes with their ranks
        keys = np.unique(keys, return_inverse=True)[1]
    keys *= extents[2]
    keys += cells[2]
    order = keys.argsort()
    starts_voxel = np.diff(keys[order], prepend=-1) != 0
    first_point_indices = np.minimum.reduceat(order, np.flatnonzero(starts_voxel))
    voxel_indices = np.empty(len(order), np.int32)
    voxel_indices[order] = starts_voxel.cumsum() - 1
    coords = cells[:, first_point_indices].T + (lower - origin).astype(np.int32)
    return VoxelGrid(coords, first_point_indices, voxel_indices, origin)


def create_rotation_matrix(axis: int, degrees: float) -> np.ndarray:
    """Return the (3, 3) matrix of a counterclockwise rotation about coordinate axis `axis`."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    plane_axes = [(axis + 1) % 3, (axis + 2) % 3]
    matrix = np.eye(3)
    matrix[np.ix_(plane_axes, plane_axes)] = [[cos, -sin], [sin, cos]]
    return matrix


def find_points_in_cube(points: np.ndarray, center: np.ndarray, half_extent: float) -> np.ndarray:
    """Return the indices of the points inside the half-open, axis-aligned cube."""
    return np.flatnonzero(((points >= center - half_extent) & (points < center + half_extent)).all(1))


def compute_bounds(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each column of `points` (N, 3), or zeros if N is 0."""
    if not len(points):
        return np.zeros(3), np.zeros(3)
    # Reducing each column separately is ten times as fast as `points.min(0)`.
    lower, upper = np.array([(column.min(), column.max()) for column in points.T]).T
    return lower, upper
