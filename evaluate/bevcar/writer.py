"""The outputs of `segwright predict`: probabilities and an overview for each sample, and a video for each scene."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from segwright.common.errors import UserError, collect_errors, format_list, skip_on_data_error
from segwright.common.output_directory import Staging
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.io.images import read_image
from segwright.data.splits import SplitContext
from segwright.evaluate.batch_predict import BatchPredictionRunner, PredictionJob
from segwright.evaluate.bevcar.bags import TemporaryRig, create_temporary_rig, is_bag_source
from segwright.evaluate.bevcar.config import PredictionConfig
from segwright.evaluate.bevcar.datasets import open_split
from segwright.evaluate.bevcar.predictor import BevPredictor
from segwright.evaluate.bevcar.visualize import draw_overview
from segwright.evaluate.video_writer import open_video_writer

OUTPUT_SUBDIRECTORIES = ("probabilities", "pictures", "videos")
VIDEO_SCALE = 0.6  # of the images. Encoding at their full size would take most of a small model's `predict`


def write_predictions(predictor: BevPredictor, roots: Sequence[Path], runner: BatchPredictionRunner) -> None:
    """Predict each dataset or bag in `roots`. If there are several, each gets subdirectories with its name."""
    with ExitStack() as stack:
        _write_roots(predictor, roots, runner, stack)


def _write_roots(
    predictor: BevPredictor, roots: Sequence[Path], runner: BatchPredictionRunner, stack: ExitStack
) -> None:
    """`stack` owns the temporary rigs of the bags."""
    config: PredictionConfig = predictor.config
    names = [root.absolute().name for root in roots] if len(roots) > 1 else [""]
    if len(set(names)) < len(names):
        raise UserError(f"{format_list(roots)}: two of these have the same name. Predict them in separate commands.")
    context = None if config.split == "all" else SplitContext(metadata=predictor.loaded.metadata)
    datasets = {}
    rigs = {}
    for root, name in zip(roots, names, strict=True):
        with collect_errors(runner.error_messages), skip_on_data_error():
            if is_bag_source(root):
                uses_radar = config.model.radar != "none"
                rigs[root] = stack.enter_context(
                    create_temporary_rig(root, runner.outputs, config.bag, runner.accelerator, uses_radar=uses_radar)
                )
            data_config = config.data.apply_overrides({"root": rigs[root].directory if root in rigs else root})
            datasets[root, name] = open_split(data_config, config.split, config.model, context, require_labels=False)
    if datasets:
        grid = config.model.grid.model_dump()
        runner.initialize_output(OUTPUT_SUBDIRECTORIES, classes=predictor.class_names, grid=grid)
    directories = [runner.output_directory / subdirectory for subdirectory in OUTPUT_SUBDIRECTORIES]
    for (root, name), dataset in datasets.items():
        _write_dataset(
            runner, dataset, root, rigs.get(root), [directory / name for directory in directories], config.rate
        )
    runner.finish("samples", directories)


def _write_dataset(
    runner: BatchPredictionRunner,
    dataset: BevDataset,
    root: Path,
    rig: TemporaryRig | None,
    directories: list[Path],
    frame_rate: float,
) -> None:
    probability_directory, image_directory, video_directory = directories
    jobs = []
    for index, (scene, frame) in enumerate(dataset.scene_frame_ids):
        image_path = image_directory / scene / f"{frame}.jpg"
        output_paths = [probability_directory / scene / f"{frame}.npy", image_path]
        source_files = rig.source_files[scene] if rig else dataset.get_source_files(index)
        jobs.append(PredictionJob(source_files, output_paths, root, fingerprint=dataset.get_table_fingerprint()))

    for index, prediction, targets in runner.iterate_predictions(jobs, dataset):
        with runner.track_job(jobs[index]) as staging:
            probability_path, image_path = map(staging.get_path, jobs[index].outputs)
            np.save(probability_path, prediction.probabilities)
            sample = targets.batch.select_sample(targets.indices.index(index))
            overview = draw_overview(sample, prediction.masks, prediction.class_names, dataset)
            overview.save(image_path, quality=92, subsampling=0)

    scene_image_paths = defaultdict(list)
    for index in sorted(runner.succeeded_indices):
        scene, _ = dataset.scene_frame_ids[index]
        scene_image_paths[scene].append(jobs[index].outputs[1])
    video_jobs = [
        PredictionJob(paths, [video_directory / f"{scene}.mp4"], root) for scene, paths in scene_image_paths.items()
    ]
    runner.run_jobs(
        video_jobs, lambda index, staging: _write_video(video_jobs[index], staging, frame_rate), is_counted=False
    )


def _write_video(job: PredictionJob, staging: Staging, frame_rate: float) -> None:
    with open_video_writer(staging.get_path(job.outputs[0]), frame_rate) as write_frame:
        for path in job.inputs:
            image = read_image(path, exif=False)
            size = round(VIDEO_SCALE * image.width), round(VIDEO_SCALE * image.height)
            write_frame(cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_AREA))
