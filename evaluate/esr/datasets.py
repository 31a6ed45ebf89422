"""The datasets of the two evaluation protocols. Each sample is one batch, and starts from a reset predictor."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError
from segwright.common.io import atomic_write
from segwright.common.loader import Dataset
from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.dataset import SequenceBatch, SequenceDataset, drop_short_recordings
from segwright.data.esr.windows import WindowedRecording
from segwright.evaluate.esr.config import ESREvalConfig
from segwright.evaluate.esr.predictor import WindowBatch, get_steps_per_pass
from segwright.evaluate.esr.summary import FILES_DIRECTORY


class SplitInfo(NamedTuple):
    """The origin of the recordings that `segwright evaluate` scores."""

    label: str
    file_count: int
    downsampled_count: int  # files whose input level was derived from their events


class RecordingPass(NamedTuple):
    """Identifies the targets of one model pass over a recording."""

    recording: WindowedRecording
    steps: range  # indices among the recording's scored steps
    step_count: int  # of the entire recording
    window_indices: np.ndarray  # the current window of each step
    image_directory: Path | None  # receives the images of each step


class SequenceTargets(NamedTuple):
    """The counts of one sequence."""

    sample_index: int
    inputs: Tensor  # (L, 2, height, width)
    targets: Tensor  # (step_count, 2, H, W)


class RecordingDataset(Dataset[list[int]]):
    """The protocol "files". A sample is an entire recording, because the recurrent state runs through it.

    Its windows are read pass by pass, so a batch contains only the recording's index.
    """

    def __init__(
        self,
        recordings: Sequence[WindowedRecording],
        data_config: DataConfig,
        eval_config: ESREvalConfig,
        layout: StepLayout,
        device: torch.device,
        output_directory: Path | None = None,
        split_info: SplitInfo | None = None,
    ) -> None:
        self.config = data_config
        self.eval_config = eval_config
        self.layout = layout
        self.device = device
        self.output_directory = output_directory
        self.split_info = split_info
        self.min_windows = max(eval_config.length or 0, layout.window_count)
        # An explicit `eval.length` selects the steps of the upstream inference, which never repeats a window.
        self.first_start = -layout.past_count if layout.scores_first_window and not eval_config.length else 0
        self.recordings = drop_short_recordings(recordings, self.min_windows + self.first_start, "to score")
        self.names = [recording.name for recording in self.recordings]

    def load_sample(self, index: int, rng: np.random.Generator | None) -> int:
        return index

    def collate(self, samples: list[int]) -> list[int]:
        return samples

    def get_batch_key(self, index: int) -> int:
        return index

    def get_step_starts(self, recording: WindowedRecording) -> range:
        """Return the index of the first window of each scored step. A negative index stands for window 0."""
        return range(self.first_start, len(recording) - self.min_windows + 1, self.eval_config.step)

    def count_passes(self, indices: list[int]) -> int:
        return sum(len(self._plan_passes(self.recordings[index])) for index in indices)

    def iterate_passes(self, indices: list[int], batch: list[int]) -> Iterator[tuple[WindowBatch, RecordingPass]]:
        (index,) = indices
        recording = self.recordings[index]
        starts = self.get_step_starts(recording)
        is_contiguous = starts.step == 1
        with self._open_image_directory(recording) as image_directory:
            for steps in self._plan_passes(recording):
                first_window = starts[steps[0]]
                if is_contiguous and steps[0] > 0:  # the predictor has kept the other windows of this step
                    first_window += self.layout.window_count - 1
                window_indices = np.arange(first_window, starts[steps[-1]] + self.layout.window_count).clip(min=0)
                windows = recording.read_model_inputs(self.layout, window_indices)
                current_indices = np.array(starts[steps.start : steps.stop]) + self.layout.past_count
                targets = RecordingPass(recording, steps, len(starts), current_indices, image_directory)
                yield WindowBatch(windows, is_contiguous, recording.output_size), targets

    def _plan_passes(self, recording: WindowedRecording) -> list[range]:
        steps = range(len(self.get_step_starts(recording)))
        length = get_steps_per_pass(recording.output_size, self.device) if self.eval_config.step == 1 else 1
        return [steps[start : start + length] for start in steps[::length]]

    def _open_image_directory(self, recording: WindowedRecording) -> AbstractContextManager[Path | None]:
        """Yield the directory for the recording's images, or None. It appears only after the last pass."""
        if self.output_directory is None or not self.eval_config.pictures:
            return nullcontext()
        return atomic_write(self.output_directory / FILES_DIRECTORY / recording.name)


class SequenceEvaluationDataset(SequenceDataset):
    """The protocol "sequences", which is the upstream validation."""

    def __init__(
        self,
        recordings: Sequence[WindowedRecording],
        data_config: DataConfig,
        layout: StepLayout,
        split_info: SplitInfo | None = None,
    ) -> None:
        if not data_config.truth:
            raise UserError("eval.protocol=sequences needs the target level. Set data.truth=true.")
        super().__init__(recordings, data_config, layout, "to score")
        self.split_info = split_info

    def get_batch_key(self, index: int) -> int:
        """One sequence per batch, so that no score depends on the batch size or the number of processes."""
        return index

    def iterate_passes(self, indices: list[int], batch: SequenceBatch) -> Iterator[tuple[WindowBatch, SequenceTargets]]:
        (index,) = indices
        recording, _ = self.starts[index]
        inputs = WindowBatch(batch.inputs[0], output_size=recording.output_size)
        yield inputs, SequenceTargets(index, batch.inputs[0], batch.targets[0])


type EvaluationDataset = RecordingDataset | SequenceEvaluationDataset


def create_evaluation_dataset(
    recordings: Sequence[WindowedRecording],
    data_config: DataConfig,
    eval_config: ESREvalConfig,
    layout: StepLayout,
    device: torch.device,
    output_directory: Path | None = None,
    split_info: SplitInfo | None = None,
) -> EvaluationDataset:
    """Return the dataset of `eval.protocol`.

    Args:
        recordings: The files to score.
        data_config: The settings that they were opened with.
        eval_config: The `eval.*` settings.
        layout: What a step of the model reads.
        device: The model's device, which determines the steps per pass.
        output_directory: Receives the images of each recording.
        split_info: Is recorded in the result's protocol.
    """
    if eval_config.protocol == "sequences":
        return SequenceEvaluationDataset(recordings, data_config, layout, split_info)
    return RecordingDataset(recordings, data_config, eval_config, layout, device, output_directory, split_info)


def add_split_info(protocol: dict[str, Any], split_info: SplitInfo | None) -> dict[str, Any]:
    """Return a result's `protocol` with the entries for `split_info`."""
    if split_info is None:
        return protocol
    protocol = {"split": split_info.label} | protocol
    if split_info.downsampled_count:
        fraction = f"{split_info.downsampled_count} of {split_info.file_count}"
        protocol["coarse_events"] = f"made from the fine ones in {fraction} files"
    return protocol
