"""Segmentation scores of voxels or points: IoU, accuracy, average precision and the loss."""

from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from segwright.metrics.average_precision import AveragePrecision
from segwright.metrics.confusion import LOSS_UNIT, ConfusionMatrix

CHUNK_SIZE = 1 << 21  # probabilities per histogram update


class SegmentationScores:
    """Integer statistics of one resolution, voxels or points, from which its scores are computed."""

    def __init__(self, num_classes: int, device: torch.device) -> None:
        self.confusion = ConfusionMatrix(num_classes, num_classes, device=device)
        self._average_precision = AveragePrecision(device)
        self._totals = torch.zeros(2, dtype=torch.int64, device=device)  # fixed-point loss sum, ignored label count

    def update(self, probabilities: Tensor, labels: Tensor, voxel_indices: Tensor) -> None:
        """Add the targets of one cloud.

        Args:
            probabilities: The predictions for the voxels, of shape (V, num_classes).
            labels: Target class indices of shape (N,); -1 is ignored.
            voxel_indices: The row of `probabilities` for each target, of shape (N,).
        """
        num_classes = probabilities.shape[1]
        is_labeled = labels >= 0
        self.confusion.update(labels, probabilities.argmax(1)[voxel_indices])
        self._totals[1] += (~is_labeled).sum()
        # Targets with the same voxel and label have the same score, so each pair is processed once.
        pairs, pair_counts = (voxel_indices.long() * num_classes + labels)[is_labeled].unique(return_counts=True)
        rows_per_chunk = CHUNK_SIZE // num_classes
        for chunk, counts in zip(pairs.split(rows_per_chunk), pair_counts.split(rows_per_chunk), strict=True):
            chunk_probabilities = probabilities[chunk // num_classes]
            targets = chunk % num_classes
            self._average_precision.update(chunk_probabilities, targets, counts)
            target_probabilities = chunk_probabilities.gather(1, targets[:, None])[:, 0]
            losses = -target_probabilities.nan_to_num(0).clamp(min=1e-30).double().log()
            self._totals[0] += ((losses * LOSS_UNIT).round().long() * counts).sum()

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Sum over all processes. Every process must call this once after the loop, also one without samples."""
        self.confusion.all_reduce(accelerator)
        self._totals = accelerator.reduce(self._totals, "sum")
        self._average_precision.all_reduce()

    def compute(self, class_names: list[str]) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the scores that are defined, and the raw counts `confusion` and `ignored`."""
        loss_sum, ignored_count = self._totals.tolist()
        raw_counts = {"confusion": self.confusion.counts.tolist(), "ignored": ignored_count}
        accuracy = self.confusion.compute_accuracy()
        if accuracy is None:
            return {}, raw_counts
        scores = {"precision_at_1": accuracy, "loss": loss_sum / LOSS_UNIT / int(self.confusion.counts.sum())}
        for suffix, mean_name, values in (
            ("iou", "miou", self.confusion.compute_iou()),
            ("accuracy", "class_accuracy", self.confusion.compute_recall()),
            ("ap", "map", [self._average_precision.compute(index) for index in range(len(class_names))]),
        ):
            class_scores = {
                f"{name}_{suffix}": value for name, value in zip(class_names, values, strict=True) if value is not None
            }
            scores |= class_scores | {mean_name: fmean(class_scores.values())}
        return scores, raw_counts
