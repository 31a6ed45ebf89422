"""Accumulate the scores of predicted maps, for crops, for full floors and for stored predictions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import gather_object
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.data.io.hdf5 import write_hdf5
from segwright.data.smnet.classes import REPLICA_IGNORED_CLASS
from segwright.data.smnet.crops import CropBatch, CropDataset
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.evaluate.report.tables import Table
from segwright.evaluate.result import EvaluationResult
from segwright.evaluate.smnet.class_matching import match_classes
from segwright.evaluate.smnet.config import MapEvalConfig
from segwright.evaluate.smnet.floors import FloorTarget, FullFloorDataset, check_mapped_sequence
from segwright.evaluate.smnet.predictor import MapPredictor
from segwright.evaluate.smnet.visualize import render_comparison, write_image
from segwright.evaluate.smnet.writer import read_observed_mask, write_map
from segwright.metrics.boundary import count_boundary_matches
from segwright.metrics.confusion import LOSS_UNIT, ConfusionMatrix
from segwright.metrics.smnet import MEAN_SCORE_NAMES, compute_map_scores

OBSERVED_LABELS_FILE = "evaluation_metrics.h5"
_SCORE_TITLES = {"iou": "IoU", "recall": "recall", "precision": "precision", "boundary_f1": "boundary F1"}
_BOUNDARY_COUNT_NAMES = ("boundary_pn", "boundary_pd", "boundary_rn", "boundary_rd")


class MapMetric:
    """Counts the confusions and the boundary matches of label maps, over their observed cells.

    Args:
        class_names: The classes, background first.
        sample_names: The name of each map.
        floor_names: The floor of each map. `segwright compare` resamples whole floors.
        protocol: Describes the evaluation in the result. It must name the "split".
        source: The directory to name if no cell is observed.
        config: Gives the convention.
        accelerator: Gives the rank.
        output_directory: If given, each map's image and observed labels are written there.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        sample_names: Sequence[str],
        floor_names: Sequence[str],
        protocol: dict[str, Any],
        source: Path,
        config: MapEvalConfig,
        accelerator: Accelerator,
        output_directory: Path | None,
    ) -> None:
        self.class_names = list(class_names)
        self.sample_names = sample_names
        self.config = config
        self.output_directory = output_directory
        self.trailing_protocol: dict[str, Any] = {}  # entries to show after all others
        self._protocol = protocol
        self._source = source
        self._is_main_process = accelerator.is_main_process
        self._confusion = ConfusionMatrix(len(class_names), len(class_names))
        self._boundary_counts = torch.zeros(4, len(class_names), dtype=torch.int64)
        self._images: dict[str, Image] = {}
        self._observed_labels: list[tuple[str, np.ndarray]] = []
        protocol_settings = {"eval.convention": config.convention, "eval.masks": bool(config.masks)}
        self._sample_recorder = SampleRecorder.create_for_iou(
            "floor", sample_names, floor_names, self.class_names, "cells", protocol_settings
        )
        self._ignored_class = None
        if config.convention == "replica" and REPLICA_IGNORED_CLASS in class_names:
            self._ignored_class = class_names.index(REPLICA_IGNORED_CLASS)

    def add_map(self, index: int, target: np.ndarray, prediction: np.ndarray, observed: np.ndarray) -> None:
        """Count the sample `index`, from its (H, W) uint8 `target` and `prediction` and its boolean mask."""
        class_count = len(self.class_names)
        confusion = ConfusionMatrix(class_count, class_count)
        confusion.update(torch.from_numpy(target[observed]), torch.from_numpy(prediction[observed]))
        self._confusion.counts += confusion.counts
        self._boundary_counts += count_boundary_matches(target, prediction, observed, class_count)

        needs_overview = self._is_main_process and not self._images
        if not (self.output_directory or needs_overview):
            return
        image = render_comparison({"truth": target, "prediction": prediction}, observed, self.class_names)
        self._images.setdefault("overview", image)
        if self.output_directory:
            name = self.sample_names[index]
            write_image(self.output_directory / "pictures" / f"{name}.png", image)
            self._observed_labels += [(f"{name}_pred", prediction[observed]), (f"{name}_gt", target[observed])]
            is_scored = np.arange(class_count) != self._ignored_class
            scored_counts = confusion.counts.numpy() * np.outer(is_scored, is_scored)
            self._sample_recorder.add_sample_matrix(index, scored_counts, lambda: image)

    def all_reduce(self, accelerator: Accelerator) -> None:
        self._confusion.counts = self._confusion.counts.to(accelerator.device)
        self._confusion.all_reduce(accelerator)
        self._boundary_counts = accelerator.reduce(self._boundary_counts.to(accelerator.device), "sum")
        if self.output_directory:
            self._observed_labels = sorted(gather_object(self._observed_labels), key=lambda item: item[0])
            self._sample_recorder.gather()

    def compute(self) -> EvaluationResult:
        scores = compute_map_scores(
            self._confusion.counts, self._boundary_counts, self.class_names, self._ignored_class
        )
        if not scores:
            raise UserError(
                f"{self._source}: no cell of {self._protocol['split']} was observed. Check poses, depth and masks."
            )
        if self.output_directory and self._is_main_process:
            with write_hdf5(self.output_directory / OBSERVED_LABELS_FILE) as file:
                for name, labels in self._observed_labels:
                    file[name] = labels.astype(np.int16)
        counts: dict[str, Any] = {"classes": self.class_names, "confusion": self._confusion.counts.tolist()}
        counts |= dict(zip(_BOUNDARY_COUNT_NAMES, self._boundary_counts.tolist(), strict=True))
        return EvaluationResult(
            sample_count=len(self.sample_names),
            scores=scores,
            primary_score=scores["miou"],
            counts=counts,
            protocol=self._protocol | self._describe_scoring(scores) | self.trailing_protocol,
            table=self._create_table(scores),
            images=self._images,
            sample_recorder=self._sample_recorder if self.output_directory else None,
        )

    def _describe_scoring(self, scores: dict[str, float]) -> dict[str, str]:
        description: dict[str, str] = {"convention": self.config.convention}
        if self._ignored_class is not None:
            description["convention"] += f", which ignores {REPLICA_IGNORED_CLASS}"
        for score_name, title in _SCORE_TITLES.items():
            # The background has no boundary.
            class_names = self.class_names[1:] if score_name == "boundary_f1" else self.class_names
            undefined_names = [name for name in class_names if f"{name}_{score_name}" not in scores]
            if undefined_names:
                description[f"left_out_of_mean_{score_name}"] = f"{', '.join(undefined_names)} ({title} is undefined)"
        return description

    def _create_table(self, scores: dict[str, float]) -> Table:
        def format_row(label: str, score_names: Sequence[str]) -> list[str]:
            return [label, *(f"{scores[name]:.2f}" if name in scores else "-" for name in score_names)]

        class_rows = []
        for class_name in self.class_names:
            class_rows.append(format_row(class_name, [f"{class_name}_{score_name}" for score_name in _SCORE_TITLES]))
        summary_rows = [format_row("mean", list(MEAN_SCORE_NAMES.values())), format_row("accuracy", ["accuracy"])]
        return Table(["%", *_SCORE_TITLES.values()], [class_rows, summary_rows])


