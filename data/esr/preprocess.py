"""Convert a stream of events to the windows and count images that the model takes. No function here reads a file.

The results do not depend on how the stream is divided into chunks.
"""

from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import NO_FLIPS, Flips, accumulate_counts, compute_cell_indices
from segwright.data.esr.local_density import plan_hops
from segwright.data.esr.streams import columns
from segwright.data.esr.streams.events import (
    MAX_SENSOR_LENGTH,
    Events,
    Size,
    StreamConfig,
    concatenate_events,
    create_empty_events,
)
from segwright.data.esr.streams.precision import check_time_resolution
from segwright.data.esr.streams.reorder import ReorderBuffer


class WindowSpec(NamedTuple):
    """How a stream is divided into windows."""

    hop_length: int  # distance between the starts of two windows: events, or microseconds if `by_time`
    hops_per_window: int
    by_time: bool
    max_hop_density: float | None = None  # if set, `hop_length` is an upper limit; see `plan_hops`


class EventWindow(NamedTuple):
    """The events of one window."""

    events: Events
    is_output: bool  # the output windows do not overlap, and together contain every event once


def check_sensor_size(sensor_size: object) -> Size:
    """Return a user's `sensor_size` as (height, width), or raise UserError."""
    lengths = sensor_size.tolist() if isinstance(sensor_size, np.ndarray) else sensor_size
    if isinstance(lengths, tuple | list) and len(lengths) == 2 and all(map(_is_sensor_length, lengths)):
        return int(lengths[0]), int(lengths[1])
    raise UserError(
        f"sensor_size: expected (height, width), integers from 1 to {MAX_SENSOR_LENGTH}, got {sensor_size!r}."
    )


def _is_sensor_length(length: object) -> bool:
    return isinstance(length, int | np.integer) and 1 <= int(length) <= MAX_SENSOR_LENGTH


class EventArrayDecoder:
    """Validate a user's structured arrays, and filter and sort their events as the reader of a file does."""

    def __init__(self, sensor_size: Size, config: StreamConfig) -> None:
        self._sensor_size = sensor_size
        self._time_unit = config.time_unit
        self._max_time_step_ms = config.max_time_step_ms
        self._polarity_decoder = columns.PolarityDecoder(config.polarities)
        self._reorder_buffer = ReorderBuffer(config.reorder_ms)

    def decode(self, records: object) -> tuple[Events, int]:
        """Add a chunk. If it is invalid, raise UserError and leave the state unchanged.

        Args:
            records: A structured array of shape (N,) with the numeric fields x, y, t and p.

        Returns:
            The sorted events that no later chunk can precede, and the number of events outside the sensor.
        """
        fields = _get_event_fields(records)
        x, y, t, p = fields.values()
        if not len(t):
            return create_empty_events(), 0
        time_unit = columns.parse_time_unit(list(fields)[2]) or self._time_unit
        if time_unit is None and t.dtype.kind == "f":
            raise UserError(
                f"events: expected t in integer microseconds, got dtype {t.dtype}. For other times, pass their unit to"
                ' load_predictor, such as stream={"time_unit": "s"}.'
            )
        polarity_decoder = copy(self._polarity_decoder)
        try:
            columns.check_integer_coordinates(x, y)
            check_time_resolution(t, time_unit or "us", self._max_time_step_ms)
            times = columns.convert_to_microseconds(t, time_unit or "us")
            events = columns.drop_outside_events(Events(x, y, times, polarity_decoder.decode(p)), self._sensor_size)
            sorted_events = self._reorder_buffer.push(events)
        except ValueError as error:
            raise UserError(f"events: {str(error).rstrip('.')}.") from None
        self._polarity_decoder = polarity_decoder
        return sorted_events, len(t) - len(events.t)

    def flush(self) -> Events:
        """Return the buffered events at the end of the stream."""
        return self._reorder_buffer.flush()


def _get_event_fields(records: object) -> dict[str, np.ndarray]:
    """Return the columns x, y, t and p in this order, under the names that `records` has for them."""
    if isinstance(records, np.ndarray):
        names = records.dtype.names or ()
        indices = columns.find_column_indices(names) or []
        fields = {names[index]: records[names[index]] for index in indices}
        if fields and all(column.ndim == 1 and column.dtype.kind in "biuf" for column in fields.values()):
            return fields
        actual = f"shape {records.shape} and dtype {records.dtype}"
    else:
        actual = f"a {type(records).__name__}"
    raise UserError(
        f"events: expected a structured array of shape (N,) with numeric fields x, y, t and p, got {actual}."
    )


