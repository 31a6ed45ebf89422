"""A ready-made metric for a task that needs nothing but IoU and accuracy."""

from collections.abc import Sequence
from statistics import fmean

import torch
from accelerate import Accelerator
from torch import Tensor

from segwright.evaluate.result import EvaluationResult
from segwright.metrics.confusion import ConfusionMatrix


class ConfusionMetric:
    """Scores a predictor whose result for a sample is a tensor of labels. Targets outside the classes are ignored."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self.matrix = ConfusionMatrix(len(class_names), len(class_names))
        self.sample_count = 0

    def update(self, outputs: list[Tensor], targets: Tensor) -> None:
        """Count a batch. `targets` has the shape of the stacked `outputs`."""
        self.matrix.update(targets.cpu(), torch.stack(outputs).cpu())
        self.sample_count += len(outputs)

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Sum the counts of all ranks."""
        self.matrix = ConfusionMatrix.from_counts(self.matrix.counts.to(accelerator.device))
        self.matrix.all_reduce(accelerator)
        self.sample_count = int(accelerator.reduce(torch.tensor(self.sample_count, device=accelerator.device)))

    def compute(self) -> EvaluationResult:
        """Return each class's IoU, their mean `miou`, which is the primary score, and `accuracy`."""
        class_ious = zip(self.class_names, self.matrix.compute_iou(), strict=True)
        scores = {f"{name}_iou": iou for name, iou in class_ious if iou is not None}
        accuracy = self.matrix.compute_accuracy()
        if accuracy is not None:
            scores |= {"miou": fmean(scores.values()), "accuracy": accuracy}
        counts = {"confusion": self.matrix.counts.tolist()}
        return EvaluationResult(self.sample_count, scores, scores.get("miou", 0), counts)