class CropMetric(MapMetric):
    """Scores crops, and adds their mean cross-entropy as "loss"."""

    def __init__(
        self, predictor: MapPredictor, crops: CropDataset, accelerator: Accelerator, output_directory: Path | None
    ) -> None:
        floor_names = [name.rpartition("_")[0] for name in crops.names]
        protocol = {
            "split": crops.split,
            "samples": f"{len(crops.names)} crops",
            "precision": predictor.describe_precision(),
        }
        dataset = crops.floor_dataset
        config = predictor.config.eval
        super().__init__(
            dataset.class_names, crops.names, floor_names, protocol, dataset.root, config, accelerator, output_directory
        )
        self._loss_sum = torch.zeros((), dtype=torch.int64, device=accelerator.device)

    def update(self, outputs: list[Any], targets: tuple[list[int], CropBatch]) -> None:
        """Add the (classes, H, W) logits of each crop in a batch."""
        indices, batch = targets
        logits: Tensor = torch.stack(outputs)
        losses = F.cross_entropy(*batch.select_observed(logits), reduction="none").double()
        self._loss_sum += (losses * LOSS_UNIT).round().long().sum()
        observed = torch.zeros_like(batch.labels, dtype=torch.bool).flatten().index_fill_(0, batch.cell_indices, True)
        observed_masks = observed.view_as(batch.labels).cpu().numpy()
        predictions = logits.argmax(1).byte().cpu().numpy()
        for sample in zip(indices, batch.labels.cpu().numpy(), predictions, observed_masks, strict=True):
            self.add_map(*sample)

    def all_reduce(self, accelerator: Accelerator) -> None:
        super().all_reduce(accelerator)
        self._loss_sum = accelerator.reduce(self._loss_sum, "sum")

    def compute(self) -> EvaluationResult:
        result = super().compute()
        loss = int(self._loss_sum) / LOSS_UNIT / int(self._confusion.counts.sum())
        return replace(result, scores=result.scores | {"loss": loss})


