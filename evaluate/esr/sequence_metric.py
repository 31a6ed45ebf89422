"""The upstream validation protocol: one reset per sequence, and an unweighted mean over sequences."""

from statistics import fmean

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from PIL.Image import Image

from segwright.evaluate.esr.datasets import SequenceEvaluationDataset, SequenceTargets, add_split_info
from segwright.evaluate.esr.predictor import EventPredictor, StepOutputs, move_counts_to_device
from segwright.evaluate.esr.recorder import WindowRecorder
from segwright.evaluate.esr.summary import create_score_table
from segwright.evaluate.esr.visualize import draw_tensor_panels
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.image_quality import compute_mse, upsample_bicubic

RECORDED_SCORES = ("mse", "loss", "last_mse")


class SequenceMetric:
    """`loss` is the sum of the MSE of a sequence's steps, `mse` is their mean, and `last_mse` is that of the last."""

    def __init__(
        self,
        predictor: EventPredictor,
        dataset: SequenceEvaluationDataset,
        *,
        draw_overview: bool,
        record_samples: bool,
    ) -> None:
        self._predictor = predictor
        self._dataset = dataset
        self._draw_overview = draw_overview
        self._sequence_scores: list[dict[str, float]] = []
        self._images: dict[str, Image] = {}
        self._recorder = None
        if record_samples:
            recording_names = [recording.name for recording, _ in dataset.starts]
            self._recorder = WindowRecorder(
                dataset.names, recording_names, RECORDED_SCORES, dataset.config, "sequences"
            )

    def update(self, outputs: list[StepOutputs], sequence: SequenceTargets, /) -> None:
        """Score one sequence."""
        predictions = outputs[0].counts
        targets = sequence.targets.float()
        recording, start = self._dataset.starts[sequence.sample_index]
        window_indices = np.arange(len(targets)) + start + self._dataset.layout.past_count
        low_resolution = recording.read_low_resolution_counts(window_indices)
        baseline = upsample_bicubic(move_counts_to_device(low_resolution, targets.device), recording.output_size)
        step_errors = compute_mse(predictions, targets).tolist()
        scores = {
            "mse": fmean(step_errors),
            "loss": sum(step_errors),
            "last_mse": step_errors[-1],
            "bicubic_mse": float(compute_mse(baseline, targets).mean()),
            "zeros_mse": float(compute_mse(torch.zeros_like(targets), targets).mean()),
        }
        self._sequence_scores.append(scores)
        last_step_counts = {
            "coarse": torch.from_numpy(low_resolution[-1]),
            "input": sequence.inputs[self._dataset.target_slice][-1],
            "output": predictions[-1],
            "truth": targets[-1],
        }
        if self._recorder:
            self._recorder.add_window(sequence.sample_index, scores["mse"], last_step_counts)
            self._recorder.add_scores(sequence.sample_index, {name: [value] for name, value in scores.items()})
        if self._draw_overview and not self._images:
            frame = recording.read_frame(int(window_indices[-1]))
            self._images["overview"] = draw_tensor_panels(last_step_counts, frame)

    def all_reduce(self, accelerator: Accelerator, /) -> None:
        """Gather the scores of all sequences."""
        self._sequence_scores = gather_object(self._sequence_scores)
        if self._recorder:
            self._recorder.gather()

    def compute(self) -> EvaluationResult:
        """Return the means over the sequences. `fmean` rounds only once, so the order of the ranks does not matter."""
        scores = {name: fmean(row[name] for row in self._sequence_scores) for name in self._sequence_scores[0]}
        sequence_count = len(self._dataset.names)
        protocol = {
            "samples": f"{sequence_count:,} sequences of {self._dataset.config.length} windows",
            "loss": f"{scores['loss']:.6g}",
            **self._predictor.describe_inference(),
        }
        return EvaluationResult(
            sequence_count,
            scores,
            primary_score=-scores["mse"],
            counts={"sequences": sequence_count},
            protocol=add_split_info(protocol, self._dataset.split_info),
            table=create_score_table({"mean": scores}),
            images=self._images,
            sample_recorder=self._recorder,
        )
