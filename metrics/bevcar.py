"""Bird's-eye-view segmentation scores: vehicle IoU by range and map IoU by threshold, for each condition."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.common.geometry import Grid
from segwright.metrics.confusion import ConfusionMatrix, compute_percentage, count_overlap_at_thresholds

THRESHOLDS = tuple(round(0.25 + 0.05 * step, 2) for step in range(12))
MAP_THRESHOLD = 0.4
VEHICLE_THRESHOLD = 0.5
# The inner edge of each square ring, in meters. The last ring has no outer edge.
RANGES = {"0_20m": 0, "20_35m": 20, "35_50m": 35}


def threshold_probabilities(probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the boolean masks that the scores count, for `probabilities` of shape (class_count, Z, X)."""
    masks = probabilities >= MAP_THRESHOLD
    if "vehicle" in classes:
        masks[-1] = probabilities[-1] > VEHICLE_THRESHOLD
    return masks


class BevSegmentationMetric:
    """Accumulates integer counts of shape (condition, group, target, number of thresholds reached).

    The groups are the map classes, the vehicle ranges on valid cells, and the vehicle ranges on occluded vehicles.
    """

    def __init__(self, classes: Sequence[str], conditions: Sequence[str], grid: Grid, device: torch.device) -> None:
        self.map_classes = [name for name in classes if name != "vehicle"]
        self.has_vehicles = "vehicle" in classes
        self.conditions = conditions
        self._group_count = len(self.map_classes) + 2 * len(RANGES)
        self.matrix = ConfusionMatrix(2, len(THRESHOLDS) + 1, (max(len(conditions), 1), self._group_count), device)
        self._thresholds = torch.tensor(THRESHOLDS, device=device)
        distances = torch.from_numpy(grid.get_cell_centers()).abs()
        range_edges = torch.tensor(list(RANGES.values())[1:], dtype=distances.dtype)
        self._range_indices = torch.bucketize(torch.maximum(distances[:, None], distances), range_edges).to(device)

    def update(
        self, logits: Tensor, labels: Tensor, valid: Tensor, condition: Tensor, labeled: Tensor | None = None
    ) -> None:
        """Add the counts of a batch. NaN logits, as in a training step that will be skipped, count as negatives.

        Args:
            logits: Float tensor of shape (B, class_count, Z, X).
            labels: Boolean tensor of the same shape.
            valid: Boolean tensor (B, Z, X), false under occluded vehicles.
            condition: Indices (B,) into `conditions`.
            labeled: Boolean tensor (B, Z, X). Cells where it is false are not counted.
        """
        if labeled is not None:
            labels = torch.where(labeled[:, None], labels.char(), -1)
        probabilities = logits.detach().float().sigmoid().nan_to_num(0)
        map_count = len(self.map_classes)
        group_offsets = condition.view(-1, 1, 1, 1) * self._group_count
        if map_count:
            bins = torch.bucketize(probabilities[:, :map_count].contiguous(), self._thresholds, right=True)
            groups = group_offsets + torch.arange(map_count, device=logits.device).view(-1, 1, 1)
            self.matrix.update(labels[:, :map_count], bins, groups)
        if self.has_vehicles:
            range_indices = torch.where(valid, self._range_indices, self._range_indices + len(RANGES))
            groups = group_offsets[:, 0] + map_count + range_indices
            self.matrix.update(labels[:, -1], probabilities[:, -1] > VEHICLE_THRESHOLD, groups)

    def count_batch(self, *batch: Tensor) -> Tensor:
        """Reset the counts, call `update(*batch)`, and return the counts of that batch."""
        self.matrix.counts = torch.zeros_like(self.matrix.counts)
        self.update(*batch)
        return self.matrix.counts

    def compute_class_ious(self, counts: Tensor | None) -> dict[str, float]:
        """Return each class's IoU and `map_miou` for `counts`, which may be flattened."""
        if counts is None:
            return {}
        scores = self._compute_scores(self._compute_overlaps(counts.view(self.matrix.counts.shape).sum(0)))
        names = [*(f"{name}_iou" for name in (*self.map_classes, "vehicle")), "map_miou"]
        return {name: scores[name] for name in names if name in scores}

    def compute_class_overlaps(self, counts: Tensor) -> Tensor:
        """Return intersections and unions (2, column_count): the map classes, all vehicles, and each vehicle range."""
        overlaps = self._compute_overlaps(counts.sum(0))
        columns = []
        if self.map_classes:
            columns.append(overlaps["map"][..., THRESHOLDS.index(MAP_THRESHOLD)])
        if self.has_vehicles:
            columns.append(overlaps["vehicle"])
        return torch.cat(columns, 1)

    def compute(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the scores and their raw counts. The keys for one condition have a prefix such as `night/`."""
        counts = self.matrix.counts.cpu()
        counts_by_prefix = {"": counts.sum(0)}
        for condition, condition_counts in zip(self.conditions, counts, strict=False):
            counts_by_prefix[f"{condition}/"] = condition_counts
        scores: dict[str, float] = {}
        raw_counts = {}
        for prefix, prefix_counts in counts_by_prefix.items():
            overlaps = self._compute_overlaps(prefix_counts)
            scores |= {prefix + name: value for name, value in self._compute_scores(overlaps).items()}
            for name, (intersection, union) in overlaps.items():
                raw_counts[f"{prefix}{name}_intersection"] = intersection.tolist()
                raw_counts[f"{prefix}{name}_union"] = union.tolist()
        return scores, raw_counts

    def _compute_overlaps(self, counts: Tensor) -> dict[str, Tensor]:
        """Return intersections and unions: (2, 1 + range_count) for vehicles, (2, classes, thresholds) for the map."""
        group_overlaps = count_overlap_at_thresholds(counts)
        map_count = len(self.map_classes)
        overlaps = {}
        if map_count:
            overlaps["map"] = group_overlaps[:, :map_count]
        if self.has_vehicles:
            visible, occluded = group_overlaps[:, map_count:, 0].split(len(RANGES), dim=1)
            for name, by_range in [("vehicle", visible), ("vehicle_unfiltered", visible + occluded)]:
                overlaps[name] = torch.cat([by_range.sum(1, keepdim=True), by_range], 1)
        return overlaps

    def _compute_scores(self, overlaps: dict[str, Tensor]) -> dict[str, float]:
        scores: dict[str, float | None] = {}
        if self.has_vehicles:
            names = ["vehicle_iou", *(f"vehicle_iou_{name}" for name in RANGES)]
            scores |= zip(names, map(compute_percentage, *overlaps["vehicle"].tolist()), strict=True)
            scores["vehicle_iou_unfiltered"] = compute_percentage(*overlaps["vehicle_unfiltered"][:, 0].tolist())
        for index, name in enumerate(self.map_classes):
            ious = dict(zip(THRESHOLDS, map(compute_percentage, *overlaps["map"][:, index].tolist()), strict=True))
            if ious[MAP_THRESHOLD] is None:
                continue  # also omit the best threshold, so that both means cover the same classes
            best_threshold = max(THRESHOLDS, key=lambda threshold: ious[threshold] or 0)
            scores[f"{name}_iou"] = ious[MAP_THRESHOLD]
            scores[f"{name}_iou_best"] = ious[best_threshold]
            scores[f"{name}_best_threshold"] = best_threshold
        defined_scores = {name: value for name, value in scores.items() if value is not None}
        for suffix in ("", "_best"):
            keys = [f"{name}_iou{suffix}" for name in self.map_classes]
            class_ious = [defined_scores[key] for key in keys if key in defined_scores]
            if class_ious:
                defined_scores[f"map_miou{suffix}"] = fmean(class_ious)
        return defined_scores