def count_events(
    events: Events, sensor_size: Size, image_size: Size, ranges: np.ndarray | None = None, flips: Flips = NO_FLIPS
) -> np.ndarray:
    """Count events on a grid of `image_size`.

    Args:
        events: Events on a sensor of `sensor_size`. Their times are not used, and those outside it are ignored.
        sensor_size: The sensor's height and width.
        image_size: Height and width of the count images.
        ranges: Rows (start, end) of indices into `events`, one for each window. Default: one window of all events.
        flips: The axes to mirror.

    Returns:
        float32 images of shape (window_count, 2, *image_size).
    """
    cell_indices = compute_cell_indices(events.x, events.y, events.p, sensor_size, image_size, flips)
    return accumulate_counts(cell_indices, np.array([[0, len(cell_indices)]]) if ranges is None else ranges, image_size)


def match_training_density(config: DataConfig, sensor_size: Size) -> DataConfig:
    """Return `config` with a window that has `config.density` events per pixel of this sensor."""
    if config.mode != "events" or config.window is None:
        return config
    hops_per_window = create_window_spec(config, sensor_size).hops_per_window
    hop = max(round(config.density * sensor_size[0] * sensor_size[1] / hops_per_window), 1)
    return config.apply_overrides({"window": hops_per_window * hop, "overlap": (hops_per_window - 1) * hop})


def create_window_spec(config: DataConfig, sensor_size: Size) -> WindowSpec:
    """Return windows that overlap as in training if their length is a multiple of the hop, and otherwise do not."""
    window, hop = config.compute_window_and_hop(sensor_size)
    if config.mode == "time":
        return WindowSpec(max(round(1e6 * hop), 1), 1, by_time=True)
    hops_per_window = 1 if window % hop else int(window // hop)
    hop_length = int(window // hops_per_window)
    return WindowSpec(hop_length, hops_per_window, by_time=False, max_hop_density=config.get_max_hop_density())


class WindowSplitter:
    """Divide a sorted stream into windows. Time intervals without events produce no window.

    `push` and `flush` are generators, so that overlapping windows are not all in memory. Exhaust each before the next.
    """

    def __init__(self, spec: WindowSpec) -> None:
        self.spec = spec
        self._start_time: int | None = None
        self._event_count = 0
        self._hop_index = 0
        self._window_count = 0
        self._incomplete_hop: list[Events] = []  # with `max_hop_density`, the look-ahead of up to one full-length hop
        self._look_ahead_count = 0
        self._complete_hops: deque[Events] = deque()

    def push(self, events: Events) -> Iterator[EventWindow]:
        """Add a chunk, and yield the windows that it completes."""
        if not len(events.t):
            return
        if self.spec.max_hop_density:
            self._incomplete_hop.append(events)
            self._look_ahead_count += len(events.t)
            yield from self._split_by_density(self.spec.max_hop_density, min_event_count=self.spec.hop_length)
            return
        if self._start_time is None:
            self._start_time = int(events.t[0])
        positions = events.t - self._start_time if self.spec.by_time else self._event_count + np.arange(len(events.t))
        hop_indices = positions // self.spec.hop_length
        self._event_count += len(events.t)
        boundaries = np.flatnonzero(np.diff(hop_indices)) + 1
        for start, end in pairwise([0, *boundaries, len(hop_indices)]):
            if hop_indices[start] != self._hop_index:
                self._complete_hop()
                self._hop_index = int(hop_indices[start])
                if len(self._complete_hops) == self.spec.hops_per_window:
                    yield self._pop_window()
            self._incomplete_hop.append(events.select(slice(start, end)))

    def flush(self) -> Iterator[EventWindow]:
        """Yield the remaining, shorter windows at the end of the stream."""
        if self.spec.max_hop_density:
            yield from self._split_by_density(self.spec.max_hop_density, min_event_count=1)
        if self._incomplete_hop:
            self._complete_hop()
        while self._complete_hops:
            yield self._pop_window()

    def _split_by_density(self, max_hop_density: float, min_event_count: int) -> Iterator[EventWindow]:
        """Take hops from the look-ahead while it has `min_event_count` events and at least one complete hop."""
        if self._look_ahead_count < min_event_count:
            return
        events = concatenate_events(self._incomplete_hop)
        max_length = self.spec.hop_length
        while len(events.t) >= min_event_count:
            hop_length, hop_count = plan_hops(events.x[:max_length], events.y[:max_length], max_length, max_hop_density)
            if not hop_count:
                break
            for _ in range(hop_count):
                self._complete_hops.append(events.select(slice(hop_length)))
                events = events.select(slice(hop_length, None))
                if len(self._complete_hops) == self.spec.hops_per_window:
                    yield self._pop_window()
        self._look_ahead_count = len(events.t)
        self._incomplete_hop = [events] if len(events.t) else []

    def _complete_hop(self) -> None:
        self._complete_hops.append(concatenate_events(self._incomplete_hop))
        self._incomplete_hop = []

    def _pop_window(self) -> EventWindow:
        is_output = self._window_count % self.spec.hops_per_window == 0
        window = EventWindow(concatenate_events(self._complete_hops), is_output)
        self._complete_hops.popleft()
        self._window_count += 1
        return window
