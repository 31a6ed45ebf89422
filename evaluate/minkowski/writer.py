"""`segwright predict`: a labeled copy and an image of each cloud, and the submission files of benchmarks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from segwright.common.io import atomic_write, write_text
from segwright.common.logging import log
from segwright.common.output_directory import Staging
from segwright.data.minkowski.benchmarks import SCANNET_SCAN_PATTERN
from segwright.data.minkowski.block_dataset import BlockDataset
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.dataset import SceneDataset
from segwright.data.minkowski.layouts import has_semantic3d_name, is_pointcept_scene
from segwright.data.minkowski.listing import list_cloud_files
from segwright.data.minkowski.point_inputs import describe_missing_normals
from segwright.data.minkowski.pointwise import PointwisePreprocessor
from segwright.data.minkowski.poses import get_pose_paths
from segwright.data.minkowski.readers import read_cloud, read_table, select_label_field
from segwright.data.minkowski.readers.las import LAS_SUFFIXES, write_las_copy
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.splits import Split
from segwright.evaluate.batch_predict import BatchPredictionRunner, PredictionJob
from segwright.evaluate.minkowski.config import PredictionConfig
from segwright.evaluate.minkowski.output_format import get_output_path, select_las_field
from segwright.evaluate.minkowski.predictor import NON_FINITE_LABEL, PointCloudPrediction, PointCloudPredictor
from segwright.evaluate.minkowski.visualize import SceneOverview, create_palette

SUBDIRECTORIES = ("clouds", "pictures", "submission", "coloured")


class _FramePaths:
    """The input path and the output paths of one cloud file."""

    def __init__(self, root: Path, file: Path, output_directory: Path) -> None:
        self.input = root / file
        self.image = output_directory / "pictures" / f"{file}.png"  # written for the first frame of a scene
        self.labeled_copy = output_directory / "clouds" / get_output_path(root, file)
        # These label files have no room for a second field.
        has_label_file = is_pointcept_scene(file) or file.suffix.lower() == ".bin"
        self.confidence = self.labeled_copy.with_suffix(".confidence.npy") if has_label_file else None
        self.colored_points = output_directory / "coloured" / f"{file}.ply"
        self.colored_voxels = output_directory / "coloured" / f"{file}_voxel.ply"
        scan_match = SCANNET_SCAN_PATTERN.fullmatch(file.stem)
        self.submission: Path | None = None
        if scan_match:
            self.submission = output_directory / "submission" / f"{scan_match['scan_id']}.txt"
        elif has_semantic3d_name(file):
            self.submission = output_directory / "submission" / file.with_suffix(".labels")


def write_predictions(predictor: PointCloudPredictor, inputs: Sequence[Path], runner: BatchPredictionRunner) -> None:
    """Predict the files and directories `inputs`, and write the results into the runner's output directory."""
    preprocessor = predictor.preprocessor
    output_directory = runner.output_directory
    files = runner.find_inputs(inputs, list_cloud_files, SUBDIRECTORIES)
    absolute_path, relative_path = next(iter(files.items()))
    split = Split("the inputs", absolute_path.parents[len(relative_path.parts) - 1], sorted(files.values()))
    dataset: BlockDataset | SceneDataset
    if isinstance(preprocessor, PointwisePreprocessor) and not predictor.config.coloured:
        dataset = BlockDataset(split, preprocessor, with_labels=False)
    else:
        dataset = SceneDataset(split, preprocessor, predictor.config.eval.votes, with_labels=False)
    las_field = select_las_field(sorted(files), preprocessor.config, preprocessor.info.class_labels)
    # If the field changes, the files that are finished must be written again.
    las_details = {} if las_field in ("", "classification") else {"las_field": las_field}
    runner.initialize_output(SUBDIRECTORIES, classes=preprocessor.info.classes, **las_details)
    paths_by_file = {file: _FramePaths(split.root, file, output_directory) for file in split.files}
    is_4d = preprocessor.is_4d
    jobs = [
        _create_job([paths_by_file[file] for file in window], predictor.config, is_4d) for window in dataset.windows
    ]
    if isinstance(dataset, BlockDataset):
        runner.run_jobs(jobs, partial(_predict_blocks, predictor, dataset, las_field))
    else:
        for index, prediction, _ in runner.iterate_predictions(jobs, dataset):
            with runner.track_job(jobs[index]) as staging:
                frame_paths = [_FramePaths(split.root, file, staging.directory) for file in dataset.windows[index]]
                _write_scene(prediction, frame_paths, las_field, predictor.config)
    succeeded_files = [file for index in runner.succeeded_indices for file in dataset.windows[index]]
    written_count = sum(paths_by_file[file].labeled_copy.exists() for file in succeeded_files)  # none if it is empty
    runner.finish(
        f"samples ({written_count:,} of {len(files):,} clouds)",
        [output_directory / "clouds", output_directory / "pictures"],
    )


def _create_job(frame_paths: Sequence[_FramePaths], config: PredictionConfig, is_4d: bool) -> PredictionJob:
    cloud_paths = [paths.input for paths in frame_paths]
    related_paths = [pose_path for path in cloud_paths for pose_path in get_pose_paths(path)]
    related_paths += [
        path.with_name(name) for path in filter(is_pointcept_scene, cloud_paths) for name in ("color.npy", "normal.npy")
    ]
    output_paths = []
    for paths in frame_paths:
        output_paths.append(paths.labeled_copy)
        if paths.submission:
            output_paths.append(paths.submission)
        if config.confidence and paths.confidence:
            output_paths.append(paths.confidence)
        if config.coloured:
            output_paths += [paths.colored_points, paths.colored_voxels]
    output_paths.append(frame_paths[0].image)
    # A frame of a sequence falls into another sample when frames are added, so its outputs belong to its directory.
    source = cloud_paths[0].parent if is_4d else cloud_paths[0]
    return PredictionJob([*cloud_paths, *related_paths], output_paths, source)


