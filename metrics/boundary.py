"""Boundary F1 of label maps, with each boundary cell weighted as in a traced contour."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MATCH_RADIUS = 2  # cells along each axis within which two boundary cells match
# The 8-neighborhood as (row, column) offsets, in circular order from east. Even indices share an edge with the cell.
_NEIGHBOR_OFFSETS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


class _Boundary(NamedTuple):
    cell_indices: np.ndarray  # (N,) flat
    labels: np.ndarray  # (N,)
    weights: np.ndarray  # (N,) number of times that a traced contour visits the cell


def count_boundary_matches(
    target: np.ndarray, prediction: np.ndarray, observed: np.ndarray, num_classes: int
) -> Tensor:
    """Match the class boundaries of two label maps. Class 0 has no boundary.

    Args:
        target: (H, W) ground-truth labels.
        prediction: (H, W) predicted labels.
        observed: (H, W) boolean mask. Other cells count as class 0.
        num_classes: Number of classes, including class 0.

    Returns:
        int64 tensor of shape (4, num_classes): the matched and the total weight of the predicted boundaries, then
        the matched and the total weight of the target's.
    """
    padded_prediction = np.pad(prediction * observed, MATCH_RADIUS)
    padded_target = np.pad(target * observed, MATCH_RADIUS)
    predicted_boundary = _find_boundary(padded_prediction)
    target_boundary = _find_boundary(padded_target)
    steps = np.arange(-MATCH_RADIUS, MATCH_RADIUS + 1)
    window_offsets = np.add.outer(steps * padded_prediction.shape[1], steps).ravel()

    counts = []
    for boundary, reference in ((predicted_boundary, target_boundary), (target_boundary, predicted_boundary)):
        reference_map = np.zeros(padded_prediction.size, padded_prediction.dtype)
        reference_map[reference.cell_indices] = reference.labels
        matches = [reference_map[boundary.cell_indices + offset] == boundary.labels for offset in window_offsets]
        is_matched = np.any(matches, 0)
        counts.append(np.bincount(boundary.labels[is_matched], boundary.weights[is_matched], num_classes))
        counts.append(np.bincount(boundary.labels, boundary.weights, num_classes))
    return torch.from_numpy(np.array(counts, np.int64))


def compute_boundary_f1(counts: Tensor) -> list[float | None]:
    """Return each class's F1 in percent, from the (4, num_classes) sum of `count_boundary_matches`.

    As in Semantic MapNet's published evaluation, it is None if either map has no boundary or if nothing matches.
    """
    scores: list[float | None] = []
    for matched_predicted, total_predicted, matched_target, total_target in counts.T.tolist():
        if total_predicted == 0 or total_target == 0 or matched_predicted + matched_target == 0:
            scores.append(None)
            continue
        precision = matched_predicted / total_predicted
        recall = matched_target / total_target
        scores.append(200 * precision * recall / (precision + recall))
    return scores


def _find_boundary(label_map: np.ndarray) -> _Boundary:
    """Return the boundary cells of all classes except 0. `label_map` must be padded with zeros."""
    width = label_map.shape[1]
    flat_labels = label_map.ravel()
    interior = flat_labels[width:-width]
    is_edge = (interior != flat_labels[: -2 * width]) | (interior != flat_labels[2 * width :])
    is_edge |= (interior != flat_labels[width - 1 : -width - 1]) | (interior != flat_labels[width + 1 : -width + 1])
    cell_indices = np.flatnonzero(is_edge & (interior > 0)) + width
    labels = flat_labels[cell_indices]

    is_same = np.array(
        [flat_labels[cell_indices + row * width + column] == labels for row, column in _NEIGHBOR_OFFSETS]
    )
    # Yokoi's 8-connectivity number counts a contour's visits. An isolated cell is visited once.
    weights = (~is_same[::2] & (is_same[1::2] | np.roll(is_same[::2], -1, 0))).sum(0)
    weights[~is_same.any(0)] = 1
    is_visited = weights > 0
    return _Boundary(cell_indices[is_visited], labels[is_visited], weights[is_visited])
