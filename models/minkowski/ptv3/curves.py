"""Positions along the z-order and Hilbert curves, computed with bitwise operations on integers."""

import torch
from torch import Tensor

MAX_DEPTH = 21  # bits per axis: three axes fill an int64

# Each step splits the groups of bits in half, until two zeros follow every bit.
_SPREAD_STEPS = (
    (32, 0x001F_0000_0000_FFFF),
    (16, 0x001F_0000_FF00_00FF),
    (8, 0x100F_00F0_0F00_F00F),
    (4, 0x10C3_0C30_C30C_30C3),
    (2, 0x1249_2492_4924_9249),
)


def compute_curve_codes(cells: Tensor, depths: Tensor, max_depth: int) -> Tensor:
    """Compute each cell's position along the four `CURVES`, without a host synchronization.

    Args:
        cells: Non-negative integers of shape (N, 3).
        depths: The bits per axis of each cell's curves, of shape (N,). The Hilbert curve's orientation depends on it.
        max_depth: An upper bound of `depths`, at most `MAX_DEPTH`.

    Returns:
        Int64 codes of shape (4, N).
    """
    x, y, z = cells.int().unbind(1)
    axes = [torch.stack([x, y]), torch.stack([y, x]), torch.stack([z, z])]  # the second curve exchanges x and y
    hilbert_codes = _interleave_bits(_apply_hilbert_transform(axes, depths.int(), max_depth))
    for shift in (1, 2, 4, 8, 16, 32):  # decode the Gray code
        hilbert_codes ^= hilbert_codes >> shift
    return torch.cat([_interleave_bits(axes), hilbert_codes])


def _apply_hilbert_transform(axes: list[Tensor], depths: Tensor, max_depth: int) -> list[Tensor]:
    """Return the axes whose interleaved bits are the Gray code of the Hilbert position (Skilling, 2004)."""
    axes = [axis.clone() for axis in axes]
    first_axis = axes[0]
    for bit in range(max_depth - 1, 0, -1):
        lower_bits = (depths > bit).int() * ((1 << bit) - 1)
        for axis in axes:
            inverted_bits = (axis >> bit & 1) * lower_bits
            first_axis ^= inverted_bits
            if axis is not first_axis:
                exchanged_bits = (first_axis ^ axis) & (lower_bits ^ inverted_bits)
                first_axis ^= exchanged_bits
                axis.bitwise_xor_(exchanged_bits)
    return axes


def _interleave_bits(axes: list[Tensor]) -> Tensor:
    """Return integers in which bit i of the three axes is bit 3i + 2, 3i + 1 and 3i."""
    spread = torch.stack(axes).long()
    for shift, mask in _SPREAD_STEPS:
        spread.bitwise_or_(spread << shift).bitwise_and_(mask)
    return spread[0] << 2 | spread[1] << 1 | spread[2]
