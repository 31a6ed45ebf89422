"""Project a frame's pixels onto the cells of a top-down map.

The world frame has y up. A map's columns run along x and its rows along z. All arithmetic is float32, in the upstream
order of operations, because the last bit of a height can decide which pixel is the highest in a cell.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError
from segwright.common.geometry import MAX_MAP_CELLS
from segwright.models.smnet.config import MapperConfig

HEIGHT_KEY_OFFSET = 1000  # added to heights to make them positive, which rounds them to 61 µm
# Multiples of this many meters are subtracted in float64, so that georeferenced coordinates keep their precision.
_COARSE_OFFSET_STEP = 256


class Projection(NamedTuple):
    """The cell and the height of every pixel. Each tensor has the shape (H, W)."""

    rows: Tensor
    columns: Tensor
    heights: Tensor
    inlier_mask: Tensor


class HighestPoints(NamedTuple):
    """The highest pixel in each cell that a frame observes. Each tensor has the shape (N,)."""

    rows: Tensor
    columns: Tensor
    height_keys: Tensor  # float32 height + HEIGHT_KEY_OFFSET
    pixel_indices: Tensor  # flat

    def select(self, indices: Tensor) -> "HighestPoints":
        """Return the points at `indices`."""
        return HighestPoints(*(tensor[indices] for tensor in self))

    def compute_relative_heights(self, pose: np.ndarray) -> Tensor:
        """Return each point's height above the camera at the (4, 4) `pose`, in meters."""
        heights: Tensor = self.height_keys - (HEIGHT_KEY_OFFSET + pose[1, 3])
        return heights


def project_depth(
    depth: Tensor, pose: np.ndarray, intrinsics: np.ndarray, origin: tuple[float, float], config: MapperConfig
) -> Projection:
    """Back-project a depth image, and assign each pixel to a cell.

    Args:
        depth: (H, W) float32 meters along the optical axis; 0 without a measurement.
        pose: (4, 4) matrix from the camera (x right, y down, z forward) to the world.
        intrinsics: (3, 3) camera matrix.
        origin: x and z of the center of cell (0, 0).
        config: Provides the cell size and the clearance.

    Returns:
        The projection. Its inliers have a depth and lie at most `config.clearance` above the camera.
    """
    (fx, _, cx), (_, fy, cy) = intrinsics[:2, :3].tolist()
    v = torch.arange(depth.shape[0], dtype=torch.float32, device=depth.device)
    u = torch.arange(depth.shape[1], dtype=torch.float32, device=depth.device)
    camera_x = depth * ((u - cx) / fx)
    camera_y = depth * ((v[:, None] - cy) / fy)

    def compute_world_coordinate(axis: int, offset: float = 0) -> Tensor:
        x_weight, y_weight, z_weight, translation = map(float, pose[axis])
        rotated = torch.mul(camera_x, x_weight).add_(camera_y, alpha=y_weight).add_(depth, alpha=z_weight)
        return rotated.add_(translation - offset)

    def compute_cell_coordinate(axis: int, start: float) -> Tensor:
        coarse_offset = round(start / _COARSE_OFFSET_STEP) * _COARSE_OFFSET_STEP
        distance = compute_world_coordinate(axis, coarse_offset).sub_(start - coarse_offset)
        return torch.round(distance.div_(config.cell)).int()

    heights = compute_world_coordinate(1)
    inlier_mask = (depth > 0) & (heights <= float(np.float32(pose[1, 3])) + config.clearance)
    return Projection(
        compute_cell_coordinate(2, origin[1]), compute_cell_coordinate(0, origin[0]), heights, inlier_mask
    )


def select_highest_points(
    projection: Projection, grid_shape: tuple[int, int] | None, *, ego_downsample: bool
) -> HighestPoints:
    """Select the highest inlier of each cell, or the last pixel among equal height keys.

    Args:
        projection: The frame's pixels.
        grid_shape: Rows and columns of the map, outside which pixels are dropped, or None for an unbounded map.
        ego_downsample: Whether to use only every fourth row and column of the frame.

    Returns:
        One point for each observed cell, in the row-major order of the cells.
    """
    rows, columns, heights, inlier_mask = projection
    pixel_indices = torch.arange(rows.numel(), device=rows.device).view_as(rows)
    if ego_downsample:
        rows, columns, heights, inlier_mask, pixel_indices = (image[::4, ::4] for image in (*projection, pixel_indices))
    if grid_shape:
        inlier_mask = inlier_mask & (rows >= 0) & (rows < grid_shape[0]) & (columns >= 0) & (columns < grid_shape[1])
    inlier_indices = inlier_mask.flatten().nonzero()[:, 0]
    rows, columns, heights, pixel_indices = (
        image.flatten().index_select(0, inlier_indices) for image in (rows, columns, heights, pixel_indices)
    )
    if len(inlier_indices) == 0:
        return HighestPoints(rows.long(), columns.long(), heights, pixel_indices)

    min_row, max_row, min_column, max_column = torch.stack([*rows.aminmax(), *columns.aminmax()]).tolist()
    row_count = max_row - min_row + 1
    column_count = max_column - min_column + 1
    check_map_size(row_count, column_count)
    # Positive floats are ordered like their bit patterns. With the height key in the upper 32 bits and the pixel index
    # in the lower 32, a single maximum selects the highest pixel and breaks ties.
    key_bits = (heights + HEIGHT_KEY_OFFSET).clamp_(min=1).view(torch.int32).long()
    packed_keys = key_bits.bitwise_left_shift_(32).add_(pixel_indices)
    cell_indices = (rows - min_row).mul_(column_count).add_(columns - min_column).long()
    cell_maxima = packed_keys.new_zeros(row_count * column_count).scatter_reduce_(0, cell_indices, packed_keys, "amax")
    observed_cells = cell_maxima.nonzero()[:, 0]
    cell_maxima = cell_maxima.index_select(0, observed_cells)
    return HighestPoints(
        rows=observed_cells // column_count + min_row,
        columns=observed_cells % column_count + min_column,
        height_keys=(cell_maxima >> 32).int().view(torch.float32),
        pixel_indices=cell_maxima & 0xFFFFFFFF,
    )


def check_map_size(row_count: int, column_count: int) -> None:
    """Raise `UserError` if a map of this size exceeds MAX_MAP_CELLS."""
    if row_count * column_count > MAX_MAP_CELLS:
        raise UserError(
            f"the map would have {row_count:,} × {column_count:,} cells, and the limit is {MAX_MAP_CELLS:,}. "
            "Check that poses and depth are in meters, or raise model.cell."
        )
