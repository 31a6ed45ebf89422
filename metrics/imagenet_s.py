"""The ImageNet-S metrics: region and boundary IoU, both also by object size, F-measure and image-level accuracy."""

import math
from statistics import fmean
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from accelerate import Accelerator

from segwright.metrics.confusion import compute_percentage, compute_union

# The maximum object area of each size group, in percent of the image's labeled pixels
SIZE_GROUPS = {"small": 5, "medium_small": 25, "medium_large": 50, "large": 100}
BOUNDARY_WIDTH_RATIO = 0.03  # relative to the image diagonal
F_BETA_SQUARED = 0.3
F_MEASURE_SCALE = 2**32  # F-measures are summed in fixed point, so that the sum does not depend on their order

_COUNT_NAMES = ("intersection", "predicted", "target")
_REGION_PREFIXES = ("", "boundary_")
_IMAGE_TOTAL_COUNT = 3  # the number of images, the number of correct images, and the F-measure sum


class LabelRuns(NamedTuple):
    """The run-length encoding of an image's labeled pixels. Each field has the shape (run_count,)."""

    lengths: np.ndarray
    targets: np.ndarray
    predictions: np.ndarray
    in_target_boundary: np.ndarray
    in_predicted_boundary: np.ndarray


class ImageCounts(NamedTuple):
    """The pixel counts of one image. The three arrays have the shape (num_classes,)."""

    intersection: np.ndarray
    predicted: np.ndarray
    target: np.ndarray
    runs: LabelRuns


