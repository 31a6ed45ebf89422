"""The scores of a point cloud split, on voxels and on the original points."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.distributed import reduce_any
from segwright.common.errors import UserError, format_list
from segwright.data.minkowski.benchmarks import SCANNET_SCAN_PATTERN, is_synthia_frame
from segwright.data.minkowski.block_dataset import EvaluationDataset
from segwright.data.minkowski.layouts import get_scene_path, get_sequence_name
from segwright.data.minkowski.point_inputs import describe_missing_normals
from segwright.data.minkowski.pointwise import PointwisePreprocessor
from segwright.data.minkowski.readers.chunks import read_chunked_cloud
from segwright.evaluate.minkowski.config import SceneEvalConfig
from segwright.evaluate.minkowski.point_inference import PROTOCOLS, get_tile_settings
from segwright.evaluate.minkowski.predictor import PointCloudPrediction, PointCloudPredictor
from segwright.evaluate.minkowski.visualize import SceneOverview
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.evaluate.report.tables import Table
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.confusion import compute_union
from segwright.metrics.minkowski import SegmentationScores

_SCORE_PREFIXES = {"voxel": "", "point": "point_"}  # by resolution


class _OpenSample(NamedTuple):
    """A sample of which further blocks may follow."""

    sample_index: int
    previous_matrices: torch.Tensor  # the confusion matrices before its first block
    overview: SceneOverview


class PointCloudMetric:
    """Accumulates the scores of `dataset`. With `record_samples`, it also keeps each scene's counts for the report."""

    def __init__(
        self,
        predictor: PointCloudPredictor,
        dataset: EvaluationDataset,
        accelerator: Accelerator,
        *,
        record_samples: bool = False,
    ) -> None:
        self._dataset = dataset
        self._config: SceneEvalConfig = predictor.config.eval
        self._precision = predictor.describe_precision()
        self._device = predictor.device
        self._class_names = dataset.info.class_names
        self._scores = {name: SegmentationScores(len(self._class_names), self._device) for name in _SCORE_PREFIXES}
        self._recorder = _create_sample_recorder(dataset, self._config) if record_samples else None
        self._is_main_process = accelerator.is_main_process
        self._images: dict[str, Image] = {}
        self._sample: _OpenSample | None = None
        self._has_tiled_scene = False
        self._has_cloud_without_colors = False
        self._has_cloud_without_normals = False
        self._tile_size, self._overlap = get_tile_settings(self._config, dataset.config)

    def update(self, outputs: list[PointCloudPrediction], sample_index: int) -> None:
        """Add the prediction for sample `sample_index` or for its next block. It contains the labels."""
        (prediction,) = outputs
        scene = prediction.scene
        probabilities = prediction.voxel_probabilities
        voxel_count = len(probabilities)
        if not voxel_count:
            return
        if self._sample is None or self._sample.sample_index != sample_index:
            self._finish_sample()
            overview = SceneOverview(self._dataset.preprocessor)
            self._sample = _OpenSample(sample_index, self._stack_confusion_matrices(), overview)
        self._sample.overview.add_block(scene, {"truth": scene.labels, "prediction": probabilities.argmax(1)})
        self._scores["voxel"].update(probabilities, scene.labels, torch.arange(voxel_count, device=self._device))
        for mapping in scene.point_mappings:
            labels = torch.from_numpy(mapping.labels).to(self._device)
            rows = torch.from_numpy(prediction.get_point_rows(mapping)).to(self._device)
            self._scores["point"].update(prediction.finest_probabilities, labels, rows)
            self._has_cloud_without_colors |= self._dataset.info.uses_color and not mapping.has_colors
        self._has_tiled_scene |= scene.cloud is None and voxel_count > self._tile_size
        self._has_cloud_without_normals |= scene.point_inputs is not None and scene.point_inputs.lacks_normals

    def all_reduce(self, accelerator: Accelerator) -> None:
        """Combine the counts of all ranks."""
        self._finish_sample()
        for scores in self._scores.values():
            scores.all_reduce(accelerator)
        self._has_tiled_scene = reduce_any(accelerator, self._has_tiled_scene)
        self._has_cloud_without_colors = reduce_any(accelerator, self._has_cloud_without_colors)
        self._has_cloud_without_normals = reduce_any(accelerator, self._has_cloud_without_normals)
        if self._recorder and self._scores["point"].confusion.counts.any():  # otherwise `compute` raises
            self._recorder.gather()

    def compute(self) -> EvaluationResult:
        """Return the voxel scores, and the point scores with the prefix `point_`. The primary score is `miou`."""
        scores: dict[str, float] = {}
        counts: dict[str, Any] = {"classes": self._class_names}
        for resolution, prefix in _SCORE_PREFIXES.items():
            resolution_scores, raw_counts = self._scores[resolution].compute(self._class_names)
            scores |= {prefix + name: value for name, value in resolution_scores.items()}
            counts |= {f"{resolution}_{name}": value for name, value in raw_counts.items()}
        if "point_miou" not in scores:
            split = self._dataset.split
            path = split.root / split.files[0]
            cloud = read_chunked_cloud(path, self._dataset.config, with_labels=True, with_colors=False)
            actual_labels = format_list(sorted(cloud.count_labels()), 20) or "no points"
            raise UserError(
                f"{split.root}: no point of {split.description} has one of the labels "
                f"{list(self._dataset.info.classes)}; {split.files[0]} has {actual_labels}. "
                "Check the split, data.label_field and data.classes."
            )
        return EvaluationResult(
            sample_count=len(self._dataset.names),
            scores=scores,
            primary_score=scores.get("miou", 0),
            counts=counts,
            protocol=self._describe_protocol(counts["point_ignored"]),
            table=_create_score_table(scores, self._class_names),
            images=self._images,
            sample_recorder=self._recorder,
        )

    def _finish_sample(self) -> None:
        if self._sample is None:
            return
        sample_index, previous_matrices, overview = self._sample
        self._sample = None
        draw_image = overview.draw_image
        if self._recorder:
            matrices = (self._stack_confusion_matrices() - previous_matrices).cpu().numpy()
            voxel_matrix, point_matrix = matrices
            intersection = matrices.diagonal(0, 1, 2)
            union = compute_union(intersection, matrices.sum(1), matrices.sum(2))
            # The target counts of the points identify the sample, since they do not depend on the voxel size.
            self._recorder.add_ious(sample_index, intersection.ravel(), union.ravel(), point_matrix.sum(1), draw_image)
            self._recorder.add_confusion_matrix(voxel_matrix)
        if self._is_main_process and not self._images:
            self._images["overview"] = draw_image()

    def _stack_confusion_matrices(self) -> torch.Tensor:
        return torch.stack([scores.confusion.counts for scores in self._scores.values()])

    def _describe_protocol(self, ignored_point_count: int) -> dict[str, Any]:
        dataset = self._dataset
        protocol: dict[str, Any] = {
            "split": dataset.split.description,
            "samples": len(dataset.names),
            "voxels": f"of size {dataset.info.voxel_size:g}; those with mixed labels are left out. `miou` is theirs",
            "points": f"each takes its voxel's label; {ignored_point_count:,} with no class are left out",
        }
        if self._config.protocol != "single" or isinstance(dataset.preprocessor, PointwisePreprocessor):
            protocol["points"] = f"each has its own prediction; {ignored_point_count:,} with no class are left out"
        if self._config.protocol != "single":
            protocol["views"] = (
                f"{len(PROTOCOLS[self._config.protocol].views)}, of eval.protocol={self._config.protocol}"
            )
        if dataset.config.eval_crop:
            protocol["crop"] = f"only within ±{dataset.config.eval_crop:g}"
        protocol["votes"] = self._config.votes
        protocol["precision"] = self._precision
        if self._has_tiled_scene:
            protocol["tiles"] = (
                f"scenes of over {self._tile_size:,} voxels were cut, with {self._overlap} voxels of overlap"
            )
        if self._has_cloud_without_colors:
            protocol["colour"] = f"some clouds have none, and were taken as {dataset.preprocessor.missing_color_name}"
        if self._has_cloud_without_normals:
            protocol["normals"] = f"some clouds have none, so the model got {describe_missing_normals(dataset.config)}"
        return protocol