def _predict_blocks(
    predictor: PointCloudPredictor, dataset: BlockDataset, las_field: str, index: int, staging: Staging
) -> None:
    """Write the results of sample `index`. Only its labels and confidences are in memory for all of its points."""
    paths = _FramePaths(dataset.split.root, dataset.windows[index][0], staging.directory)
    blocks = dataset.load_sample(index)
    if not blocks.label_counts:
        log.warning(f"{paths.input}: has no points, and is skipped.")
        return
    label_dtype = np.result_type(*map(np.min_scalar_type, (NON_FINITE_LABEL, *predictor.class_labels)))
    labels = np.full(blocks.input_count, NON_FINITE_LABEL, label_dtype)
    confidence = np.zeros(blocks.input_count, np.float32) if predictor.config.confidence else None
    overview = SceneOverview(dataset.preprocessor)
    for scene, point_indices in dataset.iterate_scenes(index, blocks):
        (prediction,) = predictor.predict_batch(scene)
        labels[point_indices] = prediction.labels
        if confidence is not None:
            confidence[point_indices] = prediction.confidence
        overview.add_block(scene, {"prediction": prediction.voxel_classes})
    _warn_about_missing_inputs(prediction, 0, paths.input)
    _write_labels(labels, confidence, paths, las_field, dataset.config)
    with atomic_write(paths.image) as temporary_path:
        overview.draw_image().save(temporary_path)


def _write_scene(
    prediction: PointCloudPrediction, frame_paths: Sequence[_FramePaths], las_field: str, config: PredictionConfig
) -> None:
    for frame_index, paths in enumerate(frame_paths):
        if not len(prediction.scene.point_mappings[frame_index].voxel_indices):
            log.warning(f"{paths.input}: has no points, and is skipped.")
            continue
        _warn_about_missing_inputs(prediction, frame_index, paths.input)
        confidence = prediction.get_frame_confidence(frame_index) if config.confidence else None
        _write_labels(prediction.get_frame_labels(frame_index), confidence, paths, las_field, config.data)
        if config.coloured:
            _write_colored_clouds(prediction, frame_index, paths)
    if len(prediction.voxel_classes):
        with atomic_write(frame_paths[0].image) as temporary_path:
            prediction.to_image().save(temporary_path)


def _warn_about_missing_inputs(prediction: PointCloudPrediction, frame_index: int, path: Path) -> None:
    preprocessor = prediction.preprocessor
    scene = prediction.scene
    if preprocessor.info.uses_color and not scene.point_mappings[frame_index].has_colors:
        log.warning(f"{path}: has no colours, so the model saw it as {preprocessor.missing_color_name}.")
    if scene.point_inputs and scene.point_inputs.lacks_normals:
        log.warning(f"{path}: has no normals, so the model got {describe_missing_normals(preprocessor.config)}.")


def _write_labels(
    labels: np.ndarray, confidence: np.ndarray | None, paths: _FramePaths, las_field: str, config: DataConfig
) -> None:
    with atomic_write(paths.labeled_copy) as temporary_path:
        if paths.input.suffix.lower() in LAS_SUFFIXES:
            write_las_copy(paths.input, temporary_path, las_field, labels, confidence)
        else:
            table = read_table(paths.input, config)
            field_name = select_label_field(table.columns, config)
            table.write_copy(temporary_path, field_name, labels.astype(np.int32, copy=False), confidence)
    if confidence is not None and paths.confidence:
        with atomic_write(paths.confidence) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, confidence)
    if paths.submission:
        write_text(paths.submission, "".join(f"{label}\n" for label in labels.tolist()))


def _write_colored_clouds(prediction: PointCloudPrediction, frame_index: int, paths: _FramePaths) -> None:
    """Write the points and the voxel centers in class colors, for viewers that cannot display a label field."""
    preprocessor = prediction.preprocessor
    mapping = prediction.scene.point_mappings[frame_index]
    voxel_classes = prediction.voxel_classes.numpy()
    point_classes = prediction.finest_probabilities.argmax(1).cpu().numpy()[prediction.get_point_rows(mapping)]
    palette = create_palette(preprocessor.info.class_names)
    cloud = read_cloud(paths.input, preprocessor.config, with_labels=False, with_colors=False)
    voxel_indices = np.unique(mapping.voxel_indices)
    voxel_coords = prediction.scene.inputs.coords[:, 1:4].cpu().numpy()[voxel_indices]
    voxel_centers = (voxel_coords + mapping.origin + 0.5) * preprocessor.info.voxel_size
    voxel_centers = np.roll(voxel_centers, preprocessor.config.up_axis - preprocessor.grid_up_axis, 1)
    voxel_centers /= preprocessor.get_unit_factors(cloud)
    for path, points, classes in (
        (paths.colored_points, cloud.points[mapping.finite_mask], point_classes),
        (paths.colored_voxels, voxel_centers, voxel_classes[voxel_indices]),
    ):
        with atomic_write(path) as temporary_path:
            write_ply(temporary_path, points, palette[classes], classes, coordinate_dtype="<f8")