class MaskCounts:
    """Accumulates the diagonal and the marginals of the confusion matrix, for each size group and for boundaries.

    The full matrices are not stored: with 920 classes, the ten of them would have 8 million cells.
    """

    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes
        # The axes: all objects, then each size group; entire regions or boundaries; `_COUNT_NAMES`; class id
        self._shape = (1 + len(SIZE_GROUPS), len(_REGION_PREFIXES), len(_COUNT_NAMES), num_classes)
        # One buffer, so that one collective operation reduces everything
        self._totals = np.zeros(_IMAGE_TOTAL_COUNT + math.prod(self._shape), np.int64)

    @property
    def _pixel_counts(self) -> np.ndarray:
        return self._totals[_IMAGE_TOTAL_COUNT:].reshape(self._shape)

    def update(self, target: np.ndarray, prediction: np.ndarray) -> ImageCounts:
        """Add one image.

        Args:
            target: Class ids of shape (height, width). Pixels with -1 are ignored.
            prediction: Class ids of the same shape.

        Returns:
            The counts of this image alone.
        """
        runs = _encode_labeled_runs(target, prediction)
        pixel_counts = self._count_pixels(runs, runs.lengths)
        self._pixel_counts[0] += pixel_counts
        intersection, predicted_counts, target_counts = pixel_counts[0]

        area_limits = np.array(list(SIZE_GROUPS.values())) * target_counts.sum()
        size_groups = np.searchsorted(area_limits, 100 * target_counts)  # for each class
        for size_group in set(size_groups[1:][target_counts[1:] > 0]):
            is_selected = (runs.targets == 0) | (size_groups[runs.targets] == size_group)
            self._pixel_counts[1 + size_group] += self._count_pixels(runs, np.where(is_selected, runs.lengths, 0))

        foreground_overlap = runs.lengths[(runs.targets > 0) & (runs.predictions > 0)].sum()
        f_measure = 0.0
        if foreground_overlap > 0:
            denominator = F_BETA_SQUARED * target_counts[1:].sum() + predicted_counts[1:].sum()
            f_measure = (1 + F_BETA_SQUARED) * foreground_overlap / denominator
        is_correct = predicted_counts[1:].any() and target_counts[1 + predicted_counts[1:].argmax()] > 0
        self._totals[:_IMAGE_TOTAL_COUNT] += (1, 1 if is_correct else 0, round(f_measure * F_MEASURE_SCALE))
        return ImageCounts(intersection, predicted_counts, target_counts, runs)

    def _count_pixels(self, runs: LabelRuns, lengths: np.ndarray) -> np.ndarray:
        """Return int64 counts of shape (2, 3, num_classes). A run is excluded by a 0 in `lengths`."""

        def sum_by_class(class_ids: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
            weights = lengths if mask is None else np.where(mask, lengths, 0)
            return np.bincount(class_ids, weights, self._num_classes)

        is_match = runs.targets == runs.predictions
        region_counts = [
            sum_by_class(runs.targets, is_match),
            sum_by_class(runs.predictions),
            sum_by_class(runs.targets),
        ]
        boundary_counts = [
            sum_by_class(runs.targets, is_match & runs.in_target_boundary & runs.in_predicted_boundary),
            sum_by_class(runs.predictions, runs.in_predicted_boundary),
            sum_by_class(runs.targets, runs.in_target_boundary),
        ]
        return np.array([region_counts, boundary_counts], np.int64)

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Sum the counts over all processes. Each must call it once after the last `update`, even without samples."""
        totals = torch.from_numpy(self._totals).to(accelerator.device)
        self._totals = accelerator.reduce(totals, "sum").cpu().numpy()

    def compute_class_ious(self, *, boundary: bool = False) -> list[float | None]:
        """Return each class's IoU in percent, or None for a class that is neither labeled nor predicted."""
        region_counts, boundary_counts = self._pixel_counts[0]
        return _compute_ious(boundary_counts if boundary else region_counts)

    def compute_class_precisions(self) -> list[float | None]:
        """Return the percentage of each class's predicted pixels that are correct, or None if it has none."""
        intersections, predicted_counts, _ = self._pixel_counts[0, 0].tolist()
        return list(map(compute_percentage, intersections, predicted_counts))

    def compute_class_recalls(self) -> list[float | None]:
        """Return the percentage of each class's labeled pixels that are predicted, or None if it has none."""
        intersections, _, target_counts = self._pixel_counts[0, 0].tolist()
        return list(map(compute_percentage, intersections, target_counts))

    def compute_scores(self) -> dict[str, float]:
        """Return the scores in percent, by name. A mean over no classes is omitted."""
        image_count, correct_count, f_measure_sum = self._totals[:_IMAGE_TOTAL_COUNT].tolist()
        scores = {
            "f_measure": 100 * f_measure_sum / F_MEASURE_SCALE / image_count,
            "accuracy": 100 * correct_count / image_count,
        }
        correct_pixel_count, _, labeled_pixel_count = self._pixel_counts[0, 0].sum(1).tolist()
        if labeled_pixel_count:
            scores["pixel_accuracy"] = 100 * correct_pixel_count / labeled_pixel_count
            scores["mean_precision"] = fmean(value for value in self.compute_class_precisions() if value is not None)
            scores["mean_recall"] = fmean(value for value in self.compute_class_recalls() if value is not None)
        for prefix, suffix, counts in self._list_count_groups():
            if suffix:
                # The mean of a size group covers only the classes that are labeled in it, whatever else is predicted.
                _, _, target_counts = counts
                counts = counts[:, target_counts > 0]
            ious = [class_iou for class_iou in _compute_ious(counts) if class_iou is not None]
            if not ious:
                continue
            scores[f"{prefix}miou{suffix}"] = fmean(ious)
            if not suffix:
                scores[f"{prefix}miou_all_classes"] = math.fsum(ious) / self._num_classes
        return scores

    def get_raw_counts(self) -> dict[str, Any]:
        """Return the integers from which the IoUs and the accuracy are computed, by name."""
        _, correct_count, _ = self._totals[:_IMAGE_TOTAL_COUNT].tolist()
        raw_counts: dict[str, Any] = {"correct_images": correct_count}
        for prefix, suffix, counts in self._list_count_groups():
            for name, class_counts in zip(_COUNT_NAMES, counts, strict=True):
                raw_counts[prefix + name + suffix] = class_counts.tolist()
        return raw_counts

    def _list_count_groups(self) -> list[tuple[str, str, np.ndarray]]:
        """Return each group's name prefix, name suffix and counts of shape (3, num_classes)."""
        suffixes = ["", *(f"_{name}" for name in SIZE_GROUPS)]
        groups = []
        for suffix, size_group_counts in zip(suffixes, self._pixel_counts, strict=True):
            for prefix, counts in zip(_REGION_PREFIXES, size_group_counts, strict=True):
                groups.append((prefix, suffix, counts))
        return groups


def compute_boundary_mask(labels: np.ndarray) -> np.ndarray:
    """Find the pixels whose square window contains another label or extends beyond the image.

    The window's radius is 3 % of the image diagonal. The running time does not depend on it.

    Args:
        labels: Integer array of shape (height, width).

    Returns:
        Boolean array of the same shape.
    """
    height, width = labels.shape
    radius = max(1, round(BOUNDARY_WIDTH_RATIO * math.hypot(height, width)))
    is_boundary = np.ones(labels.shape, bool)
    if min(height, width) > 2 * radius:
        # A window has a single label if and only if each of its 2×2 blocks has.
        top_left = labels[:-1, :-1]
        is_mixed = (top_left != labels[1:, :-1]) | (top_left != labels[:-1, 1:]) | (top_left != labels[1:, 1:])
        window_size = (2 * radius, 2 * radius)
        mixed_counts = cv2.boxFilter(is_mixed.view(np.uint8), -1, window_size, anchor=(0, 0), normalize=False)
        is_boundary[radius:-radius, radius:-radius] = mixed_counts[: height - 2 * radius, : width - 2 * radius] > 0
    return is_boundary


def _encode_labeled_runs(target: np.ndarray, prediction: np.ndarray) -> LabelRuns:
    """Return the runs of pixels with equal labels and boundary flags. Masks have far fewer runs than pixels."""
    pixel_maps = (target, prediction, compute_boundary_mask(target), compute_boundary_mask(prediction))
    flat_maps = [pixel_map.ravel() for pixel_map in pixel_maps]
    is_run_start = np.zeros(target.size, bool)
    is_run_start[0] = True
    for values in flat_maps:
        is_run_start[1:] |= values[1:] != values[:-1]
    starts = np.flatnonzero(is_run_start)
    lengths = np.diff(starts, append=target.size)
    is_labeled = flat_maps[0][starts] >= 0
    labeled_starts = starts[is_labeled]
    return LabelRuns(lengths[is_labeled], *(values[labeled_starts] for values in flat_maps))


def _compute_ious(counts: np.ndarray) -> list[float | None]:
    """Return the IoU of each column of `counts`, whose rows are `_COUNT_NAMES`."""
    return [
        compute_percentage(intersection, compute_union(intersection, predicted, target))
        for intersection, predicted, target in counts.T.tolist()
    ]
