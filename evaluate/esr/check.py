"""`segwright check esr`. A sample is one recording."""

from functools import partial
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.errors import skip_on_data_error
from segwright.common.logging import log
from segwright.data.esr.counts import POLARITIES
from segwright.data.esr.dataset import drop_short_recordings
from segwright.data.esr.levels import EventLevel
from segwright.data.esr.splits import RecordingSource, create_split
from segwright.data.esr.windows import WindowedRecording
from segwright.data.splits import SplitContext, resolve_splits
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.esr.config import InferenceConfig
from segwright.evaluate.esr.visualize import draw_panels
from segwright.evaluate.tasks import Overrides

CHUNK_SIZE = 1 << 20  # events


def check_dataset(overrides: Overrides, scratch_directory: Path, accelerator: Accelerator) -> DatasetCheck:
    """Open the training and the validation split, as a run with the settings `overrides` would."""
    config = InferenceConfig().apply_overrides(overrides)
    source = RecordingSource(config.data, config.stream, scratch_directory)
    subsets = resolve_splits(source, config.data, SplitContext(accelerator, is_checking=True))
    train_split = create_split(subsets.train)
    val_split = create_split(subsets.val)
    splits = {}
    for name, split in (("train", train_split), ("val", val_split)):
        recordings = split.open_recordings(config.data, config.stream, scratch_directory)
        with skip_on_data_error():
            drop_short_recordings(recordings, config.data.length, f"in {name}")
        names = [recording.name for recording in recordings]
        splits[name] = SplitCheck(names, partial(_read_sample, recordings), partial(_draw_sample, recordings))
    return DatasetCheck(POLARITIES, "events", splits, f"Validation is on {val_split.label}.")


def _read_sample(recordings: list[WindowedRecording], index: int) -> np.ndarray:
    """Return the input events per polarity."""
    recording = recordings[index]
    if not len(recording):
        return np.zeros(2, np.int64)
    polarity_counts = _count_polarities(recording.input_level, recording.input_ranges)
    if recording.target_level:
        _count_polarities(recording.target_level, recording.target_ranges)  # only for its errors and warnings
    return polarity_counts


def _count_polarities(level: EventLevel, ranges: np.ndarray) -> np.ndarray:
    """Return the number of positive and negative events in `ranges`, and warn about those outside the sensor."""
    counts = np.zeros(3, np.int64)  # positive, negative, outside
    end = ranges.max()
    for start in range(ranges.min(), end, CHUNK_SIZE):
        x, y, polarities = level.read_columns(start, min(start + CHUNK_SIZE, end), "xs", "ys", "ps")
        is_inside = (x >= 0) & (x < level.size[1]) & (y >= 0) & (y < level.size[0])
        counts += np.bincount(np.where(is_inside, polarities <= 0, 2), minlength=3)
    if counts[2]:
        log.warning(
            f"{level.path}: {counts[2]:,} events of level {level.name} are outside the sensor, and are ignored."
        )
    return counts[:2]


def _draw_sample(recordings: list[WindowedRecording], index: int) -> Image:
    recording = recordings[index]
    if not len(recording):
        return draw_panels({"no window": np.zeros((2, *recording.output_size))})
    center = slice(len(recording) // 2, len(recording) // 2 + 1)
    target = recording.read_targets(center)[0] if recording.target_level else None
    return draw_panels({"input": recording.read_inputs(center)[0], "truth": target})
