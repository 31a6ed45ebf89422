"""Read a training sequence from a region of the sensor, with windows of a random length.

The region is chosen before counting, so the cost does not depend on the sensor's size. It starts at an input pixel.
"""

import numpy as np

from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import Flips
from segwright.data.esr.preprocess import count_events
from segwright.data.esr.streams.events import Events, Size
from segwright.data.esr.synthetic_events import generate_counts, sample_log_uniform
from segwright.data.esr.windows import WindowedRecording, read_window_events

SYNTHETIC_ONLY_PROBABILITY = 0.3  # that generated events replace the recorded ones, instead of being added


class RegionReader:
    """Applies `data.augment.crop`, `.on_events`, `.stretch` and `.synthetic` to the windows of one recording.

    Attributes:
        input_size: Height and width of a region on the input grid.
        output_size: The same on the output grid.
    """

    def __init__(
        self, recording: WindowedRecording, config: DataConfig, layout: StepLayout, crop_size: np.ndarray | None
    ) -> None:
        self._recording = recording
        self._config = config
        self._layout = layout
        self.input_size = recording.input_level.size
        self.output_size = recording.output_size
        if crop_size is not None:
            height, width = np.maximum(crop_size // config.scale, 1).tolist()
            self.input_size = height, width
            self.output_size = config.scale * height, config.scale * width
        # Corresponding event indices of the two levels. Searching the file by time would read all of its times.
        self._input_indices = np.append(recording.input_ranges[:, 0], recording.input_ranges.max()).astype(float)
        self._target_indices = np.append(recording.target_ranges[:, 0], recording.target_ranges.max()).astype(float)

    def read_sequence(
        self, indices: np.ndarray, flips: Flips, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 inputs of the windows `indices` on the model's grid, and the targets of its steps."""
        recording = self._recording
        assert recording.target_level is not None
        input_ranges = recording.input_ranges[indices]
        target_ranges = recording.target_ranges[indices]
        if self._config.augment.stretch > 1:
            input_ranges, target_ranges = self._stretch_ranges(input_ranges, rng)
        target_slice = self._layout.get_current_slice(len(indices))
        target_ranges = target_ranges[target_slice]

        input_events = read_window_events(recording.input_level, input_ranges)
        input_corner, target_corner = self._sample_corners(input_events, rng)
        image_size = self._layout.get_input_size(self.input_size, self.output_size)
        inputs = _count_region(input_events, input_ranges, input_corner, self.input_size, image_size, flips)
        target_events = read_window_events(recording.target_level, target_ranges)
        targets = _count_region(target_events, target_ranges, target_corner, self.output_size, self.output_size, flips)
        if rng.random() < self._config.augment.synthetic:
            self._add_synthetic_events(inputs, targets, input_ranges, rng)
        return inputs, targets

    def _stretch_ranges(self, ranges: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return input and target ranges of scaled windows. They stay within the recording's windows, and its split."""
        stretch = self._config.augment.stretch
        first_index, last_index = self._input_indices[[0, -1]]
        span = max(np.ptp(ranges), 1)
        max_factor = min(stretch, (last_index - first_index) / span)
        factor = sample_log_uniform((1 / stretch, max(max_factor, 1)), rng)
        start = min(ranges.min(), last_index - factor * span)
        input_ranges = np.rint(start + factor * (ranges - ranges.min())).clip(first_index, last_index).astype(np.int64)
        target_starts = np.interp(input_ranges[:, :1], self._input_indices, self._target_indices)
        target_lengths = self._config.scale**2 * np.diff(input_ranges)
        target_ranges = np.rint(np.hstack([target_starts, target_starts + target_lengths]))
        return input_ranges, np.minimum(target_ranges, self._target_indices[-1]).astype(np.int64)

    def _sample_corners(self, events: Events, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the region's first (row, column) on the input grid and on the output grid."""
        sensor_size = np.array(self._recording.input_level.size)
        region_size = np.array(self.input_size)
        if len(events.x) and rng.random() < self._config.augment.on_events:
            index = rng.integers(len(events.x))
            corner = np.array([events.y[index], events.x[index]], np.int64) - rng.integers(region_size)
            corner = corner.clip(0, sensor_size - region_size)
        else:
            corner = rng.integers(sensor_size - region_size + 1)
        # A level's size is rounded, so the ratio of the two sizes can differ from the scale.
        target_center = (corner + region_size / 2) * self._recording.output_size / sensor_size
        return corner, np.rint(target_center - np.array(self.output_size) / 2).astype(np.int64)

    def _add_synthetic_events(
        self, inputs: np.ndarray, targets: np.ndarray, ranges: np.ndarray, rng: np.random.Generator
    ) -> None:
        if rng.random() < SYNTHETIC_ONLY_PROBABILITY:
            inputs[:] = 0
            targets[:] = 0
        scale = self._config.scale
        height, width = (
            min(lengths[0], lengths[1] // scale) for lengths in zip(self.input_size, self.output_size, strict=True)
        )
        input_counts, target_counts = generate_counts(ranges, (height, width), scale, rng)
        stride = 1 if self._layout.has_coarse_input else scale
        inputs[..., : stride * height : stride, : stride * width : stride] += input_counts
        targets[..., : scale * height, : scale * width] += target_counts[self._layout.get_current_slice(len(ranges))]


def _count_region(
    events: Events, ranges: np.ndarray, corner: np.ndarray, region_size: Size, image_size: Size, flips: Flips
) -> np.ndarray:
    """Count the `events` of `read_window_events` as those of a sensor of `region_size` that starts at `corner`."""
    top, left = corner.astype(np.int16)
    shifted_events = events._replace(x=events.x - left, y=events.y - top)
    return count_events(shifted_events, region_size, image_size, ranges - ranges.min(), flips)
