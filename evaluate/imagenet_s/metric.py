"""Accumulate the segmentation metrics over a split, for `segwright evaluate` and for validation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from accelerate import Accelerator

from segwright.data.imagenet_s.benchmark import SUBSETS
from segwright.data.imagenet_s.dataset import ImageRecord, SegmentationDataset
from segwright.data.imagenet_s.preprocess import get_max_res, get_window_length
from segwright.evaluate.imagenet_s.predictor import ImagePredictor, SegmentationResult
from segwright.evaluate.imagenet_s.visualize import LabeledExample, MaskVisualizer
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.evaluate.report.tables import Table
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.confusion import compute_union
from segwright.metrics.imagenet_s import SIZE_GROUPS, MaskCounts

OVERVIEW_EXAMPLE_COUNT = 4
MAX_CLASS_ROWS = 60  # with more classes, the terminal shows only the means
_TABLE_HEADER = ("%", "IoU", "precision", "recall", "boundary IoU")


class SegmentationMetric:
    """Scores the results of an `ImagePredictor`.

    Args:
        predictor: Gives the precision for the protocol.
        dataset: The samples that will be scored.
        accelerator: The main rank draws the overview, from examples that are evenly spaced over its shard.
        record_samples: Whether to record each image's counts, for the report and `segwright compare`.
    """

    def __init__(
        self,
        predictor: ImagePredictor,
        dataset: SegmentationDataset,
        accelerator: Accelerator,
        *,
        record_samples: bool = False,
    ) -> None:
        self._dataset = dataset
        self._precision = predictor.describe_precision()
        self._class_names = dataset.info.class_names
        self._counts = MaskCounts(len(self._class_names))
        self._visualizer = MaskVisualizer(
            self._class_names, dataset.info.class_colors, dataset.apply_exif, dataset.config.value_range
        )
        self._sample_recorder = self._create_sample_recorder() if record_samples else None
        self._examples: list[LabeledExample] = []
        self._max_example_count = OVERVIEW_EXAMPLE_COUNT if accelerator.is_main_process else 0
        self._example_interval = max(len(dataset.names) // accelerator.num_processes // OVERVIEW_EXAMPLE_COUNT, 1)
        self._local_image_count = 0

    def update(self, outputs: list[SegmentationResult], records: list[ImageRecord]) -> None:
        """Add a batch of results. `records` holds their true labels."""
        for output, record in zip(outputs, records, strict=True):
            assert record.labels is not None
            counts = self._counts.update(record.labels, output.labels)
            example = LabeledExample(self._dataset.paths[record.index], record.labels, output.labels)
            if self._sample_recorder:
                union = compute_union(counts.intersection, counts.predicted, counts.target)
                draw_image = partial(self._visualizer.draw_comparison, example)
                self._sample_recorder.add_ious(record.index, counts.intersection, union, counts.target, draw_image)
                runs = counts.runs
                self._sample_recorder.add_confusion_counts(runs.targets, runs.predictions, runs.lengths)
            if self._local_image_count % self._example_interval == 0 and len(self._examples) < self._max_example_count:
                self._examples.append(example)
            self._local_image_count += 1

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Combine the counts of all ranks."""
        self._counts.all_reduce(accelerator)
        if self._sample_recorder:
            self._sample_recorder.gather()

    def compute(self) -> EvaluationResult:
        """Return the scores. The primary one is `miou`."""
        scores = self._counts.compute_scores()
        class_values = {
            "iou": self._counts.compute_class_ious(),
            "precision": self._counts.compute_class_precisions(),
            "recall": self._counts.compute_class_recalls(),
        }
        class_scores = {
            f"{class_name}_{score_name}": value
            for score_name, values in class_values.items()
            for class_name, value in zip(self._class_names, values, strict=True)
            if value is not None
        }
        class_columns = [*class_values.values(), self._counts.compute_class_ious(boundary=True)]
        class_rows = [
            _format_row(name, values)
            for name, *values in zip(self._class_names, *class_columns, strict=True)
            if values[0] is not None
        ]
        summary_sections = self._create_summary_sections(scores)
        full_table = Table(_TABLE_HEADER, [class_rows, *summary_sections])
        return EvaluationResult(
            sample_count=len(self._dataset.names),
            scores=scores | class_scores,
            primary_score=scores.get("miou", 0),
            counts=self._counts.get_raw_counts() | {"classes": self._class_names},
            protocol=self._describe_protocol(len(class_rows)),
            table=full_table if len(class_rows) <= MAX_CLASS_ROWS else Table(_TABLE_HEADER, summary_sections),
            report_table=full_table,
            images={"overview": self._visualizer.draw_overview(self._examples)} if self._examples else {},
            sample_recorder=self._sample_recorder,
        )

    def _create_sample_recorder(self) -> SampleRecorder:
        dataset = self._dataset
        protocol_settings = {
            "data.short_side": dataset.config.short_side,
            "data.max_res": get_max_res(dataset.config),
            "data.exif": dataset.apply_exif,
        }
        return SampleRecorder.create_for_iou(
            "image", dataset.names, dataset.names, self._class_names, "pixels", protocol_settings
        )

    def _describe_protocol(self, scored_class_count: int) -> dict[str, Any]:
        config = self._dataset.config
        orientation = "upright" if self._dataset.apply_exif else "as stored, without EXIF rotation"
        label_resolution = "at full size"
        if max_res := get_max_res(config):
            label_resolution += f", from a long side of {max_res} above {max_res}² pixels"
        input_description = [f"short side {config.short_side}" if config.short_side else "not resized", orientation]
        if config.short_side and config.min_scale:
            input_description.insert(1, f"scaled by at least {config.min_scale:g}")
        if window_length := get_window_length(config):
            input_description.append(f"in windows of up to {window_length}, overlap {config.window_overlap:g}")
        if config.vote_scales != (1,):
            input_description.append(f"voting over the scales {' '.join(f'{scale:g}' for scale in config.vote_scales)}")
        if config.vote_flip:
            input_description.append("voting with the mirror image")
        return {
            "split": self._dataset.split.description,
            "samples": len(self._dataset.names),
            "mean": f"over the {scored_class_count} of {len(self._class_names)} classes that are labelled or predicted",
            "images": ", ".join(input_description),
            "labels": label_resolution,
            "precision": self._precision,
        }

    def _create_summary_sections(self, scores: dict[str, float]) -> list[list[list[str]]]:
        """The benchmark's own scores assume few objects on a background, so they would mislead on other data."""

        def format_scores(label: str, *score_names: str) -> list[str]:
            return _format_row(label, [scores.get(name) for name in score_names])

        mean_rows = [format_scores("mean", "miou", "mean_precision", "mean_recall", "boundary_miou")]
        total_rows = [format_scores("pixel accuracy", "pixel_accuracy")]
        if self._dataset.split.is_benchmark and len(self._class_names) - 1 in SUBSETS:
            for group in SIZE_GROUPS:
                label = f"  {group.replace('_', '-')} objects"
                mean_rows.append(format_scores(label, f"miou_{group}", "", "", f"boundary_miou_{group}"))
            total_rows += [format_scores("F-measure", "f_measure"), format_scores("image accuracy", "accuracy")]
        return [mean_rows, total_rows]


def _format_row(label: str, values: Sequence[float | None]) -> list[str]:
    return [label, *("-" if value is None else f"{value:.1f}" for value in values)]
