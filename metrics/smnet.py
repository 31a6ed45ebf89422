"""Scores of top-down maps over their observed cells: IoU, recall, precision, accuracy and boundary F1."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from segwright.metrics.boundary import compute_boundary_f1
from segwright.metrics.confusion import ConfusionMatrix

# For each per-class score, the name of its mean over the classes
MEAN_SCORE_NAMES = {
    "iou": "miou",
    "recall": "mean_recall",
    "precision": "mean_precision",
    "boundary_f1": "mean_boundary_f1",
}


def compute_map_scores(
    confusion: Tensor, boundary_counts: Tensor | None, class_names: Sequence[str], ignored_class: int | None = None
) -> dict[str, float]:
    """Compute the per-class scores, their means and the accuracy.

    Args:
        confusion: (classes, classes) cell counts, with the ground truth along the rows.
        boundary_counts: (4, classes) sum of `count_boundary_matches`, or None to omit boundary F1.
        class_names: Prefixes of the per-class score names.
        ignored_class: Index of a class whose row and column are excluded.

    Returns:
        The scores in percent. Undefined scores are omitted, also from the means.
    """
    is_scored = torch.ones(len(class_names), dtype=torch.bool)
    if ignored_class is not None:
        is_scored[ignored_class] = False
    matrix = ConfusionMatrix.from_counts(confusion.cpu() * is_scored * is_scored[:, None])
    accuracy = matrix.compute_accuracy()
    if accuracy is None:
        return {}
    class_scores = {
        "iou": matrix.compute_iou(),
        "recall": matrix.compute_recall(),
        "precision": matrix.compute_precision(),
    }
    if boundary_counts is not None:
        class_scores["boundary_f1"] = compute_boundary_f1(boundary_counts.cpu() * is_scored)

    scores: dict[str, float] = {}
    means = {"accuracy": accuracy}
    for score_name, values in class_scores.items():
        defined_scores = {
            f"{class_name}_{score_name}": value
            for class_name, value in zip(class_names, values, strict=True)
            if value is not None
        }
        scores |= defined_scores
        if defined_scores:
            means[MEAN_SCORE_NAMES[score_name]] = fmean(defined_scores.values())
    return scores | means


def compute_mean_scores(confusion: Tensor, class_names: Sequence[str]) -> dict[str, float]:
    """Return only the accuracy and the means over the classes, from a confusion matrix that may be flattened."""
    scores = compute_map_scores(confusion.view(len(class_names), -1), None, class_names)
    return {name: scores[name] for name in ("accuracy", *MEAN_SCORE_NAMES.values()) if name in scores}
