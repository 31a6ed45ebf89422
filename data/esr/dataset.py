"""The training dataset: sequences of consecutive windows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.common.loader import Dataset
from segwright.common.logging import log
from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import to_smallest_dtype
from segwright.data.esr.regions import RegionReader
from segwright.data.esr.transforms import crop_randomly, sample_flips, sample_noise, sample_pauses
from segwright.data.esr.windows import WindowedRecording


class SequenceBatch(NamedTuple):
    """Count images, as uint8 if they fit and otherwise as float32."""

    inputs: Tensor  # (B, L, 2, height, width), on the grid of the model's input
    targets: Tensor  # (B, step_count, 2, H, W): the target of each step's current window


def drop_short_recordings(
    recordings: Sequence[WindowedRecording], min_windows: int, purpose: str
) -> list[WindowedRecording]:
    """Return the recordings with at least `min_windows` windows, and log the others. `purpose` is for the messages."""
    if not recordings:
        raise UserError(f"There is no readable recording {purpose}.")
    short_names = [f"{recording.name} ({len(recording)})" for recording in recordings if len(recording) < min_windows]
    if len(short_names) == len(recordings):
        raise UserError(
            f"No file {purpose} has {min_windows} windows: {format_list(short_names)}."
            " Lower data.density (data.window, if it is set) or data.length."
        )
    if short_names:
        names = format_list(short_names, 20)
        log.warning(f"files {purpose} with fewer than {min_windows} windows are skipped: {names}.")
    return [recording for recording in recordings if len(recording) >= min_windows]


class SequenceDataset(Dataset[SequenceBatch]):
    """Sequences of `config.length` windows, for a model whose steps have `layout`.

    Attributes:
        starts: The recording and the first window index of each sequence.
        target_slice: The windows of a sequence that have a target.
    """

    def __init__(
        self, recordings: Sequence[WindowedRecording], config: DataConfig, layout: StepLayout, purpose: str
    ) -> None:
        if config.length < layout.window_count:
            raise UserError(
                f"data.length={config.length} must be at least {layout.window_count}, the windows of one model step."
            )
        self.config = config
        self.layout = layout
        self.target_slice = layout.get_current_slice(config.length)
        self.recordings = drop_short_recordings(recordings, config.length, purpose)
        self.starts: list[tuple[WindowedRecording, int]] = []
        for recording in self.recordings:
            start_indices = range(0, len(recording) - config.length + 1, config.step or config.length)
            self.starts += [(recording, start) for start in start_indices]
        self.names = [f"{recording.name} at {recording.input_ranges[start, 0]}" for recording, start in self.starts]
        min_size = np.min([recording.output_size for recording in self.recordings], 0)
        self.crop_size = None if config.augment.crop is None else np.minimum(min_size, config.augment.crop)
        self._region_readers: dict[WindowedRecording, RegionReader] = {}
        augment = config.augment
        if layout.needs_aligned_crops or augment.on_events or augment.stretch > 1 or augment.synthetic:
            for recording in self.recordings:
                self._region_readers[recording] = RegionReader(recording, config, layout, self.crop_size)

    def load_sample(self, index: int, rng: np.random.Generator | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 inputs and targets of sequence `index`. They are augmented if `rng` is given."""
        recording, start = self.starts[index]
        if rng is None:
            indices = np.arange(start, start + self.config.length)
            return recording.read_model_inputs(self.layout, indices), recording.read_targets(indices[self.target_slice])
        inputs, targets = self._load_augmented(index, rng)
        # Event counts are additive. One scene has a single density and one polarity per region; mixtures vary both.
        mix_count = rng.integers(self.config.augment.mix + 1)
        for other_index in rng.integers(len(self.starts), size=mix_count):
            if self.crop_size is not None or self.starts[other_index][0].output_size == recording.output_size:
                other_inputs, other_targets = self._load_augmented(other_index, rng)
                inputs = inputs + other_inputs
                targets = targets + other_targets
        return inputs, targets

    def _load_augmented(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        recording, start = self.starts[index]
        length = self.config.length
        flips = sample_flips(self.config.augment, rng)
        is_paused = sample_pauses(length, self.config.augment, rng)
        indices = start + (~is_paused).cumsum() - 1
        if reader := self._region_readers.get(recording):
            inputs, targets = reader.read_sequence(indices, flips, rng)
            sensor_size = reader.input_size
        else:
            inputs = recording.read_model_inputs(self.layout, indices, flips)
            targets = recording.read_targets(indices[self.target_slice], flips)
            sensor_size = recording.input_level.size
        sensor_fraction = math.prod(sensor_size) / math.prod(recording.input_level.size)
        if noise_count := int(recording.window_length * self.config.augment.noise * sensor_fraction):
            inputs += sample_noise(length, noise_count, sensor_size, (inputs.shape[2], inputs.shape[3]), rng)
        inputs[is_paused] = 0
        if self.crop_size is None or reader:
            return inputs, targets
        scale = self.config.scale if self.layout.has_coarse_input else 1
        return crop_randomly(inputs, targets, self.crop_size, rng, scale)

    def check_equal_sizes(self) -> None:
        """Raise UserError if samples differ in size, so that they cannot be stacked."""
        sizes = {recording.output_size for recording in self.recordings}
        if self.crop_size is None and len(sizes) > 1:
            raise UserError(
                f"Files of sizes {format_list(list(sizes))} cannot be in one micro-batch."
                " Set data.augment.crop or train.micro_batch=1."
            )

    def measure_density(self) -> float:
        """Return the events per input pixel in each recording's longest window, averaged over the recordings."""
        densities = []
        for recording in self.recordings:
            height, width = recording.input_level.size
            densities.append(np.diff(recording.input_ranges).max() / height / width)
        return fmean(densities)

    def collate(self, samples: list[tuple[np.ndarray, np.ndarray]]) -> SequenceBatch:
        """Stack `samples` into a batch."""
        inputs, targets = (to_smallest_dtype(np.stack(arrays)) for arrays in zip(*samples, strict=True))
        return SequenceBatch(torch.from_numpy(inputs), torch.from_numpy(targets))

    def count_labels(self, batch: SequenceBatch) -> Tensor:
        """Return the number of target events of each polarity, of shape (2,)."""
        return batch.targets.long().sum((0, 1, 3, 4))
