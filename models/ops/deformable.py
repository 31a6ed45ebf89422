"""Multi-scale deformable attention: weighted bilinear sampling from several feature maps.

The PyTorch implementation flattens the maps into a table with one row per pixel. A query's output is then a weighted
sum of rows, which `embedding_bag` computes without materializing a (query, point, channel) tensor.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.common.torch_internals import compute_embedding_dots, is_exporting
from segwright.models.ops.kernel_selection import Operator, get_kernel_selector

# Zero padding around each map. With two pixels, a position clamped to the outer one has zero value and zero gradient.
PADDING = 2
CPU_CHUNK_SIZE = 1 << 17  # samples whose indices and weights fit a core's cache
GPU_CHUNK_SIZE = 1 << 25  # samples whose temporaries take a few GB
MAX_CHECKED_QUERIES = 1 << 13  # bounds the memory of a kernel's comparison with the PyTorch implementation


def multi_scale_deformable_attention(
    values: Tensor,
    shapes: Sequence[tuple[int, int]],
    sources: Tensor,
    reference: Tensor,
    offsets: Tensor | None,
    weights: Tensor,
) -> Tensor:
    """Compute weighted sums of bilinear samples, with zeros outside the maps. Positions and sums are float32.

    The shapes below have N images, Q queries, M heads of d channels, L levels and P points.

    Args:
        values: The flattened levels, concatenated, of shape (N, pixel_count, M, d).
        shapes: Height and width of each level.
        sources: The image index of each query, of shape (Q,).
        reference: x and y as fractions of a map's size, of shape (Q, L or 1, P or 1, 2). Receives no gradient.
        offsets: Displacements from `reference` in pixels of each level, of shape (Q, M, L, P, 2), or None for zeros.
        weights: Tensor of shape (Q, M, L, P).

    Returns:
        Tensor of shape (Q, M * d), with the dtype of `values`.
    """
    if is_exporting():
        return _sample_for_export(values, shapes, sources, reference, offsets, weights)
    # Calling a custom operator imports the compiler, so eager inference bypasses it.
    run_forward = _forward_operator if torch.is_grad_enabled() or torch.compiler.is_compiling() else _run_forward
    output: Tensor = run_forward(values, list(chain(*shapes)), sources, reference, offsets, weights)
    return output


def _sample_for_export(
    values: Tensor,
    shapes: Sequence[tuple[int, int]],
    sources: Tensor,
    reference: Tensor,
    offsets: Tensor | None,
    weights: Tensor,
) -> Tensor:
    """Use only standard operators. A level's images are stacked vertically, each between two rows of zeros."""
    level_outputs = []
    level_values = values.split([height * width for height, width in shapes], 1)
    for level, (height, width) in enumerate(shapes):
        images = level_values[level].permute(2, 3, 0, 1).unflatten(3, (height, width))
        stacked = F.pad(images, (0, 0, 1, 1)).flatten(2, 3)  # (M, d, N * (height + 2), width)
        x, y = reference[:, level % reference.shape[1]].unbind(-1)
        level_offsets = weights.new_zeros(*weights[:, :, level].shape, 2) if offsets is None else offsets[:, :, level]
        x_offsets, y_offsets = level_offsets.permute(3, 1, 0, 2)  # (M, Q, P)
        x = (x * width + x_offsets).clamp(-1, width + 1)
        y = (y * height + y_offsets).clamp(-0.5, height + 0.5) + (sources * (height + 2) + 1)[:, None]
        grid = 2 * torch.stack([x / width, y / stacked.shape[2]], -1) - 1
        samples = F.grid_sample(stacked, grid, align_corners=False)
        level_outputs.append((samples * weights[:, :, level].transpose(0, 1)[:, None]).sum(-1))
    return sum(level_outputs[1:], level_outputs[0]).permute(2, 0, 1).flatten(1)