class FloorMetric(MapMetric):
    """Scores full floors. With an output directory, it also writes their maps to `semmap/`."""

    def __init__(
        self, predictor: MapPredictor, floors: FullFloorDataset, accelerator: Accelerator, output_directory: Path | None
    ) -> None:
        protocol = floors.protocol | {"precision": predictor.describe_precision()}
        dataset = floors.floor_dataset
        names = floors.names
        config = predictor.config.eval
        predicted_names = dataset.class_names if predictor.has_placeholder_names else predictor.class_names
        class_match = match_classes(predicted_names, dataset.class_names, config.label_map, predictor.loaded.path)
        protocol |= class_match.protocol
        super().__init__(
            dataset.class_names, names, names, protocol, dataset.root, config, accelerator, output_directory
        )
        self._predictor = predictor
        self._predicted_names = predicted_names
        self._class_lookup = class_match.lookup

    def update(self, outputs: list[Any], target: FloorTarget) -> None:
        """Score the predictor's current map. It is decoded only here, so that its logits can stream into the file."""
        if target.sequence is not None:
            check_mapped_sequence(self._predictor, target.sequence)
        file_name = f"{self.sample_names[target.floor_index]}.h5"
        if self.output_directory:
            path = self.output_directory / "semmap" / file_name
            prediction = write_map(path, self._predictor, self._predicted_names)
        else:
            prediction = self._predictor.get_map()
        self._predictor.reset()  # frees the cells' states
        observed = prediction.observed
        if self.config.masks:
            observed = read_observed_mask(self.config.masks / file_name, target.labels.shape)
        self.add_map(target.floor_index, target.labels, self._class_lookup[prediction.labels], observed)


def create_map_metric(
    predictor: MapPredictor,
    dataset: FullFloorDataset | CropDataset,
    accelerator: Accelerator,
    output_directory: Path | None = None,
) -> CropMetric | FloorMetric:
    """Return a new metric for `dataset`. Its result warns about floors that the weights were trained on."""
    metric: CropMetric | FloorMetric
    if isinstance(dataset, CropDataset):
        metric = CropMetric(predictor, dataset, accelerator, output_directory)
    else:
        metric = FloorMetric(predictor, dataset, accelerator, output_directory)
    overlap = sorted(set(dataset.floor_dataset.list_floors(dataset.split)) & set(predictor.config.data.trained_on))
    if overlap:
        metric.trailing_protocol["warning"] = (
            f"these weights were trained on floors of the same names: {format_list(overlap)}"
        )
    return metric
