"""Convert events to count images and back. Channel 0 counts positive events, and channel 1 negative events."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.data.esr.streams.events import Size

POLARITIES = ("positive", "negative")
MAX_EVENTS_PER_IMAGE = 100_000_000
SPARSE_CELLS_PER_EVENT = 16  # beyond this, adding each event is faster than `bincount`, which writes every cell


class TooManyEventsError(UserError):
    """A count image has more than `MAX_EVENTS_PER_IMAGE` events."""


class Flips(NamedTuple):
    """The axes along which a count image is mirrored."""

    horizontal: bool = False
    vertical: bool = False
    polarity: bool = False


NO_FLIPS = Flips()


def compute_cell_indices(
    x: np.ndarray, y: np.ndarray, is_positive: np.ndarray, sensor_size: Size, image_size: Size, flips: Flips = NO_FLIPS
) -> np.ndarray:
    """Map events to cells of a count image.

    Args:
        x: Columns on the sensor, of shape (event_count,).
        y: Rows on the sensor.
        is_positive: Boolean polarities.
        sensor_size: Height and width of the grid of `x` and `y`.
        image_size: Height and width of the count image.
        flips: The axes to mirror.

    Returns:
        int32 indices into a flattened image (2, *image_size). An event outside the sensor gets the cell count.
    """
    channel_size = image_size[0] * image_size[1]
    cell_count = 2 * channel_size
    column_offsets = _build_offset_table(sensor_size[1], image_size[1], flips.horizontal, 1, cell_count)
    row_offsets = _build_offset_table(sensor_size[0], image_size[0], flips.vertical, image_size[1], cell_count)
    indices = column_offsets.take(x.astype(np.uint16, copy=False)) + row_offsets.take(y.astype(np.uint16, copy=False))
    channels = (is_positive == flips.polarity).astype(np.int32)
    indices += channels * np.int32(channel_size)
    return np.asarray(np.minimum(indices, cell_count, out=indices))


@lru_cache(maxsize=64)
def _build_offset_table(sensor_length: int, image_length: int, flip: bool, stride: int, fill_value: int) -> np.ndarray:
    """Return the flat offset of every 16-bit coordinate. The published weights depend on the float32 rounding."""
    coordinates = np.arange(sensor_length, dtype=np.float32)
    if flip:
        coordinates = coordinates[::-1]
    if image_length != sensor_length:
        coordinates = coordinates / np.float32(sensor_length) * np.float32(image_length)
    return np.concatenate([coordinates.astype(np.int32) * stride, np.full(2**16 - sensor_length, fill_value, np.int32)])


def accumulate_counts(cell_indices: np.ndarray, ranges: np.ndarray, image_size: Size) -> np.ndarray:
    """Return float32 images (window_count, 2, H, W), one for each row (start, end) of `ranges` in `cell_indices`."""
    cell_count = 2 * image_size[0] * image_size[1]
    images = np.zeros((len(ranges), cell_count), np.float32)
    for image, (start, end) in zip(images, ranges.tolist(), strict=True):
        indices = cell_indices[start:end]
        if len(indices) * SPARSE_CELLS_PER_EVENT < cell_count:
            np.add.at(image, indices[indices < cell_count], np.float32(1))
        else:
            image[:] = np.bincount(indices, minlength=cell_count + 1)[:-1]
    return images.reshape(len(ranges), 2, *image_size)


def to_smallest_dtype(counts: np.ndarray) -> np.ndarray:
    """Return `counts` as uint8 if they fit, which reduces the transfer from a worker to a GPU."""
    return counts.astype(np.uint8) if counts.max(initial=0) < 256 else counts


def subtract_count_offset(counts: np.ndarray, max_totals: np.ndarray) -> np.ndarray:
    """Subtract from each channel the smallest constant that limits its sum, and clip at zero.

    A network predicts a small offset in empty regions. Over an entire sensor it would round to many spurious events.

    Args:
        counts: Float image of shape (2, H, W).
        max_totals: The maximum sum of each channel, of shape (2,).

    Returns:
        The nearest non-negative image whose channel sums are at most `max_totals`.
    """
    result = np.maximum(counts, 0)
    for channel, max_total in zip(result, max_totals, strict=True):
        remaining = channel.ravel()
        offset = 0.0
        while len(remaining):
            required_offset = (remaining.sum(dtype=np.float64) - max_total) / len(remaining)
            if not required_offset > offset:
                break
            offset = required_offset
            remaining = remaining[remaining > offset]
        np.maximum(channel - np.float32(offset), 0, out=channel)
    return np.asarray(result)


def round_counts(counts: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Return non-negative int32 counts. With `rng`, rounding is stochastic and preserves the expected sum."""
    cell_indices = np.flatnonzero(~(counts <= 0))  # few on a large sensor; NaN is kept for the check below
    values = counts.take(cell_indices)
    rounded = np.rint(values) if rng is None else np.floor(rng.random(counts.size)[cell_indices] + values)
    if not rounded.sum() <= MAX_EVENTS_PER_IMAGE:
        raise TooManyEventsError(
            f"One window would have {rounded.sum():.3g} events, and the limit is {MAX_EVENTS_PER_IMAGE:,}."
            " Check the weights and data.window."
        )
    result = np.zeros(counts.shape, np.int32)
    result.put(cell_indices, rounded.astype(np.int32))
    return result


def generate_events(counts: np.ndarray, rng: np.random.Generator | np.random.RandomState | None) -> np.ndarray:
    """Convert a count image to events.

    Args:
        counts: Integer image of shape (2, H, W).
        rng: Draws uniform times. If None, the events of each pixel are evenly spaced from 0 to 1.

    Returns:
        float32 rows (x, y, t, p) in time order, with t in [0, 1] and p = ±1.
    """
    cell_indices = np.flatnonzero(counts > 0)
    cell_counts = counts.ravel()[cell_indices]
    if rng is None:
        index_in_cell = np.arange(cell_counts.sum()) - (cell_counts.cumsum() - cell_counts).repeat(cell_counts)
        times = index_in_cell / np.maximum(cell_counts - 1, 1).repeat(cell_counts)
    else:
        times = rng.random(cell_counts.sum())
    times = times.astype(np.float32)
    # Non-negative floats are ordered like their bit patterns. With the index in the low bits, any sort is stable.
    order = np.sort(times.view(np.int32).astype(np.int64) << 32 | np.arange(len(times))) & 0xFFFFFFFF
    flat_rows, x = np.divmod(cell_indices.astype(np.int32).repeat(cell_counts)[order], counts.shape[2])
    channels, y = np.divmod(flat_rows, counts.shape[1])
    return np.stack([x, y, times[order], 1 - 2 * channels], 1, dtype=np.float32)
