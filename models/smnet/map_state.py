"""The cells of a map that is being built. Only observed cells have a recurrent state; any other takes 11 bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from segwright.models.smnet.decoding import Box
from segwright.models.smnet.projection import HighestPoints, check_map_size

GROWTH_MARGIN = 128  # extra cells along each edge at which an unbounded map grows


class CellUpdates(NamedTuple):
    """The points of a frame that update their cells. Those of previously unobserved cells come first."""

    points: HighestPoints
    cell_indices: Tensor  # (N,) flat index of each point's cell in the grid of `MapState`
    slots: Tensor  # (N,) row of each point's cell in `MapState.states`
    new_cell_count: int


class MapState:
    """The recurrent state, the height and the color of each observed cell.

    Args:
        shape: Rows and columns of a fixed grid, or None for one that grows with the data.
        state_size: Length of a cell's recurrent state.
        device: Device of `states`. The other tensors are on the host, so that an update never waits for the device.
        min_margin: Number of unobserved cells that a growing grid keeps between an observed cell and its edge.

    Attributes:
        slots: (H, W) int32 row of each cell in `states`. Row 0 means unobserved.
        height_keys: (H, W) float32 height key of each cell's highest point, or 0.
        colors: (H, W, 3) uint8 color of that point.
        grid: The map's cells that these three cover.
        observed_box: The bounding box of the map's observed cells, or None.
    """

    def __init__(
        self, shape: tuple[int, int] | None, state_size: int, device: torch.device, min_margin: int = 0
    ) -> None:
        self.is_unbounded = shape is None
        initial_shape = shape or (0, 0)
        check_map_size(*initial_shape)
        self.grid = Box(0, 0, *initial_shape)
        self.observed_box: Box | None = None
        self.slots = torch.zeros(initial_shape, dtype=torch.int32)
        self.states = torch.zeros(1, state_size, device=device)
        self.height_keys = torch.zeros(initial_shape)
        self.colors = torch.zeros(*initial_shape, 3, dtype=torch.uint8)
        self._slot_count = 1
        self._min_margin = min_margin

    @property
    def observed_cell_count(self) -> int:
        return self._slot_count - 1

    def update_heights(self, points: HighestPoints, tolerance: float = 0) -> CellUpdates:
        """Update the maximum heights, and return the `points` at most `tolerance` meters below their cells' tops."""
        if len(points.rows) > 0:
            points_box = Box.from_cells(points.rows, points.columns)
            if self.is_unbounded:
                self._grow_to_cover(points_box)
            self.observed_box = points_box.enclose(self.observed_box)
        cell_indices = (points.rows - self.grid.top) * self.slots.shape[1] + points.columns - self.grid.left
        slots = self.slots.view(-1)[cell_indices].long()
        height_keys = self.height_keys.view(-1)[cell_indices]
        new_indices = (slots == 0).nonzero()[:, 0]
        revisit_indices = ((slots > 0) & (points.height_keys >= height_keys - tolerance)).nonzero()[:, 0]
        slots[new_indices] = self._allocate_slots(len(new_indices))
        self.slots.view(-1)[cell_indices[new_indices]] = slots[new_indices].int()
        self.height_keys.view(-1)[cell_indices] = height_keys.maximum(points.height_keys)

        order = torch.cat([new_indices, revisit_indices])
        return CellUpdates(points.select(order), cell_indices[order], slots[order], len(new_indices))

    def _allocate_slots(self, count: int) -> Tensor:
        start = self._slot_count
        self._slot_count += count
        if self._slot_count > len(self.states):
            states = self.states.new_empty(self._slot_count * 3 // 2, self.states.shape[1])
            states[:start] = self.states[:start]
            self.states = states
        return torch.arange(start, self._slot_count)

    def _grow_to_cover(self, box: Box) -> None:
        grid = self.grid if self.slots.numel() else Box(box.top, box.left, box.top, box.left)
        grown_grid = Box(
            grid.top - self._compute_padding(grid.top - box.top),
            grid.left - self._compute_padding(grid.left - box.left),
            grid.bottom + self._compute_padding(box.bottom - grid.bottom),
            grid.right + self._compute_padding(box.right - grid.right),
        )
        if grown_grid != grid:
            check_map_size(*grown_grid.shape)
            self.slots = pad_cells(self.slots, grid, grown_grid)
            self.height_keys = pad_cells(self.height_keys, grid, grown_grid)
            self.colors = pad_cells(self.colors, grid, grown_grid)
            self.grid = grown_grid

    def _compute_padding(self, overhang: int) -> int:
        """Return the cells to add at an edge that the points exceed by `overhang` cells, which is negative inside."""
        return overhang + GROWTH_MARGIN if overhang > -self._min_margin else 0


def pad_cells(values: Tensor, box: Box, outer: Box) -> Tensor:
    """Return the `values` (h, w, ...) of the cells of `box` in a tensor that covers `outer`, and is 0 elsewhere."""
    padded = values.new_zeros(*outer.shape, *values.shape[2:])
    padded[box.get_slices_within(outer)] = values
    return padded
