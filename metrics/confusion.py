"""The confusion matrix: integers, counted on each device and summed once, and the scores that follow from it."""

import math
from typing import Self

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

LOSS_UNIT = 2**24  # losses are summed as integer multiples of 1 / LOSS_UNIT, so that the order does not matter


class ConfusionMatrix:
    """Holds `counts[*group, target, prediction]` in int64. Groups keep slices of the data apart.

    Scores are in percent, cover all groups, need a square matrix, and are None for a class where they are undefined.
    """

    def __init__(
        self,
        target_count: int,
        prediction_count: int,
        group_shape: tuple[int, ...] = (),
        device: torch.device | None = None,
    ) -> None:
        self.counts = torch.zeros(*group_shape, target_count, prediction_count, dtype=torch.int64, device=device)

    @classmethod
    def from_counts(cls, counts: Tensor) -> Self:
        """Return a matrix that holds the given integer `counts`, without a copy."""
        matrix = cls(0, 0)
        matrix.counts = counts
        return matrix

    def update(self, targets: Tensor, predictions: Tensor, groups: Tensor | None = None) -> None:
        """Count pairs of labels.

        Args:
            targets: True labels. One outside the classes, such as -1 or 255, is ignored.
            predictions: Predicted labels of the same shape, all within range.
            groups: Flat group indices that broadcast to the labels.
        """
        *group_shape, target_count, prediction_count = self.counts.shape
        # Ignored labels go to a spare row at either end, which is much faster than filtering them out.
        row_count = target_count + 2
        rows, cells = targets.new_empty(2, *targets.shape, dtype=torch.int32)
        rows.copy_(targets).clamp_(-1, target_count).add_(1)
        if groups is not None:
            rows.add_(groups.int(), alpha=row_count)
        cells.copy_(predictions).add_(rows, alpha=prediction_count)
        histogram = _compute_histogram(cells.flatten(), math.prod(group_shape) * row_count * prediction_count)
        self.counts += histogram.view(*group_shape, row_count, prediction_count)[..., 1:-1, :]

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Sum the counts of all ranks. Call it once, after the loop, also on a rank that had no samples."""
        self.counts = accelerator.reduce(self.counts, "sum")

    def compute_iou(self) -> list[float | None]:
        """Return each class's intersection over union."""
        counts = self._sum_groups()
        return _compute_percentages(counts.diagonal(), compute_union(counts.diagonal(), counts.sum(0), counts.sum(1)))

    def compute_recall(self) -> list[float | None]:
        """Return, for each class, the fraction of its true labels that were predicted."""
        counts = self._sum_groups()
        return _compute_percentages(counts.diagonal(), counts.sum(1))

    def compute_precision(self) -> list[float | None]:
        """Return, for each class, the fraction of its predictions that are correct."""
        counts = self._sum_groups()
        return _compute_percentages(counts.diagonal(), counts.sum(0))

    def compute_accuracy(self) -> float | None:
        """Return the fraction of all labels that were predicted correctly."""
        counts = self._sum_groups()
        return compute_percentage(int(counts.trace()), int(counts.sum()))

    def _sum_groups(self) -> Tensor:
        return self.counts.reshape(-1, *self.counts.shape[-2:]).sum(0).cpu()


def compute_union[T: (Tensor, np.ndarray, int)](intersection: T, prediction_count: T, target_count: T) -> T:
    """Return the number of labels that are predicted as a class, or belong to it, or both."""
    union: T = prediction_count + target_count - intersection
    return union


def compute_percentage(numerator: int, denominator: int) -> float | None:
    """Return the ratio in percent, or None if `denominator` is 0, as for a class neither labeled nor predicted."""
    return 100 * numerator / denominator if denominator else None


def count_overlap_at_thresholds(counts: Tensor) -> Tensor:
    """Return a binary class's intersections and unions at each of T thresholds.

    Args:
        counts: Shape (..., 2, T + 1): negative and positive targets, by the number of thresholds that were reached.

    Returns:
        Shape (2, ..., T): the intersections, and the unions.
    """
    at_least = counts.flip(-1).cumsum(-1).flip(-1)
    return torch.stack([at_least[..., 1, 1:], at_least[..., 1, :1] + at_least[..., 0, 1:]])


def _compute_percentages(numerators: Tensor, denominators: Tensor) -> list[float | None]:
    return list(map(compute_percentage, numerators.tolist(), denominators.tolist()))


def _compute_histogram(cells: Tensor, size: int) -> Tensor:
    if cells.is_cpu:
        return torch.bincount(cells, minlength=size)
    # `bincount` would make the host wait for the largest value.
    histogram = torch.zeros(size, dtype=torch.int64, device=cells.device)
    return histogram.index_add_(0, cells, histogram.new_ones(1).expand(len(cells)))