class _TableLayout:
    """Maps pixels to the rows of one head's table, which holds every padded level of every image."""

    def __init__(self, values: Tensor, level_sizes: list[int], point_count: int) -> None:
        self.shapes = list(zip(level_sizes[::2], level_sizes[1::2], strict=True))
        self.padded_shapes = [(height + 2 * PADDING, width + 2 * PADDING) for height, width in self.shapes]
        *starts, self.rows_per_image = accumulate((height * width for height, width in self.padded_shapes), initial=0)
        self.row_count = len(values) * self.rows_per_image
        self.index_dtype = torch.int32 if self.row_count < 2**31 else torch.int64
        levels = zip(self.shapes, starts, strict=True)
        # Filled on the device: a copy from the host would synchronize, and cannot be captured in a CUDA graph.
        per_sample = values.new_empty(3, len(self.shapes), point_count, dtype=torch.int64)
        for level, ((height, width), start) in enumerate(levels):
            for row, value in enumerate((width, height, start)):
                per_sample[row, level].fill_(value)
        per_sample = per_sample.flatten(1)
        self.sizes = per_sample[:2, None, None].float().contiguous()  # (2, 1, 1, L * P): width and height
        self.pitches = (per_sample[0] + 2 * PADDING).to(self.index_dtype)
        self.level_starts = per_sample[2]

    def split_table(self, table: Tensor) -> list[Tensor]:
        """Split (M, row_count, d) into one view of shape (M, N, padded_height, padded_width, d) per level."""
        images = table.unflatten(1, (-1, self.rows_per_image))
        levels = images.split([height * width for height, width in self.padded_shapes], dim=2)
        return [level.unflatten(2, shape) for level, shape in zip(levels, self.padded_shapes, strict=True)]

    def split_values(self, values: Tensor) -> list[Tensor]:
        """Split (N, pixel_count, M, d) into one view of shape (M, N, height, width, d) per level."""
        levels = values.permute(2, 0, 1, 3).split([height * width for height, width in self.shapes], dim=2)
        return [level.unflatten(2, shape) for level, shape in zip(levels, self.shapes, strict=True)]

    def build_table(self, values: Tensor) -> Tensor:
        """Copy (N, pixel_count, M, d) into a float32 table of shape (M, row_count, d)."""
        table = values.new_zeros(values.shape[2], self.row_count, values.shape[3], dtype=torch.float32)
        for padded_level, level in zip(self.split_table(table), self.split_values(values), strict=True):
            padded_level[:, :, PADDING:-PADDING, PADDING:-PADDING] = level
        return table

    def compute_anchors(self, sources: Tensor, reference: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `reference` in padded pixels (2, 1, Q, L * P), and each sample's first level row (Q, L * P)."""
        fractions = reference.float().expand(-1, *weights.shape[2:], 2).flatten(1, 2).permute(2, 0, 1)
        anchors = fractions[:, None].contiguous() * self.sizes + (PADDING - 0.5)
        return anchors, (sources[:, None] * self.rows_per_image + self.level_starts).to(self.index_dtype)

    def locate_samples(
        self, anchors: Tensor, first_rows: Tensor, offsets: Tensor | None, head_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's top-left table row and the fractions of its x and y, each of shape (M, Q, L * P)."""
        positions = anchors.new_empty(2, head_count, *first_rows.shape)
        if offsets is None:
            positions.copy_(anchors)
        else:
            positions.copy_(offsets.flatten(2, 3).permute(3, 1, 0, 2)).add_(anchors)
        positions.clamp_(min=0).clamp_(max=self.sizes + PADDING)
        floors = positions.floor()
        x_fractions, y_fractions = positions.sub_(floors)
        # A NaN position reads row 0, and its fractions propagate the NaN to the output.
        x, y = floors.nan_to_num_().to(self.index_dtype)
        rows = y.mul_(self.pitches).add_(x).add_(first_rows)
        if head_count > 1:
            rows += torch.arange(head_count, dtype=rows.dtype, device=rows.device)[:, None, None] * self.row_count
        return rows, x_fractions, y_fractions

    def compute_corner_rows(self, top_left: Tensor) -> tuple[Tensor, ...]:
        """Return the rows of the top-left, top-right, bottom-left and bottom-right corners."""
        bottom_left = top_left + self.pitches
        return top_left, top_left + 1, bottom_left, bottom_left + 1


def _compute_corner_weights(weights: Tensor, x_fractions: Tensor, y_fractions: Tensor) -> tuple[Tensor, ...]:
    bottom = weights * y_fractions
    top = weights - bottom
    top_right = top * x_fractions
    bottom_right = bottom * x_fractions
    return top.sub_(top_right), top_right, bottom.sub_(bottom_right), bottom_right


def _move_heads_first(tensor: Tensor) -> Tensor:
    """Convert (Q, M, ...) to contiguous float32 of shape (M, Q, -1)."""
    return tensor.flatten(2).transpose(0, 1).float().contiguous()


def _split_heads(weights: Tensor) -> list[slice]:
    """A CPU processes one head at a time, whose table stays in cache. A GPU takes all, up to `GPU_CHUNK_SIZE`."""
    head_count = weights.shape[1]
    if weights.is_cpu or weights.numel() > GPU_CHUNK_SIZE:
        return [slice(head, head + 1) for head in range(head_count)]
    return [slice(0, head_count)]


def _split_queries(weights: Tensor) -> Iterator[slice]:
    query_count, _, level_count, point_count = weights.shape
    chunk_size = max(1, CPU_CHUNK_SIZE // (level_count * point_count) if weights.is_cpu else query_count)
    return (slice(start, start + chunk_size) for start in range(0, query_count, chunk_size))


def _run_forward(
    values: Tensor, level_sizes: list[int], sources: Tensor, reference: Tensor, offsets: Tensor | None, weights: Tensor
) -> Tensor:
    inputs = values, level_sizes, sources, reference, offsets, weights
    return get_kernel_selector().run_operator(_FORWARD, _get_variant(values, offsets, weights), *inputs)


_forward_operator = torch.library.custom_op(
    "segwright::multi_scale_deformable_attention", _run_forward, mutates_args=()
)


def _get_variant(values: Tensor, offsets: Tensor | None, weights: Tensor) -> tuple[Any, ...]:
    return *weights.shape[1:], values.shape[3], weights.dtype, None if offsets is None else offsets.dtype


def _create_check_inputs(
    values: Tensor,
    level_sizes: list[int],
    sources: Tensor,
    reference: Tensor,
    offsets: Tensor | None,
    weights: Tensor,
    grad_output: Tensor | None = None,
    *options: bool,
) -> tuple[Any, ...]:
    """Select evenly spaced queries, and round their positions so that both implementations compute them exactly.

    The offsets' gradient is discontinuous at pixel centers, where a newly initialized model samples.
    """
    queries = slice(None, None, len(sources) // MAX_CHECKED_QUERIES + 1)
    reference = (reference[queries].float() * 256).round() / 256
    if offsets is not None:
        offsets = ((offsets[queries].float() * 16).round() / 16).to(offsets.dtype)
    backward_inputs = () if grad_output is None else (grad_output[queries], *options)
    return values, level_sizes, sources[queries], reference, offsets, weights[queries], *backward_inputs


def _launch_forward(*inputs: Any) -> Tensor:
    from segwright.models.ops.kernels.deformable import AttentionInputs, compute_attention

    return compute_attention(AttentionInputs(*inputs))


def _launch_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    from segwright.models.ops.kernels.deformable import AttentionInputs, compute_attention_gradients

    *attention_inputs, grad_output, needs_point_gradients = arguments
    inputs = AttentionInputs(*attention_inputs)
    gradients = _allocate_gradients(inputs.values, inputs.weights, needs_point_gradients)
    compute_attention_gradients(inputs, grad_output, *gradients)
    return gradients


def _compute_output(
    values: Tensor, level_sizes: list[int], sources: Tensor, reference: Tensor, offsets: Tensor | None, weights: Tensor
) -> Tensor:
    layout = _TableLayout(values, level_sizes, weights.shape[3])
    table = layout.build_table(values)
    anchors, first_rows = layout.compute_anchors(sources, reference, weights)
    output = values.new_empty(len(sources), *values.shape[2:])
    for heads in _split_heads(weights):
        for queries in _split_queries(weights):
            chunk_weights = _move_heads_first(weights[queries, heads])
            chunk_offsets = None if offsets is None else offsets[queries, heads]
            top_left_rows, *fractions = layout.locate_samples(
                anchors[:, :, queries], first_rows[queries], chunk_offsets, len(chunk_weights)
            )
            rows = torch.stack(layout.compute_corner_rows(top_left_rows), -1).view(-1, 4 * chunk_weights.shape[2])
            corner_weights = torch.stack(_compute_corner_weights(chunk_weights, *fractions), -1).view(rows.shape)
            sums = F.embedding_bag(rows, table[heads].flatten(0, 1), mode="sum", per_sample_weights=corner_weights)
            output[queries, heads] = sums.unflatten(0, chunk_weights.shape[:2]).transpose(0, 1)
    return output.flatten(1)


@torch.library.custom_op("segwright::multi_scale_deformable_attention_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor,
    values: Tensor,
    level_sizes: list[int],
    sources: Tensor,
    reference: Tensor,
    offsets: Tensor | None,
    weights: Tensor,
    needs_point_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of values, offsets and weights. The last two are empty unless `needs_point_gradients`."""
    inputs = values, level_sizes, sources, reference, offsets, weights, grad_output, needs_point_gradients
    variant = (*_get_variant(values, offsets, weights), needs_point_gradients)
    return get_kernel_selector().run_operator(_BACKWARD, variant, *inputs)


def _compute_input_gradients(
    values: Tensor,
    level_sizes: list[int],
    sources: Tensor,
    reference: Tensor,
    offsets: Tensor | None,
    weights: Tensor,
    grad_output: Tensor,
    needs_point_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_values, grad_offsets, grad_weights = _allocate_gradients(values, weights, needs_point_gradients)
    if not len(sources):
        return grad_values.zero_(), grad_offsets, grad_weights
    layout = _TableLayout(values, level_sizes, weights.shape[3])
    table = layout.build_table(values)
    anchors, first_rows = layout.compute_anchors(sources, reference, weights)
    for heads in _split_heads(weights):
        head_weights = _move_heads_first(weights[:, heads])
        head_offsets = None if offsets is None else offsets[:, heads]
        grad_queries = _move_heads_first(grad_output.unflatten(1, values.shape[2:])[:, heads]).flatten(0, 1)
        rows, x_fractions, y_fractions = layout.locate_samples(anchors, first_rows, head_offsets, len(head_weights))
        corner_weights = _compute_corner_weights(head_weights, x_fractions, y_fractions)
        _write_value_gradients(layout, grad_queries, rows, corner_weights, grad_values[:, :, heads])
        del corner_weights  # lowers the peak memory of the remaining steps
        if not needs_point_gradients:
            continue
        top, top_right, bottom, bottom_right = _compute_corner_dots(
            table[heads], layout.compute_corner_rows(rows), grad_queries
        )
        top_slope = top_right.sub_(top)
        bottom_slope = bottom_right.sub_(bottom)
        top.addcmul_(top_slope, x_fractions)
        y_slope = bottom.addcmul_(bottom_slope, x_fractions).sub_(top)
        grad_weights.flatten(2)[:, heads] = top.addcmul_(y_slope, y_fractions).transpose(0, 1)
        for axis, slope in enumerate([top_slope.lerp_(bottom_slope, y_fractions), y_slope]):
            grad_offsets.flatten(2, 3)[:, heads, :, axis] = slope.mul_(head_weights).transpose(0, 1)
    return grad_values, grad_offsets, grad_weights


def _compute_corner_dots(table: Tensor, corner_rows: Sequence[Tensor], grad_queries: Tensor) -> list[Tensor]:
    """For each corner's rows (M, Q, L * P), return their dot products with the queries' gradients (M * Q, d)."""
    top_left = corner_rows[0]
    bags = torch.arange(len(grad_queries), dtype=top_left.dtype, device=top_left.device)
    bag_starts = bags * top_left.shape[2]
    sample_bags = bags[:, None].repeat(1, top_left.shape[2]).flatten()
    flat_table = table.flatten(0, 1)
    return [
        compute_embedding_dots(grad_queries, flat_table, rows.flatten(), bag_starts, sample_bags).view(rows.shape)
        for rows in corner_rows
    ]


def _write_value_gradients(
    layout: _TableLayout, grad_queries: Tensor, rows: Tensor, corner_weights: Sequence[Tensor], grad_values: Tensor
) -> None:
    """Sum each pixel's gradient into `grad_values` (N, pixel_count, M, d), in a fixed order on every device.

    Sorted by their top-left `rows`, the samples form one bag per pixel. One sort serves all four corners, because the
    sums of the other three belong to the pixel one step to the right, below, or both.
    """
    head_count, _, samples_per_query = rows.shape
    sorted_rows, order = rows.flatten().sort(stable=True)
    all_rows = torch.arange(head_count * layout.row_count, dtype=rows.dtype, device=rows.device)
    bag_starts = torch.searchsorted(sorted_rows, all_rows)
    queries = order.div(samples_per_query, rounding_mode="trunc")
    for corner, weights in enumerate(corner_weights):
        sorted_weights = weights.flatten().index_select(0, order)
        sums = F.embedding_bag(queries, grad_queries, bag_starts, mode="sum", per_sample_weights=sorted_weights)
        top = PADDING - corner // 2
        left = PADDING - corner % 2
        padded_levels = layout.split_table(sums.unflatten(0, (head_count, -1)))
        for level, padded_level in zip(layout.split_values(grad_values), padded_levels, strict=True):
            shifted = padded_level[:, :, top : top + level.shape[2], left : left + level.shape[3]]
            if corner:
                level.add_(shifted)
            else:
                level.copy_(shifted)


def _allocate_gradients(values: Tensor, weights: Tensor, needs_point_gradients: bool) -> tuple[Tensor, Tensor, Tensor]:
    weight_shape = weights.shape if needs_point_gradients else (0,)
    grad_values, grad_offsets, grad_weights = (
        values.new_empty(shape, dtype=torch.float32) for shape in (values.shape, (*weight_shape, 2), weight_shape)
    )
    return grad_values, grad_offsets, grad_weights


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, ctx.level_sizes, *query_inputs = inputs
    ctx.save_for_backward(values, *query_inputs)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    values, *query_inputs = ctx.saved_tensors
    needs_offsets, needs_weights = ctx.needs_input_grad[4:]
    grad_values, grad_offsets, grad_weights = _run_backward(
        grad_output, values, ctx.level_sizes, *query_inputs, needs_offsets or needs_weights
    )
    return (
        grad_values,
        None,
        None,
        None,
        grad_offsets if needs_offsets else None,
        grad_weights if needs_weights else None,
    )


_FORWARD = Operator("deformable attention", _launch_forward, _compute_output, _create_check_inputs)
_BACKWARD = Operator(
    "deformable attention backward",
    _launch_backward,
    _compute_input_gradients,
    _create_check_inputs,
    is_deterministic=False,
)
_forward_operator.register_autograd(_compute_gradients, setup_context=_save_context)
# Shape functions for torch.compile
_forward_operator.register_fake(
    lambda values, _, sources, *others: values.new_empty(sources.shape[0], *values.shape[2:]).flatten(1)
)
_run_backward.register_fake(lambda _, values, *others: _allocate_gradients(values, *others[-2:]))
