"""Divide a multi-level file into windows of input events, each paired with its target events."""

from functools import cached_property
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError
from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import NO_FLIPS, Flips
from segwright.data.esr.levels import EventLevel, open_levels, read_frame, read_frame_times
from segwright.data.esr.local_density import plan_hops
from segwright.data.esr.preprocess import WindowSpec, count_events, create_window_spec
from segwright.data.esr.streams.events import Events, Size

MAX_WINDOWS = 10_000_000  # per file


class WindowedRecording:
    """The windows of one file. The `read_*` methods return float32 counts of shape (window_count, 2, H, W).

    With `data.local_density`, a short file gets shorter windows, so that it has `min_window_count` of them. The default
    is one sequence.

    Attributes:
        window_length: In the unit of `data.window`. With `data.local_density`, the mean over the windows.
        input_ranges: Rows (start, end) of event indices in `input_level`, one for each window.
        target_ranges: The corresponding rows for `target_level`.
        output_size: Height and width of the high-resolution grid.
    """

    def __init__(self, path: Path, name: str, config: DataConfig, min_window_count: int = 0) -> None:
        self.path = path
        self.name = name
        self.input_level, self.target_level, self.output_size = open_levels(
            path, config.level, config.scale, with_target=config.truth
        )
        self.window_length, hop = config.compute_window_and_hop(self.input_level.size)
        if config.get_max_hop_density():
            spec = create_window_spec(config, self.input_level.size)
            input_ranges = self._compute_adaptive_ranges(spec, max(min_window_count, config.length))
            self.window_length = round(np.diff(input_ranges).sum() / max(len(input_ranges), 1))
        else:
            input_ranges = self._compute_input_ranges(config.mode, hop)
        self.input_ranges = input_ranges[: config.most_windows]
        self.target_ranges = self.input_ranges
        if self.target_level:
            self.target_ranges = self._compute_target_ranges(self.target_level, config.scale)

    def __len__(self) -> int:
        return len(self.input_ranges)

    def keep_windows(self, indices: np.ndarray) -> None:
        """Discard all windows except `indices`: an index array or a boolean mask."""
        self.input_ranges = self.input_ranges[indices]
        self.target_ranges = self.target_ranges[indices]

    def read_inputs(self, indices: slice | np.ndarray, flips: Flips = NO_FLIPS) -> np.ndarray:
        """Return the input events, counted on the high-resolution grid."""
        return _read_counts(self.input_level, self.input_ranges[indices], self.output_size, flips)

    def read_low_resolution_counts(self, indices: slice | np.ndarray, flips: Flips = NO_FLIPS) -> np.ndarray:
        """Return the input events, counted on the input sensor's grid."""
        return _read_counts(self.input_level, self.input_ranges[indices], self.input_level.size, flips)

    def read_model_inputs(self, layout: StepLayout, indices: slice | np.ndarray, flips: Flips = NO_FLIPS) -> np.ndarray:
        """Return the input events, counted on the grid of `layout`."""
        read_counts = self.read_low_resolution_counts if layout.has_coarse_input else self.read_inputs
        return read_counts(indices, flips)

    def read_targets(self, indices: slice | np.ndarray, flips: Flips = NO_FLIPS) -> np.ndarray:
        """Return the counts of the target events."""
        assert self.target_level is not None
        return _read_counts(self.target_level, self.target_ranges[indices], self.output_size, flips)

    def read_target_events(self, index: int) -> np.ndarray:
        """Return the target events of one window as rows (x, y, t), with t normalized to [0, 1]."""
        assert self.target_level is not None
        x, y, t = self.target_level.read_columns(*self.target_ranges[index], "xs", "ys", "ts")
        times = (t - t[:1]) / (np.ptp(t) or 1) if len(t) else t
        height, width = self.output_size
        return np.column_stack([x, y, times])[(x >= 0) & (x < width) & (y >= 0) & (y < height)]

    def read_frame(self, index: int) -> np.ndarray | None:
        """Return the first RGB frame after the window's center, or None if the file has no frames."""
        if not len(self._frame_times):
            return None
        center = self.input_ranges[index].sum() // 2
        (times,) = self.input_level.read_columns(center, center + 1, "ts")
        frame_index = int(self._frame_times.searchsorted(times[0]))
        return read_frame(self.path, min(frame_index, len(self._frame_times) - 1), self.output_size)

    @cached_property
    def _frame_times(self) -> np.ndarray:
        return read_frame_times(self.path)

    def _compute_input_ranges(self, mode: str, hop: float) -> np.ndarray:
        """As upstream, the last event of a level is never used, and windows by time or by frame never overlap."""
        last_index = self.input_level.event_count - 1
        if mode == "events":
            starts = int(hop) * self._create_window_indices((last_index + 1) // hop)
            return np.column_stack([starts, np.minimum(starts + int(self.window_length), last_index)])
        if mode == "time":
            first_time, last_time = self.input_level.read_times(np.array([0, last_index]))
            indices = self._create_window_indices((last_time - first_time) / hop)
            end_times = hop * indices + first_time + self.window_length
        else:
            end_times = self._frame_times[:-1]
            if not len(end_times):
                raise UserError(f"{self.path}: has fewer than two frames for data.mode=frame. Set another data.mode.")
        ends = np.maximum.accumulate(np.minimum(self.input_level.search_times(end_times), last_index))
        return np.column_stack([np.append(0, ends)[:-1], ends])

    def _compute_adaptive_ranges(self, spec: WindowSpec, min_window_count: int) -> np.ndarray:
        """Return the windows of `WindowSplitter` that consist of complete hops, without the level's last event."""
        assert spec.max_hop_density
        end = self.input_level.event_count - 1
        max_length = max(min(spec.hop_length, end // (min_window_count + spec.hops_per_window - 1)), 1)
        self._check_window_count(end / max_length)
        boundaries = [0]
        while (start := boundaries[-1]) < end:
            x, y = self.input_level.read_columns(start, min(start + max_length, end), "xs", "ys")
            hop_length, hop_count = plan_hops(x, y, max_length, spec.max_hop_density)
            if not hop_count:
                break
            boundaries += range(start + hop_length, start + hop_count * hop_length + 1, hop_length)
        indices = np.array(boundaries)
        return np.column_stack([indices[: -spec.hops_per_window], indices[spec.hops_per_window :]])

    def _compute_target_ranges(self, target_level: EventLevel, scale: int) -> np.ndarray:
        """As upstream, a target starts at the input's time and has scale² times its events, whatever their duration."""
        lengths = scale**2 * (self.input_ranges[:, 1] - self.input_ranges[:, 0])
        starts = target_level.search_times(self.input_level.read_times(self.input_ranges[:, 0]))
        starts = np.minimum(starts, target_level.event_count - 1 - lengths)
        if (starts < 0).any():
            raise UserError(
                f"{self.path}: a window's target needs {lengths.max():,} events, and level {target_level.name} has "
                f"{target_level.event_count:,}. Lower data.window."
            )
        return np.column_stack([starts, starts + lengths])

    def _create_window_indices(self, window_count: float) -> np.ndarray:
        self._check_window_count(window_count)
        return np.arange(int(window_count))

    def _check_window_count(self, window_count: float) -> None:
        if window_count > MAX_WINDOWS:
            raise UserError(
                f"{self.path}: would have {window_count:.3g} windows, and the limit is {MAX_WINDOWS:,}."
                f" Check data.window={self.window_length:g} and its unit."
            )


def read_window_events(level: EventLevel, ranges: np.ndarray) -> Events:
    """Return the events from the first start in `ranges` to the last end, without times, which counting ignores."""
    x, y, polarities = level.read_columns(ranges.min(), ranges.max(), "xs", "ys", "ps")
    return Events(x, y, np.zeros(0, np.int64), polarities > 0)


def _read_counts(level: EventLevel, ranges: np.ndarray, image_size: Size, flips: Flips) -> np.ndarray:
    return count_events(read_window_events(level, ranges), level.size, image_size, ranges - ranges.min(), flips)
