"""Predict an image in overlapping windows, optionally with votes from several scales and its mirror image.

The result is composed tile by tile. A window's logits are computed when the first tile needs them and are dropped after
the last, so no tensor has both the image's size and a class axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.preprocess import MIN_INPUT_LENGTH, compute_input_size, get_window_length, stack_images

MAX_TILE_LENGTH = 256  # pixels
MAX_TILE_VALUES = 2**22
# If two rows of windows have more logits, the image is divided into vertical strips, which recompute shared windows.
MAX_CACHED_VALUES = 2**27
MIN_WINDOWS_PER_STRIP = 2


class _Span(NamedTuple):
    """One axis of a window."""

    input_start: int
    input_length: int
    output_start: int  # the first output pixel whose center is inside the window
    coordinates: Tensor  # (pixel_count,): each output pixel's center, from -1 to 1 across the window
    weights: Tensor  # (pixel_count,): each pixel's weights sum to 1 over all spans

    @property
    def output_stop(self) -> int:
        return self.output_start + len(self.weights)

    def intersect(self, pixels: range) -> tuple[slice, slice]:
        """Return the output pixels that the span shares with `pixels`, as slices of the span and of `pixels`."""
        start = max(self.output_start, pixels.start)
        stop = min(self.output_stop, pixels.stop)
        span_slice = slice(start - self.output_start, stop - self.output_start)
        return span_slice, slice(start - pixels.start, stop - pixels.start)


class _View(NamedTuple):
    """The image at one scale, possibly mirrored."""

    input_size: tuple[int, int]
    is_flipped: bool
    row_spans: list[_Span]
    column_spans: list[_Span]


class WindowedImage:
    """Blends the logits of each view's windows, and averages the views' probabilities.

    Args:
        image: In mode RGB, before any resize.
        output_size: The (height, width) of the results.
        config: Gives the input size, the windows and the votes.
        compute_logits: Maps uint8 (1, 3, H, W) to logits (1, num_classes, h, w) that cover the same area.
        size_multiple: Each window is resized to the next multiple of it, for a model that drops incomplete patches.
    """

    def __init__(
        self,
        image: Image.Image,
        output_size: tuple[int, int],
        config: DataConfig,
        compute_logits: Callable[[Tensor], Tensor],
        size_multiple: int = 1,
    ) -> None:
        self._image = image
        self._output_size = output_size
        self._compute_logits = compute_logits
        self._size_multiple = size_multiple
        self._views = _plan_views((image.height, image.width), output_size, config)
        self._cached_logits: dict[tuple[int, int, int], Tensor] = {}  # by the indices of view, row and column

    def compute_labels(self) -> Tensor:
        """Return the class id of each pixel, as an int16 tensor of shape `output_size` on the CPU."""
        labels = torch.empty(self._output_size, dtype=torch.int16)
        for rows, columns in self._iterate_tiles():
            tile_labels = self._compute_tile(rows, columns).max(0).indices  # on a CPU, `argmax` is slower
            labels[rows.start : rows.stop, columns.start : columns.stop] = tile_labels
        return labels

    def compute_probabilities(self) -> Tensor:
        """Return a float32 tensor of shape (num_classes, *output_size) on the CPU."""
        probabilities = torch.empty(self._get_logits(0, 0, 0).shape[1], *self._output_size)
        for rows, columns in self._iterate_tiles():
            probabilities[:, rows.start : rows.stop, columns.start : columns.stop] = self._compute_tile(rows, columns)
        return probabilities

    def _iterate_tiles(self) -> Iterator[tuple[range, range]]:
        """Yield each tile's rows and columns, strip by strip, and drop the logits that its strip no longer needs."""
        height, width = self._output_size
        _, num_classes, *logit_size = self._get_logits(0, 0, 0).shape
        tile_length = min(math.isqrt(MAX_TILE_VALUES // num_classes), MAX_TILE_LENGTH)
        window_values = num_classes * math.prod(logit_size)
        windows_per_strip = max(MAX_CACHED_VALUES // (2 * window_values), MIN_WINDOWS_PER_STRIP * len(self._views))
        strip_count = math.ceil(sum(len(view.column_spans) for view in self._views) / windows_per_strip)
        for strip in _split_range(range(width), math.ceil(width / strip_count)):
            for rows in _split_range(range(height), tile_length):
                for columns in _split_range(strip, tile_length):
                    yield rows, columns
                self._cached_logits = {
                    (view_index, row_index, column_index): logits
                    for (view_index, row_index, column_index), logits in self._cached_logits.items()
                    if self._views[view_index].row_spans[row_index].output_stop > rows.stop
                }

    def _compute_tile(self, rows: range, columns: range) -> Tensor:
        """Return probabilities of shape (num_classes, len(rows), len(columns))."""
        probabilities = self._blend_logits(0, rows, columns).softmax(0)
        for view_index in range(1, len(self._views)):
            probabilities += self._blend_logits(view_index, rows, columns).softmax(0)
        return probabilities.div_(len(self._views))

    def _blend_logits(self, view_index: int, rows: range, columns: range) -> Tensor:
        """Return the weighted mean of a view's bilinearly resized logits, in the shape of `_compute_tile`."""
        view = self._views[view_index]
        blended_logits = None
        for row_index, column_index in product(
            _find_spans(view.row_spans, rows), _find_spans(view.column_spans, columns)
        ):
            logits = self._get_logits(view_index, row_index, column_index)
            if blended_logits is None:
                blended_logits = logits.new_zeros(logits.shape[1], len(rows), len(columns))
            row_span = view.row_spans[row_index]
            column_span = view.column_spans[column_index]
            span_rows, tile_rows = row_span.intersect(rows)
            span_columns, tile_columns = column_span.intersect(columns)
            x = column_span.coordinates[span_columns].to(logits.device)
            y = row_span.coordinates[span_rows].to(logits.device)
            grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
            resized_logits = F.grid_sample(logits, grid[None], padding_mode="border", align_corners=False)[0]
            weights = torch.outer(row_span.weights[span_rows], column_span.weights[span_columns]).to(logits.device)
            blended_logits[:, tile_rows, tile_columns].addcmul_(resized_logits, weights)
        assert blended_logits is not None, "the windows cover every pixel"
        return blended_logits

    def _get_logits(self, view_index: int, row_index: int, column_index: int) -> Tensor:
        """Return a window's unmirrored logits of shape (1, num_classes, h, w), and compute them on first use."""
        key = (view_index, row_index, column_index)
        if key not in self._cached_logits:
            view = self._views[view_index]
            pixels = self._crop_window(view, view.row_spans[row_index], view.column_spans[column_index])
            logits = self._compute_logits(pixels.flip(3)).flip(3) if view.is_flipped else self._compute_logits(pixels)
            self._cached_logits[key] = logits.contiguous()
        return self._cached_logits[key]

    def _crop_window(self, view: _View, row_span: _Span, column_span: _Span) -> Tensor:
        """Return uint8 pixels of shape (1, 3, height, width). Only this part of the image is resized."""
        input_height, input_width = view.input_size
        box = (
            column_span.input_start * self._image.width / input_width,
            row_span.input_start * self._image.height / input_height,
            (column_span.input_start + column_span.input_length) * self._image.width / input_width,
            (row_span.input_start + row_span.input_length) * self._image.height / input_height,
        )
        multiple = self._size_multiple
        height, width = (math.ceil(span.input_length / multiple) * multiple for span in (row_span, column_span))
        window = self._image.resize((width, height), Image.Resampling.BILINEAR, box)
        return stack_images([np.asarray(window)])


def _plan_views(image_size: tuple[int, int], output_size: tuple[int, int], config: DataConfig) -> list[_View]:
    input_size = compute_input_size(image_size, config.short_side, config.min_scale)
    views = []
    for scale in config.vote_scales:
        height, width = (max(round(scale * length), MIN_INPUT_LENGTH) for length in input_size)
        row_spans = _plan_spans(height, output_size[0], config)
        column_spans = _plan_spans(width, output_size[1], config)
        views.append(_View((height, width), False, row_spans, column_spans))
        if config.vote_flip:
            views.append(_View((height, width), True, row_spans, column_spans))
    return views


def _plan_spans(input_length: int, output_length: int, config: DataConfig) -> list[_Span]:
    """Return evenly spaced spans that cover an axis, and overlap by at least `config.window_overlap`."""
    window_length = min(get_window_length(config) or input_length, input_length)
    last_start = input_length - window_length
    step_count = math.ceil(last_start / math.floor(window_length * (1 - config.window_overlap)))
    centers = (np.arange(output_length) + 0.5) * (input_length / output_length)
    weight_sums = np.zeros(output_length)
    unnormalized_spans = []
    for step in range(step_count + 1):
        start = step * last_start // max(step_count, 1)
        output_start, output_stop = np.searchsorted(centers, [start, start + window_length]).tolist()
        coordinates = 2 * (centers[output_start:output_stop] - start) / window_length - 1
        # The weight falls to 0 at a window's edge, so the blended logits have no discontinuity there.
        weights = np.maximum(1 - np.abs(coordinates), 1e-6) ** 2
        weight_sums[output_start:output_stop] += weights
        unnormalized_spans.append((start, output_start, coordinates, weights))
    spans = []
    for start, output_start, coordinates, weights in unnormalized_spans:
        normalized_weights = torch.from_numpy(weights / weight_sums[output_start : output_start + len(weights)]).float()
        span = _Span(start, window_length, output_start, torch.from_numpy(coordinates).float(), normalized_weights)
        spans.append(span)
    return spans


def _find_spans(spans: Sequence[_Span], pixels: range) -> list[int]:
    """Return the indices of the spans that contain any of the output `pixels`."""
    return [
        index
        for index, span in enumerate(spans)
        if max(span.output_start, pixels.start) < min(span.output_stop, pixels.stop)
    ]


def _split_range(pixels: range, max_length: int) -> list[range]:
    return [pixels[start : start + max_length] for start in range(0, len(pixels), max_length)]
