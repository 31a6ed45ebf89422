"""`segwright predict imagenet_s`: write masks and an overlay for each image or video, or a benchmark submission."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from segwright.common.distributed import reduce_any
from segwright.common.output_directory import Staging
from segwright.data.imagenet_s.benchmark import detect_subset, get_subset_class_names, is_benchmark_image
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import ImageDataset
from segwright.data.imagenet_s.layouts import exclude_masks
from segwright.data.io.images import IMAGE_SUFFIXES, encode_rgb_mask
from segwright.data.io.video import is_frame_sequence
from segwright.data.unsupported_files import IMAGE_FORMATS, VIDEO_FORMATS, list_data_files
from segwright.evaluate.batch_predict import BatchPredictionRunner, PredictionJob
from segwright.evaluate.imagenet_s.predictor import ImagePredictor, resolve_class_names
from segwright.evaluate.imagenet_s.submission import write_submission
from segwright.evaluate.imagenet_s.video import list_frame_masks, predict_video
from segwright.evaluate.imagenet_s.visualize import MaskVisualizer, create_palette

MASK_DIRECTORY = "masks"
OVERLAY_DIRECTORY = "overlays"
SUBDIRECTORIES = (MASK_DIRECTORY, OVERLAY_DIRECTORY)
SUBMISSION_FILE = "submission.zip"
MAX_PALETTE_SIZE = 256

type MaskEncoder = Callable[[np.ndarray], Image.Image]


def write_predictions(predictor: ImagePredictor, inputs: Sequence[Path], runner: BatchPredictionRunner) -> None:
    """Predict the images, videos and directories `inputs`, and write the results into `runner.output_directory`."""
    config = predictor.config
    paths_by_name, video_paths_by_name = _find_inputs(inputs, runner, config.data)
    paths = list(paths_by_name.values())
    is_benchmark = bool(paths) and all(map(is_benchmark_image, paths))
    is_submission = config.submit
    if is_submission is None:
        is_submission = is_benchmark and all(path.parent.parent.name == "test" for path in paths)
    class_names = predictor.class_names
    if is_submission and not (config.data.classes or config.data.subset):
        subset = detect_subset(paths)
        class_names = resolve_class_names(predictor.loaded, get_subset_class_names(subset) if subset else (), inputs[0])
    dataset = ImageDataset(list(paths_by_name), paths, config.data, is_benchmark or is_submission)
    palette = create_palette(class_names, predictor.class_colors)
    runner.initialize_output(
        SUBDIRECTORIES,
        classes=class_names,
        colors=[f"#{color.tobytes().hex()}" for color in palette],
        upright=dataset.apply_exif,
        for_submission=is_submission,
    )

    mask_directory = runner.output_directory / MASK_DIRECTORY
    overlay_directory = runner.output_directory / OVERLAY_DIRECTORY
    jobs = []
    for name, path in paths_by_name.items():
        output_paths = [mask_directory / f"{name}.png"]
        if not is_submission:
            output_paths.append(overlay_directory / f"{name}.jpg")
        jobs.append(PredictionJob([path], output_paths))
    encode_mask: MaskEncoder = encode_rgb_mask
    if not is_submission and len(class_names) <= MAX_PALETTE_SIZE:
        encode_mask = partial(_encode_palette_mask, palette=palette)
    visualizer = MaskVisualizer(class_names, predictor.class_colors, dataset.apply_exif, config.data.value_range)
    _run_image_jobs(runner, jobs, dataset, encode_mask, None if is_submission else visualizer)
    if is_submission:
        runner.error_messages += [
            f"{path}: has several frames, and a submission takes only images. Move it away, or set submit=false."
            for path in video_paths_by_name.values()
        ]
    elif video_paths_by_name:
        _run_video_jobs(runner, predictor, video_paths_by_name, encode_mask)

    if not is_submission:
        unit = " and ".join(name for name, files in (("images", paths), ("videos", video_paths_by_name)) if files)
        runner.finish(unit, [mask_directory, overlay_directory])
        return
    output_paths = [mask_directory]
    if not reduce_any(runner.accelerator, bool(runner.error_messages)):
        submission_path = runner.output_directory / SUBMISSION_FILE
        mask_paths = {job.inputs[0]: job.outputs[0] for job in jobs}
        method_text = config.method.format_text(config.model.backbone)
        submission_job = PredictionJob(list(mask_paths.values()), [submission_path], inputs[0])
        if runner.accelerator.is_main_process:
            with runner.track_job(submission_job) as staging:
                write_submission(staging.get_path(submission_path), mask_paths, method_text)
        if not runner.error_messages:
            output_paths.append(submission_path)
    runner.finish("masks", output_paths)


def _run_image_jobs(
    runner: BatchPredictionRunner,
    jobs: Sequence[PredictionJob],
    dataset: ImageDataset,
    encode_mask: MaskEncoder,
    visualizer: MaskVisualizer | None,
) -> None:
    for index, result, _ in runner.iterate_predictions(jobs, dataset):
        job = jobs[index]
        with runner.track_job(job) as staging:
            staged_paths = [staging.get_path(path) for path in job.outputs]
            encode_mask(result.labels).save(staged_paths[0])
            if visualizer is not None:
                overlay = visualizer.draw_overlay(job.inputs[0], result.labels)
                overlay.save(staged_paths[1], quality=90, subsampling=0)


def _run_video_jobs(
    runner: BatchPredictionRunner,
    predictor: ImagePredictor,
    paths_by_name: Mapping[str, Path],
    encode_mask: MaskEncoder,
) -> None:
    mask_directories = [runner.output_directory / MASK_DIRECTORY / name for name in paths_by_name]
    jobs = []
    for (name, path), mask_directory in zip(paths_by_name.items(), mask_directories, strict=True):
        overlay_path = runner.output_directory / OVERLAY_DIRECTORY / f"{name}.mp4"
        earlier_masks = list_frame_masks(runner.outputs, mask_directory)
        jobs.append(PredictionJob([path], [overlay_path], earlier_outputs=earlier_masks))

    def run_job(index: int, staging: Staging) -> str:
        job = jobs[index]
        return predict_video(predictor, job.inputs[0], mask_directories[index], job.outputs[0], staging, encode_mask)

    runner.run_jobs(jobs, run_job)


def _find_inputs(
    inputs: Sequence[Path], runner: BatchPredictionRunner, config: DataConfig
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the results of `_name_outputs` for the still images, and for the videos and multi-page images."""
    relative_paths = runner.find_inputs(inputs, partial(_list_inputs, config=config), SUBDIRECTORIES)
    video_paths = {path: relative_path for path, relative_path in relative_paths.items() if is_frame_sequence(path)}
    image_paths = {path: relative_path for path, relative_path in relative_paths.items() if path not in video_paths}
    # A video's masks must not share a directory with those of frames that were extracted from it.
    directory_names = {str(directory).casefold() for directory in {path.parent for path in relative_paths.values()}}
    return _name_outputs(image_paths, set(), runner), _name_outputs(video_paths, directory_names, runner)


