"""Attention within patches of a space-filling curve, with S3DIS's position bias and Utonia's rotary embedding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.minkowski.ptv3.config import ROTARY_GROUP_CHANNELS, PointTransformerConfig
from segwright.models.ops.gpu import ALIGNMENT
from segwright.models.ops.memory import is_cpu_inference

INITIAL_DEVIATION = 0.02
ROTARY_BASE = 10
MAX_AXIS_JITTER = 1.1
MAX_SCALE_JITTER = 1.2
# From 768 queries on, the CPU's fused kernel uses tiles that overflow a 512 KB cache.
CPU_QUERY_CHUNK_SIZE = 512


class Patches(NamedTuple):
    """The voxels of one level, grouped along one curve."""

    rows: Tensor  # (patch_count, length)
    slots: Tensor  # (voxel_count,): the entry of the flattened `rows` whose result each voxel takes
    mask: Tensor | None  # like `rows`, false for padding
    cells: Tensor | None  # (3, voxel_count), for the position bias
    positions: Tensor | None  # (voxel_count, 3), for the rotary embedding

    def iterate_query_ranges(self) -> Iterator[range]:
        """Yield each patch's entries that are in `slots`. Earlier ones are borrowed, and later ones are padding."""
        patch_count, length = self.rows.shape
        query_counts = (self.slots // length).bincount(minlength=patch_count).tolist()
        stops = [length] * patch_count if self.mask is None else self.mask.sum(1).tolist()
        for stop, query_count in zip(stops, query_counts, strict=True):
            yield range(stop - query_count, stop)


def compute_bias_radius(patch_size: int) -> int:
    """Return the largest distance that the position bias resolves. The published 15 relies on the rounding error."""
    return int(2 * (4 * patch_size) ** (1 / 3))


class PositionBias(nn.Module):
    """A learned score for each head, axis and clamped distance between the cells of query and key."""

    def __init__(self, patch_size: int, head_count: int) -> None:
        super().__init__()
        self.radius = compute_bias_radius(patch_size)
        self.rpe_table = nn.Parameter(torch.randn(3 * (2 * self.radius + 1), head_count).mul_(INITIAL_DEVIATION))

    def sum_axis_tables(self) -> Tensor:
        """Return each head's bias for all distances in 3D, so that a pair of voxels needs one lookup and not three."""
        x_table, y_table, z_table = self.rpe_table.T.contiguous().chunk(3, 1)
        return (x_table[:, :, None, None] + y_table[:, None, :, None] + z_table[:, None, None, :]).flatten(1)

    def look_up_bias(self, table: Tensor, query_cells: Tensor, key_cells: Tensor) -> Tensor:
        """Return the bias of shape (patch_count, head_count, query_count, key_count).

        Args:
            table: The result of `sum_axis_tables`.
            query_cells: Integers of shape (3, patch_count, query_count).
            key_cells: Integers of shape (3, patch_count, key_count).
        """
        size = 2 * self.radius + 1
        x, y, z = (query_cells[..., None] - key_cells[..., None, :]).clamp(-self.radius, self.radius) + self.radius
        entries = (x * size + y) * size + z
        return table.index_select(1, entries.flatten()).view(-1, *entries.shape).transpose(0, 1)


class RotaryEmbedding(nn.Module):
    """Rotates pairs of channels by angles proportional to a voxel's position. Each axis has a third of a head."""

    inv_freq: Tensor

    def __init__(self, head_channels: int) -> None:
        super().__init__()
        frequency_count = head_channels // ROTARY_GROUP_CHANNELS
        exponents = -torch.arange(frequency_count, device="cpu") / frequency_count  # slow to import on the meta device
        self.register_buffer("inv_freq", (ROTARY_BASE**exponents).to(torch.get_default_device()))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate `x` of shape (row_count, heads, head_channels) in float32, and return it in its own dtype."""
        if self.training:
            exponents = 2 * torch.rand(4, device=x.device) - 1
            axis_exponents = exponents[:3] * math.log(MAX_AXIS_JITTER) + exponents[3] * math.log(MAX_SCALE_JITTER)
            positions = positions * axis_exponents.exp()
        angles = positions[:, None, :, None] * self.inv_freq  # (row_count, 1, axes, frequencies)
        cosines = angles.cos()
        sines = angles.sin()
        partners = torch.unflatten(x, 2, (3, 2, -1)).flip(3).flatten(2)
        rotated = x * torch.cat([cosines, cosines], 3).flatten(2)
        return rotated.addcmul(partners, torch.cat([-sines, sines], 3).flatten(2)).to(x.dtype)


class PatchAttention(nn.Module):
    """Multi-head self-attention within each patch, through PyTorch's fused kernel."""

    def __init__(self, config: PointTransformerConfig, channels: int) -> None:
        super().__init__()
        self.head_channels = config.shape.head_channels
        self.head_count = channels // self.head_channels
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.rpe = PositionBias(config.patch_size, self.head_count) if config.position_bias else None
        self.rope = RotaryEmbedding(self.head_channels) if config.family == "utonia" else None

    def forward(self, x: Tensor, patches: Patches) -> Tensor:
        """Return the result for `x`, both of shape (voxel_count, channels)."""
        rows = patches.rows.flatten()
        heads = self.qkv(x.index_select(0, rows)).unflatten(1, (3 * self.head_count, self.head_channels))
        if self.rope is not None and patches.positions is not None:
            queries_and_keys, values = heads.split_with_sizes([2 * self.head_count, self.head_count], 1)
            heads = torch.cat([self.rope(queries_and_keys, patches.positions.index_select(0, rows)), values], 1)
        heads = heads.unflatten(0, patches.rows.shape)
        attend = self._attend_patch_by_patch if is_cpu_inference(x) else self._attend_in_one_batch
        output: Tensor = self.proj(attend(heads, patches).reshape(-1, x.shape[1]).index_select(0, patches.slots))
        return output

    def _attend_in_one_batch(self, heads: Tensor, patches: Patches) -> Tensor:
        """Map `heads` of shape (patch_count, length, 3 * head_count, head_channels) to a third as many heads."""
        if not heads.is_cpu and self.head_channels % ALIGNMENT:  # a GPU's fused kernels need aligned heads
            heads = F.pad(heads, (0, -self.head_channels % ALIGNMENT))
        queries, keys, values = heads.transpose(1, 2).chunk(3, 1)
        mask = None if patches.mask is None else patches.mask[:, None, None, :]
        if self.rpe is not None and patches.cells is not None:
            cells = patches.cells[:, patches.rows]
            bias = self.rpe.look_up_bias(self.rpe.sum_axis_tables(), cells, cells).to(heads.dtype)
            mask = bias if mask is None else bias.masked_fill(~mask, -math.inf)
        output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.head_channels**-0.5)
        return output[..., : self.head_channels].transpose(1, 2)

    def _attend_patch_by_patch(self, heads: Tensor, patches: Patches) -> Tensor:
        """Like `_attend_in_one_batch`, but skip the padding and the borrowed queries, whose results stay undefined."""
        output = heads.new_empty(*patches.rows.shape, self.head_count, self.head_channels)
        table = None if self.rpe is None else self.rpe.sum_axis_tables().to(heads.dtype)
        for index, query_range in enumerate(patches.iterate_query_ranges()):
            queries, keys, values = heads[index, None, : query_range.stop].transpose(1, 2).contiguous().chunk(3, 1)
            for start in query_range[::CPU_QUERY_CHUNK_SIZE]:
                chunk = slice(start, start + CPU_QUERY_CHUNK_SIZE)
                bias = None
                if self.rpe is not None and table is not None and patches.cells is not None:
                    cells = patches.cells[:, patches.rows[index, None, : query_range.stop]]
                    bias = self.rpe.look_up_bias(table, cells[..., chunk], cells)
                result = F.scaled_dot_product_attention(queries[:, :, chunk], keys, values, bias)
                output[index, start : start + result.shape[2]] = result[0].transpose(0, 1)
        return output
