"""The per-sample counts of BEVCar's report."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from segwright.data.bevcar.dataset import BevBatch, BevDataset
from segwright.evaluate.bevcar.predictor import BevPrediction
from segwright.evaluate.bevcar.visualize import draw_overview
from segwright.evaluate.report.sample_counts import SampleCounts
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.metrics.bevcar import RANGES, BevSegmentationMetric


class BevSampleRecorder(SampleRecorder):
    def __init__(self, dataset: BevDataset, class_names: Sequence[str], device: torch.device) -> None:
        self._dataset = dataset
        self._metric = BevSegmentationMetric(class_names, dataset.conditions, dataset.grid, device)
        columns = [f"{name}_iou" for name in class_names]
        if self._metric.has_vehicles:
            columns += [f"vehicle_iou_{name}" for name in RANGES]
        means = {"map_miou": list(range(len(self._metric.map_classes)))} if self._metric.map_classes else {}
        data_settings = dataset.config.flatten()
        protocol_settings = {f"data.{name}": data_settings[name] for name in ("image_size", "sweeps", "radar_filter")}
        protocol_settings |= {"model.grid.cells": dataset.grid.cells, "model.grid.reach": dataset.grid.reach}
        scene_names = [scene_name for scene_name, _ in dataset.scene_frame_ids]
        counts = SampleCounts("scene", list(dataset.names), scene_names, columns, means, protocol_settings)
        super().__init__(counts, class_names, [*class_names, "nothing"], "cells")

    def add_prediction(self, index: int, batch: BevBatch, prediction: BevPrediction) -> None:
        """Record sample `index` of the dataset, given as a batch of one."""
        counts = self._metric.count_batch(
            prediction.logits[None], batch.labels, batch.valid, batch.condition, batch.labeled
        )
        intersection, union = self._metric.compute_class_overlaps(counts).cpu().numpy()
        is_scored = batch.labeled.repeat(len(self.class_names), 1, 1)
        if self._metric.has_vehicles:
            is_scored[-1] &= batch.valid[0]
        targets = (batch.labels[0] & is_scored).flatten(1).cpu().numpy()
        predictions = (prediction.masks & is_scored.cpu().numpy()).reshape(targets.shape)
        draw_image = partial(draw_overview, batch, prediction.masks, self.class_names, self._dataset)
        self.add_ious(index, intersection, union, targets.sum(1), draw_image)
        self.add_confusion_matrix(_compute_multilabel_confusion(targets, predictions))


def _compute_multilabel_confusion(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return a confusion matrix with an extra class "nothing", for boolean arrays (class_count, cell_count).

    Classes overlap, so a false negative is divided equally among its cell's false positives. Without any, it counts
    as "nothing".
    """

    def append_nothing_row(masks: np.ndarray) -> np.ndarray:
        return np.vstack([masks, ~masks.any(0)])

    false_negatives = append_nothing_row(targets & ~predictions)
    false_positives = append_nothing_row(predictions & ~targets)
    matrix: np.ndarray = (false_negatives @ (false_positives / false_positives.sum(0)).T).round().astype(np.int64)
    empty_count = (~(targets | predictions).any(0)).sum()
    np.fill_diagonal(matrix, [*(targets & predictions).sum(1), empty_count])
    return matrix
