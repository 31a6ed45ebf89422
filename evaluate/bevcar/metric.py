"""BEVCar's evaluation result: its scores under each sensor failure, their table and their protocol."""

from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from PIL.Image import Image

from segwright.data.bevcar.dataset import BevDataset, BevTargets
from segwright.evaluate.bevcar.predictor import BevPrediction, BevPredictor
from segwright.evaluate.bevcar.sample_recorder import BevSampleRecorder
from segwright.evaluate.bevcar.visualize import draw_error_maps, draw_overview
from segwright.evaluate.report.tables import Table
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.bevcar import MAP_THRESHOLD, RANGES, THRESHOLDS, VEHICLE_THRESHOLD, BevSegmentationMetric


class BevMetric:
    """Scores the passes of a `BevDataset`. The primary score is the mean of `vehicle_iou` and `map_miou`.

    Args:
        predictor: Gives the classes, the device and the precision.
        dataset: The labeled samples.
        accelerator: Only its main rank draws images.
        record_samples: Whether to keep each sample's counts for a report.
    """

    def __init__(
        self, predictor: BevPredictor, dataset: BevDataset, accelerator: Accelerator, *, record_samples: bool = False
    ) -> None:
        self._dataset = dataset
        self._precision = predictor.describe_precision()
        self._draws_images = accelerator.is_main_process
        classes = tuple(dataset.classes)
        self._unlabeled_classes = [name for name in predictor.class_names if name not in classes]
        self._channels = [predictor.class_names.index(name) for name in classes]
        self._metrics = {
            failure_name: BevSegmentationMetric(classes, dataset.conditions, dataset.grid, predictor.device)
            for failure_name in (None, *dataset.sensor_failures)
        }
        self._recorder = BevSampleRecorder(dataset, classes, predictor.device) if record_samples else None
        self._images: dict[str, Image] = {}

    def update(self, outputs: list[BevPrediction], targets: BevTargets) -> None:
        batch = targets.batch
        if self._unlabeled_classes:
            classes = tuple(self._dataset.classes)
            outputs = [replace(output, logits=output.logits[self._channels], class_names=classes) for output in outputs]
        logits = torch.stack([output.logits for output in outputs])
        self._metrics[targets.failure_name].update(logits, batch.labels, batch.valid, batch.condition, batch.labeled)
        if targets.failure_name is not None:
            return
        if self._recorder:
            for position, (index, output) in enumerate(zip(targets.indices, outputs, strict=True)):
                self._recorder.add_prediction(index, batch.select_sample(position), output)
        if self._draws_images and not self._images:
            output = outputs[0]
            self._images["overview"] = draw_overview(batch, output.masks, output.class_names, self._dataset)
            self._images |= draw_error_maps(batch, output.masks, output.class_names, output.grid)

    def all_reduce(self, accelerator: Accelerator) -> None:
        for metric in self._metrics.values():
            metric.matrix.all_reduce(accelerator)
        if self._recorder:
            self._recorder.gather()

    def compute(self) -> EvaluationResult:
        dataset = self._dataset
        sample_count = len(dataset.names)
        scores: dict[str, float] = {}
        counts: dict[str, Any] = {}
        for failure_name, metric in self._metrics.items():
            prefix = "" if failure_name is None else f"without_{failure_name}/"
            pass_scores, pass_counts = metric.compute()
            scores |= {prefix + name: value for name, value in pass_scores.items()}
            counts |= {prefix + name: value for name, value in pass_counts.items()}
        condition_counts = {
            name: int((dataset.condition_indices == index).sum()) for index, name in enumerate(dataset.conditions)
        }
        counts |= {"samples_by_condition": condition_counts, "samples_left_out": dataset.skipped_count}
        column_counts = {"all": sample_count, **condition_counts}
        column_counts |= {f"without_{name}": sample_count for name in dataset.sensor_failures}
        primary_scores = [scores[name] for name in ("vehicle_iou", "map_miou") if name in scores]
        return EvaluationResult(
            sample_count=sample_count,
            scores=scores,
            primary_score=sum(primary_scores) / max(len(primary_scores), 1),
            counts=counts,
            protocol=self._describe_protocol(scores),
            table=_create_table(self._metrics[None], scores, column_counts),
            images=self._images,
            sample_recorder=self._recorder,
        )

    def _describe_protocol(self, scores: dict[str, float]) -> dict[str, str]:
        dataset = self._dataset
        metric = self._metrics[None]
        grid = dataset.grid
        descriptions = dataset.describe_protocol()
        if dataset.skipped_count:
            descriptions["data"] += f"; {dataset.skipped_count} incomplete samples left out"
        radar_description = descriptions["radar"] if dataset.uses_radar else "no radar"
        height, width = dataset.config.image_size
        protocol = {
            "data": descriptions["data"],
            "input": f"{height}×{width} images, {radar_description}",
            "precision": self._precision,
            "grid": f"{grid.cells}×{grid.cells} cells over ±{grid.reach:g} m around {dataset.grid_origin}; "
            "counts are summed over samples, then divided",
        }
        if metric.has_vehicles:
            protocol["vehicle"] = (
                f"p > {VEHICLE_THRESHOLD}; cells under vehicles at most 40 % visible are ignored, except in "
                '"unfiltered"; ranges are square rings'
            )
        if metric.map_classes:
            protocol["map"] = (
                f"p ≥ {MAP_THRESHOLD} on every labeled cell; the best of {len(THRESHOLDS)} thresholds is chosen on "
                "the scored data, for each class and condition, so that score is optimistic"
            )
        undefined_classes = [name for name in metric.map_classes if f"{name}_iou" not in scores]
        if undefined_classes:
            protocol["left_out_of_the_mean"] = f"{', '.join(undefined_classes)} (neither labeled nor predicted)"
        if self._unlabeled_classes:
            protocol["classes_without_labels"] = ", ".join(self._unlabeled_classes)
        if dataset.sensor_failures:
            protocol["failures"] = (
                "a dropped camera is left out of every mean over cameras; a dropped radar has no returns"
            )
        return protocol


