"""The published protocol: one reset per recording, a mean over its windows, and an unweighted mean over recordings."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError
from segwright.data.esr.counts import TooManyEventsError, generate_events, round_counts, subtract_count_offset
from segwright.evaluate.esr.baseline import compute_best_scaled_errors, compute_moments
from segwright.evaluate.esr.datasets import EvaluationDataset, RecordingDataset, RecordingPass, add_split_info
from segwright.evaluate.esr.lpips_weights import load_lpips
from segwright.evaluate.esr.predictor import EventPredictor, StepOutputs, move_counts_to_device
from segwright.evaluate.esr.recorder import WindowRecorder
from segwright.evaluate.esr.sequence_metric import SequenceMetric
from segwright.evaluate.esr.summary import RecordingScores, summarize_recordings, write_upstream_summaries
from segwright.evaluate.esr.visualize import colorize_counts, draw_panels
from segwright.evaluate.evaluator import Metric
from segwright.evaluate.result import EvaluationResult
from segwright.metrics import image_quality
from segwright.metrics.lpips import LPIPS, MIN_IMAGE_LENGTH

_PIXEL_METRICS = {
    "l1": image_quality.compute_l1,
    "mse": image_quality.compute_mse,
    "psnr": image_quality.compute_psnr,
    "ssim": image_quality.compute_ssim,
}
# The caption of a count image → the prefix of its directory in the upstream layout
_IMAGE_PREFIXES = {"coarse": "lr", "input": "hr_scaled", "bicubic": "hr_bicubic", "output": "hr_esr", "truth": "hr_gt"}


def prepare_metric(
    predictor: EventPredictor,
    dataset: EvaluationDataset,
    bicubic_gain: float | None,
    accelerator: Accelerator,
    *,
    record_samples: bool,
) -> Callable[[], Metric[StepOutputs, Any]]:
    """Return a function that creates a new metric for `dataset`. The LPIPS weights are loaded once, here.

    Args:
        predictor: Gives the device, the precision and the parameter count.
        dataset: Determines the protocol.
        bicubic_gain: The factor of the scaled bicubic baseline, or None to omit that baseline.
        accelerator: All ranks must call this function.
        record_samples: Whether to keep each window's scores for a report.
    """
    is_main_process = accelerator.is_main_process
    if not isinstance(dataset, RecordingDataset):
        return partial(SequenceMetric, predictor, dataset, draw_overview=is_main_process, record_samples=record_samples)
    lpips = None
    notes = {}
    if "lpips" in dataset.eval_config.scores and dataset.config.truth:
        lpips, failure = load_lpips(dataset.eval_config.lpips_weights, accelerator)
        if failure:
            notes["lpips"] = f"left out, since {failure}"
    return partial(
        RecordingMetric,
        predictor,
        dataset,
        bicubic_gain,
        lpips,
        notes,
        draw_overview=is_main_process,
        record_samples=record_samples,
    )


class RecordingMetric:
    """Scores the passes of a `RecordingDataset`, which must arrive in order. See `prepare_metric`."""

    def __init__(
        self,
        predictor: EventPredictor,
        dataset: RecordingDataset,
        bicubic_gain: float | None,
        lpips: LPIPS | None,
        notes: dict[str, str],
        *,
        draw_overview: bool,
        record_samples: bool,
    ) -> None:
        self._predictor = predictor
        self._dataset = dataset
        self._bicubic_gain = bicubic_gain
        self._lpips = lpips
        self._notes = notes
        self._draw_overview = draw_overview
        self._score_names = {"mse", *dataset.eval_config.scores}
        self._recording_scores: list[RecordingScores] = []
        self._images: dict[str, Image] = {}
        self._sample_offsets: dict[str, int] = {}  # by recording: the recorder's index of its first step
        self._recorder = self._create_recorder() if record_samples and dataset.config.truth else None
        # Of the current recording
        self._window_scores = defaultdict[str, list[float]](list)
        self._bicubic_moments: list[list[float]] = []  # of each window; see `compute_best_scaled_errors`
        self._seconds = 0.0
        self._empty_channel_count = 0

    def update(self, outputs: list[StepOutputs], targets: RecordingPass, /) -> None:
        """Score the steps of one pass, and write their images."""
        (output,) = outputs
        recording = targets.recording
        device = output.counts.device
        low_resolution = move_counts_to_device(recording.read_low_resolution_counts(targets.window_indices), device)
        counts = {
            "coarse": low_resolution,
            "output": output.counts.contiguous(),
            "bicubic": image_quality.upsample_bicubic(low_resolution, recording.output_size),
        }
        self._seconds += output.seconds
        if recording.target_level:
            counts["truth"] = move_counts_to_device(recording.read_targets(targets.window_indices), device)
            self._add_scores(counts, targets)
        self._draw_images(counts, targets)
        if targets.steps.stop == targets.step_count:
            self._finish_recording(recording.name, targets.step_count)

    def all_reduce(self, accelerator: Accelerator, /) -> None:
        """Gather the scores of all recordings. The main rank writes the upstream summary files."""
        self._recording_scores = sorted(gather_object(self._recording_scores), key=lambda scores: scores.name)
        if self._dataset.output_directory and accelerator.is_main_process:
            parameter_count = sum(parameter.numel() for parameter in self._predictor.model.parameters())
            write_upstream_summaries(self._dataset.output_directory, self._recording_scores, parameter_count)
        if self._recorder:
            self._recorder.gather()

    def compute(self) -> EvaluationResult:
        """Return the means over the recordings."""
        first = self._dataset.recordings[0]
        window_count = sum(scores.window_count for scores in self._recording_scores)
        qualifier = " on average" if self._dataset.config.get_max_hop_density() else ""
        windows = (
            f"of {first.window_length:g}{qualifier} by {self._dataset.config.mode},"
            f" from {first.input_level.size} to {first.output_size}"
        )
        if len(self._recording_scores) > 1:
            windows += " in the first file"
        protocol = {
            "samples": f"{window_count:,} windows of {len(self._recording_scores):,} files, which weigh the same",
            "windows": windows,
            **self._notes,
            **self._predictor.describe_inference(),
        }
        result = summarize_recordings(self._recording_scores, protocol)
        protocol = add_split_info(result.protocol, self._dataset.split_info)
        return replace(result, protocol=protocol, images=self._images, sample_recorder=self._recorder)

    def _create_recorder(self) -> WindowRecorder:
        sample_names: list[str] = []
        recording_names: list[str] = []
        for recording in self._dataset.recordings:
            self._sample_offsets[recording.name] = len(sample_names)
            for start in self._dataset.get_step_starts(recording):
                sample_names.append(f"{recording.name}, step {start - self._dataset.first_start}")
                recording_names.append(recording.name)
        requested_names = dict.fromkeys(("mse", *self._dataset.eval_config.scores))
        score_names = [name for name in requested_names if name != "lpips" or self._lpips]
        return WindowRecorder(sample_names, recording_names, score_names, self._dataset.config, "files")

    def _add_scores(self, counts: dict[str, Tensor], targets: RecordingPass) -> None:
        self._empty_channel_count += int((counts["truth"].amax((2, 3)) == 0).sum())
        for name, values in self._compute_image_scores(counts).items():
            self._window_scores[name] += values.tolist()
        self._bicubic_moments += compute_moments(counts["bicubic"], counts["truth"]).tolist()
        if "chamfer" in self._score_names:
            self._add_chamfer_distances(counts, targets)
        if self._recorder:
            for index, step in enumerate(targets.steps):
                window_counts = {name: counts[name][index] for name in ("coarse", "output", "truth")}
                sample_index = self._sample_offsets[targets.recording.name] + step
                self._recorder.add_window(sample_index, self._window_scores["mse"][step], window_counts)

    def _compute_image_scores(self, counts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return one value per step for each score of the model and of the baselines."""
        target = counts["truth"]
        scores = {}
        for prefix, prediction in (("", counts["output"]), ("bicubic_", counts["bicubic"])):
            for name, compute_score in _PIXEL_METRICS.items():
                if name in self._score_names:
                    scores[prefix + name] = compute_score(prediction, target)
        scores["zeros_mse"] = image_quality.compute_mse(torch.zeros_like(target), target)
        if self._bicubic_gain is not None:
            scores["scaled_bicubic_mse"] = image_quality.compute_mse(self._bicubic_gain * counts["bicubic"], target)
        if self._lpips:
            distances = torch.full((2, len(target)), torch.nan)
            if min(target.shape[2:]) >= MIN_IMAGE_LENGTH:
                distances = self._lpips([counts["output"], counts["bicubic"]], target)
            scores["lpips"], scores["bicubic_lpips"] = distances
        return scores

    def _add_chamfer_distances(self, counts: dict[str, Tensor], targets: RecordingPass) -> None:
        recording = targets.recording
        for index, window_index in enumerate(targets.window_indices.tolist()):
            rng = np.random.default_rng(window_index)
            max_totals = (self._dataset.config.scale**2 * counts["coarse"][index].sum((1, 2))).cpu().numpy()
            streams = []
            for name in ("output", "bicubic"):
                expected_counts = subtract_count_offset(counts[name][index].cpu().numpy(), max_totals)
                try:
                    streams.append(generate_events(round_counts(expected_counts, rng), rng))
                except TooManyEventsError as error:
                    raise UserError(f"{recording.path}: {error}") from None
            target_events = recording.read_target_events(window_index)
            distances = image_quality.compute_chamfer_distances(streams, target_events, recording.output_size)
            self._window_scores["chamfer"].append(distances[0])
            self._window_scores["bicubic_chamfer"].append(distances[1])

    def _draw_images(self, counts: dict[str, Tensor], targets: RecordingPass) -> None:
        """The overview shows the central step of this rank's first recording."""
        for index, (step, window_index) in enumerate(zip(targets.steps, targets.window_indices.tolist(), strict=True)):
            is_overview = self._draw_overview and not self._images and step == targets.step_count // 2
            if not (is_overview or targets.image_directory):
                continue
            arrays = {name: tensor[index].cpu().numpy() for name, tensor in counts.items()}
            arrays["input"] = targets.recording.read_inputs(slice(window_index, window_index + 1))[0]
            frame = targets.recording.read_frame(window_index)
            if is_overview:
                panels = {name: arrays.get(name) for name in _IMAGE_PREFIXES}
                self._images["overview"] = draw_panels(panels | {"frame": frame})
            if targets.image_directory:
                self._write_images(targets.image_directory, step, arrays, frame)

    def _write_images(
        self, directory: Path, step: int, counts: dict[str, np.ndarray], frame: np.ndarray | None
    ) -> None:
        counts = counts | {"output": counts["output"].round()}
        images = {
            f"event_img/{_IMAGE_PREFIXES[name]}_event_img": colorize_counts(array, self._dataset.eval_config.style)
            for name, array in counts.items()
        }
        if frame is not None:
            images["img/gt_img"] = frame
        for subdirectory, image in images.items():
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            _, encoded = cv2.imencode(".png", image[..., ::-1])
            (directory / subdirectory / f"{step:09d}.png").write_bytes(encoded.tobytes())

    def _finish_recording(self, name: str, step_count: int) -> None:
        if self._bicubic_moments:
            self._window_scores["best_scaled_bicubic_mse"] = compute_best_scaled_errors(self._bicubic_moments)
            self._bicubic_moments = []
        if self._recorder:
            self._recorder.add_scores(self._sample_offsets[name], self._window_scores)
        self._recording_scores.append(
            RecordingScores.from_windows(
                name, step_count, self._window_scores, self._seconds, self._empty_channel_count
            )
        )
        self._window_scores.clear()
        self._seconds = 0.0
        self._empty_channel_count = 0
