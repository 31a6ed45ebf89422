"""Decode a large map tile by tile. The decoder runs only near observed cells, since all other logits are constant."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Edge length of a tile in cells, without the margin for the receptive field
CPU_TILE_SIZE = 148
GPU_TILE_SIZE = 756


class Box(NamedTuple):
    """A rectangle of cells. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Box | None":
        """Return the bounding box of the true cells in an (H, W) mask, or None if there is none."""
        rows = mask.any(1).nonzero()[:, 0].tolist()
        columns = mask.any(0).nonzero()[:, 0].tolist()
        return cls(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1) if rows else None

    @classmethod
    def from_cells(cls, rows: Tensor, columns: Tensor) -> "Box":
        """Return the bounding box of one or more cells."""
        min_row, max_row, min_column, max_column = torch.stack([*rows.aminmax(), *columns.aminmax()]).tolist()
        return cls(min_row, min_column, max_row + 1, max_column + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def expand(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def translate(self, rows: int, columns: int) -> "Box":
        return Box(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def intersect(self, other: "Box") -> "Box":
        return Box(
            max(self.top, other.top),
            max(self.left, other.left),
            min(self.bottom, other.bottom),
            min(self.right, other.right),
        )

    def enclose(self, other: "Box | None") -> "Box":
        """Return the bounding box of this box and `other`."""
        other = other or self
        return Box(
            min(self.top, other.top),
            min(self.left, other.left),
            max(self.bottom, other.bottom),
            max(self.right, other.right),
        )

    def subtract(self, inner: "Box") -> list["Box"]:
        """Return up to four disjoint boxes that cover the cells around `inner`, which lies within this box."""
        boxes = [
            self._replace(bottom=inner.top),
            self._replace(top=inner.bottom),
            inner._replace(left=self.left, right=inner.left),
            inner._replace(left=inner.right, right=self.right),
        ]
        return [box for box in boxes if 0 not in box.shape]

    def get_slices_within(self, outer: "Box") -> tuple[slice, slice]:
        """Return the slices of this box in an array that covers `outer`."""
        return self.translate(-outer.top, -outer.left).slices


def decode_tiles(
    decode_window: Callable[[Tensor], Tensor],
    slots: Tensor,
    region: Box,
    receptive_field_radius: int,
    padding_radius: int,
) -> Iterator[tuple[Box, Tensor]]:
    """Compute the logits of `region`, equal to those of one decoder call on the full map.

    Args:
        decode_window: Maps an (h, w) window of `slots` to float32 logits of shape (classes, h, w).
        slots: (H, W) slot of each cell, or 0 if it is unobserved, on the host.
        region: The cells to decode.
        receptive_field_radius: Number of cells that the decoder reads in each direction.
        padding_radius: Number of cells from the edge of an unobserved map whose logits the zero padding changes.

    Yields:
        Each tile of `region` and its (classes, h, w) logits.
    """
    full_map = Box(0, 0, *slots.shape)
    # Far from observed cells, the logits depend only on the distance to the map's edges, through the zero padding.
    template_size = 2 * padding_radius + 1
    empty_logits = decode_window(torch.zeros_like(slots[:template_size, :template_size]))
    tile_size = CPU_TILE_SIZE if empty_logits.is_cpu else GPU_TILE_SIZE
    template_rows = _map_to_template(slots.shape[0], empty_logits.shape[1], padding_radius, empty_logits.device)
    template_columns = _map_to_template(slots.shape[1], empty_logits.shape[2], padding_radius, empty_logits.device)

    for top in range(region.top, region.bottom, tile_size):
        for left in range(region.left, region.right, tile_size):
            tile = Box(top, left, top + tile_size, left + tile_size).intersect(region)
            row_slice, column_slice = tile.slices
            logits = empty_logits.index_select(1, template_rows[row_slice])
            logits = logits.index_select(2, template_columns[column_slice])
            neighborhood = tile.expand(receptive_field_radius).intersect(full_map)
            observed = Box.from_mask(slots[neighborhood.slices] > 0)
            if observed:
                observed = observed.translate(neighborhood.top, neighborhood.left)
                affected = observed.expand(receptive_field_radius).intersect(tile)
                window = affected.expand(receptive_field_radius).intersect(full_map)
                window_logits = decode_window(slots[window.slices])
                logits[:, *affected.get_slices_within(tile)] = window_logits[:, *affected.get_slices_within(window)]
            yield tile, logits


def _map_to_template(length: int, template_length: int, padding_radius: int, device: torch.device) -> Tensor:
    """Return, for each index along an axis of the map, the template's index with the same distance to the edges."""
    indices = torch.arange(length, device=device)
    return torch.maximum(indices.clamp(max=padding_radius), indices - length + template_length)