def _create_table(metric: BevSegmentationMetric, scores: dict[str, float], column_counts: dict[str, int]) -> Table:
    """`column_counts` has the sample count of each column. All columns but the first are prefixes of score names."""
    prefixes = ["", *(f"{name}/" for name in list(column_counts)[1:])]

    def create_row(label: str, score_name: str, threshold_name: str | None = None) -> list[str]:
        cells = [label]
        for prefix in prefixes:
            cell = f"{scores[prefix + score_name]:.1f}" if prefix + score_name in scores else "-"
            if threshold_name and prefix + threshold_name in scores:
                cell += f" @{scores[prefix + threshold_name]:.2f}"
            cells.append(cell)
        return cells

    sections = [[["samples", *map(str, column_counts.values())]]]
    if metric.has_vehicles:
        rows = [create_row("vehicle", "vehicle_iou")]
        for name in RANGES:
            rows.append(create_row(f"  {name.replace('_', '–').replace('m', ' m')}", f"vehicle_iou_{name}"))
        rows.append(create_row("  unfiltered", "vehicle_iou_unfiltered"))
        sections.append(rows)
    if metric.map_classes:
        fixed_threshold_rows = [create_row(f"map mean at {MAP_THRESHOLD}", "map_miou")]
        best_threshold_rows = [create_row("map mean at best thresholds", "map_miou_best")]
        for name in metric.map_classes:
            fixed_threshold_rows.append(create_row(f"  {name}", f"{name}_iou"))
            best_threshold_rows.append(create_row(f"  {name}", f"{name}_iou_best", f"{name}_best_threshold"))
        sections += [fixed_threshold_rows, best_threshold_rows]
    return Table(["IoU, %", *(name.replace("without_", "without ") for name in column_counts)], sections)