def _create_sample_recorder(dataset: EvaluationDataset, config: SceneEvalConfig) -> SampleRecorder:
    """Group the correlated samples for the bootstrap: the scans of one ScanNet room, or the frames of a sequence."""
    files = [Path(name) for name in dataset.names]
    is_sequence = dataset.preprocessor.is_4d or all(map(is_synthia_frame, files))
    group_names = [file.parent.as_posix() if is_sequence else _get_room_name(file) for file in files]
    sequence_names = [name for file in files if (name := get_sequence_name(dataset.split.root / file))]
    if len(sequence_names) == len(files):
        is_sequence = True
        group_names = sequence_names
    protocol_settings = {
        "data.voxel": dataset.info.voxel_size,
        "data.thin": dataset.config.thin,
        "data.eval_crop": dataset.config.eval_crop,
    }
    protocol_settings |= {f"eval.{name}": value for name, value in config.flatten(exclude_resume_mutable=True).items()}
    if config.protocol == "single":  # results that are older than this setting stay comparable
        del protocol_settings["eval.protocol"]
    class_names = dataset.info.class_names
    unit = "sequence" if is_sequence else "scene"
    recorder = SampleRecorder.create_for_iou(unit, dataset.names, group_names, class_names, "voxels", protocol_settings)
    recorder.counts.columns += [f"point_{name}_iou" for name in class_names]
    recorder.counts.means["point_miou"] = list(range(len(class_names), 2 * len(class_names)))
    return recorder


def _get_room_name(file: Path) -> str:
    scan_match = SCANNET_SCAN_PATTERN.fullmatch(get_scene_path(file).stem)
    return f"scene{scan_match['scene']}" if scan_match else file.as_posix()


def _create_score_table(scores: dict[str, float], class_names: list[str]) -> Table:
    def format_row(title: str, *score_names: str) -> list[str]:
        values = [scores.get(prefix + name) for prefix in _SCORE_PREFIXES.values() for name in score_names]
        return [title, *("-" if value is None else f"{value:.1f}" for value in values)]

    header = [f"{resolution} {name}" for resolution in _SCORE_PREFIXES for name in ("IoU", "accuracy", "AP")]
    class_rows = [format_row(name, f"{name}_iou", f"{name}_accuracy", f"{name}_ap") for name in class_names]
    summary_rows = [
        format_row("mean", "miou", "class_accuracy", "map"),
        format_row("all (precision@1)", "", "precision_at_1", ""),
    ]
    return Table(["%", *header], [class_rows, summary_rows])
