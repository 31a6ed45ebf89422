"""Deformable attention, and the transformer layers on the BEV grid."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.geometry import CameraViews, compute_cell_centers
from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.gpu import apply_relu_mlp
from segwright.models.ops.memory import apply_in_cpu_chunks
from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast

type LevelShapes = Sequence[tuple[int, int]]


class DeformableAttention(CachingModule):
    """Each query samples a few points on every level, at learned offsets from its reference point."""

    def __init__(self, width: int, head_count: int, level_count: int, point_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.level_count = level_count
        self.point_count = point_count
        self.sampling_offsets = nn.Linear(width, head_count * level_count * point_count * 2)
        self.attention_weights = nn.Linear(width, head_count * level_count * point_count)
        self.value_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, width)

        # Initially, each head attends uniformly to points along its own direction. The CPU computes them, since
        # arithmetic on the meta device imports the compiler.
        angles = torch.arange(head_count, device="cpu") * (2 * math.pi / head_count)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions = directions / directions.abs().amax(-1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, point_count + 1, device="cpu")[:, None]
        with torch.no_grad():
            self.sampling_offsets.bias.copy_(offsets.repeat(1, level_count, 1, 1).flatten())
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(parameter)
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(self, queries: Tensor, reference_points: Tensor, tokens: Tensor, shapes: LevelShapes) -> Tensor:
        """Attend from `queries` (N, Q, C) at `reference_points` (Q, 2) to the levels in `tokens` (N, pixels, C)."""
        image_count, query_count, _ = queries.shape
        image_indices = torch.arange(image_count * query_count, device=queries.device) // query_count
        reference_points = reference_points.repeat(image_count, 1)[:, None, None]
        values = self._sample_values(queries.flatten(0, 1), image_indices, reference_points, tokens, shapes)
        output: Tensor = self.output_proj(values.view(image_count, query_count, -1))
        return output

    def _sample_values(
        self, queries: Tensor, image_indices: Tensor, reference_points: Tensor, tokens: Tensor, shapes: LevelShapes
    ) -> Tensor:
        values = self.value_proj(tokens).unflatten(-1, (self.head_count, -1))
        queries = cast_for_autocast(queries)  # each layer would save its own copy for the backward pass
        offsets = self.sampling_offsets(queries).unflatten(1, (self.head_count, self.level_count, self.point_count, 2))
        weights = self.attention_weights(queries).unflatten(1, (self.head_count, -1)).softmax(-1)
        weights = weights.unflatten(2, (self.level_count, self.point_count))
        return multi_scale_deformable_attention(values, shapes, image_indices, reference_points, offsets, weights)


class GridAttention(DeformableAttention):
    """Attention from one BEV map to another, or to itself."""

    def __init__(self, config: BevModelConfig) -> None:
        super().__init__(config.width, config.heads, level_count=1, point_count=4)
        self.grid_size = config.grid.cells
        self.is_transposed = config.transposed_attention

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:  # type: ignore[override]
        reference_points = self.compute_once("reference points", lambda: self._compute_reference_points(queries.device))
        return super().forward(queries, reference_points, tokens, [(self.grid_size, self.grid_size)])

    def _compute_reference_points(self, device: torch.device) -> Tensor:
        centers = compute_cell_centers(self.grid_size, self.grid_size, device)
        return centers.flip(1) if self.is_transposed else centers


class ImageAttention(DeformableAttention):
    """Attention from each grid column to the cameras that see it, with one point per height."""

    def __init__(self, config: BevModelConfig, level_count: int) -> None:
        super().__init__(config.width, config.heads, level_count, point_count=config.grid.heights)
        self.output_proj.reset_parameters()

    def forward(  # type: ignore[override]
        self, queries: Tensor, views: CameraViews, tokens: Tensor, shapes: LevelShapes
    ) -> Tensor:
        columns = queries.flatten(0, 1)
        sums = torch.zeros_like(columns, dtype=torch.float32)
        for chunk, chunk_tokens in _split_views_for_cpu_inference(views, tokens):
            chunk_queries = columns.index_select(0, chunk.column_indices)
            values = self._sample_values(chunk_queries, chunk.image_indices, chunk.points, chunk_tokens, shapes)
            sums.index_add_(0, chunk.column_indices, values.to(sums.dtype))
        output: Tensor = self.output_proj((sums / views.camera_counts).view(queries.shape))
        return output


def _split_views_for_cpu_inference(views: CameraViews, tokens: Tensor) -> Iterator[tuple[CameraViews, Tensor]]:
    """Yield one image at a time for inference on a CPU, which bounds its memory. Otherwise yield all at once."""
    if not tokens.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        yield views, tokens
        return
    for image_index, image_tokens in enumerate(tokens.split(1)):
        mask = views.image_indices == image_index
        image_views = CameraViews(
            views.image_indices[mask] - image_index, views.column_indices[mask], views.points[mask], views.camera_counts
        )
        yield image_views, image_tokens


class GridLayer(nn.Module):
    """A post-norm transformer layer: self-attention, cross-attention and a feed-forward network."""

    def __init__(self, config: BevModelConfig, cross_attention: nn.Module) -> None:
        super().__init__()
        self.self_attention = GridAttention(config)
        self.cross_attention = cross_attention
        self.fc1 = nn.Linear(config.width, config.feed_forward_width)
        self.fc2 = nn.Linear(config.feed_forward_width, config.width)
        self.norm1 = nn.LayerNorm(config.width)
        self.norm2 = nn.LayerNorm(config.width)
        self.norm3 = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        """Update the tokens `x` (B, Z·X, C). `context` holds the remaining arguments of the cross-attention."""
        x = self.norm1(x + self.dropout(self.self_attention(x, x)))
        x = self.norm2(x + self.dropout(self.cross_attention(x, *context)))
        return apply_in_cpu_chunks(self._apply_feed_forward, x.flatten(0, 1), 2048).view(x.shape)

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm3(x + apply_relu_mlp(self.fc1, self.fc2, x))
        return output
