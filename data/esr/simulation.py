"""Simulate events from frames, as ESIM does. Each level is simulated from resized frames, not by dropping events."""

from collections.abc import Iterable

import cv2
import h5py
import numpy as np
from PIL import Image

from segwright.data.esr.levels import FrameFormat, append_events, compute_level_size, create_levels, write_frame
from segwright.data.esr.streams.events import Size

LOG_OFFSET = 1e-3
REFRACTORY_SECONDS = 1e-4
THRESHOLD_RANGE = 0.2, 0.5


class EventSimulator:
    """Log brightness is linear between frames. A pixel fires whenever it is one threshold away from its reference.

    Args:
        frame: The first uint8 grayscale frame, of shape (H, W).
        time: Its time in seconds.
        thresholds: The positive and the negative contrast threshold.
    """

    def __init__(self, frame: np.ndarray, time: float, thresholds: tuple[float, float]) -> None:
        self.brightness = _compute_log_brightness(frame)
        self.time = time
        self.thresholds = thresholds
        self.width = frame.shape[1]
        self.reference = self.brightness.copy()
        self.last_event_times = np.full(frame.size, -np.inf)

    def process_frame(self, frame: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return x, y, t and the boolean polarity of the events since the previous frame, in time order."""
        brightness = _compute_log_brightness(frame)
        chunks = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))]
        steps = np.where(brightness > self.brightness, self.thresholds[0], -self.thresholds[1])
        pixels = np.flatnonzero((brightness - self.reference) / steps >= 1)
        while len(pixels):  # each iteration handles the next threshold crossing of all pixels
            self.reference[pixels] += steps[pixels]
            previous = self.brightness[pixels]
            fractions = (self.reference[pixels] - previous) / (brightness[pixels] - previous)
            times = np.minimum(self.time + fractions * (time - self.time), time)
            fires = times - self.last_event_times[pixels] >= REFRACTORY_SECONDS
            self.last_event_times[pixels[fires]] = times[fires]
            chunks.append((pixels[fires], times[fires], steps[pixels[fires]] > 0))
            pixels = pixels[(brightness[pixels] - self.reference[pixels]) / steps[pixels] >= 1]
        self.brightness = brightness
        self.time = time
        pixels, times, is_positive = map(np.concatenate, zip(*chunks, strict=True))
        order = times.argsort(kind="stable")
        return pixels[order] % self.width, pixels[order] // self.width, times[order], is_positive[order]


def simulate_levels(
    file: h5py.File,
    frames: Iterable[np.ndarray],
    frame_rate: float,
    factors: tuple[int, ...],
    rng: np.random.Generator,
    frame_format: FrameFormat | None,
) -> None:
    """Simulate events at several resolutions, and write them to `file`.

    Args:
        file: An empty HDF5 file.
        frames: uint8 RGB frames of equal size.
        frame_rate: Frames per second.
        factors: The downsampling factor of each level.
        rng: Draws one pair of thresholds for all levels.
        frame_format: How to store the frames, or None to leave them out.
    """
    positive_threshold = rng.uniform(*THRESHOLD_RANGE)
    negative_threshold = float(np.clip(positive_threshold * rng.normal(1, 0.1), *THRESHOLD_RANGE))
    simulators: dict[int, EventSimulator] = {}
    for index, frame in enumerate(frames):
        sensor_size = frame.shape[0], frame.shape[1]
        gray_frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        time = index / frame_rate
        if index == 0:
            create_levels(file, sensor_size)
        if frame_format:
            write_frame(file, index, frame, time, frame_format)
        for factor in factors:
            level_frame = resize_image(gray_frame, compute_level_size(sensor_size, factor))
            if index == 0:
                simulators[factor] = EventSimulator(level_frame, 0, (positive_threshold, negative_threshold))
            else:
                append_events(file, factor, *simulators[factor].process_frame(level_frame, time))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize bicubically. Unlike OpenCV, Pillow antialiases when it downsamples, as a larger pixel would."""
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))


def _compute_log_brightness(frame: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(frame.ravel() / 255 + LOG_OFFSET))