def _name_outputs(
    relative_paths: Mapping[Path, Path], reserved_stems: Set[str], runner: BatchPredictionRunner
) -> dict[str, Path]:
    """Return each input's path by the relative name of its outputs, which has no output suffix."""
    # Files with the same stem keep their suffixes. Case is ignored, because some file systems ignore it.
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in relative_paths.values())
    stem_counts.update(reserved_stems)
    paths_by_name: dict[str, Path] = {}
    for path, relative_path in relative_paths.items():
        stem_path = relative_path.with_suffix("")
        is_ambiguous = stem_counts[str(stem_path).casefold()] > 1
        name = (relative_path if is_ambiguous else stem_path).as_posix()
        if paths_by_name.setdefault(name, path) != path:
            runner.error_messages.append(f"{path} and {paths_by_name[name]} would get the same mask file. Rename one.")
    return paths_by_name


def _list_inputs(directory: Path, config: DataConfig) -> list[Path]:
    """Return the relative paths of the images and videos under `directory`, except for a dataset's masks."""
    paths = exclude_masks(config, directory, list_data_files(directory, IMAGE_SUFFIXES | VIDEO_FORMATS, IMAGE_FORMATS))
    if config.mask_suffix or config.image_suffix:  # then the mask directory may hold images too
        return paths
    return [
        path for path in paths if not (path.is_relative_to(config.masks) or path.parts[0].endswith("-segmentation"))
    ]


def _encode_palette_mask(labels: np.ndarray, palette: np.ndarray) -> Image.Image:
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette(palette.tobytes())
    return mask
