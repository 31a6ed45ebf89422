"""`segwright predict smnet`: write a map and its images for each RGB-D sequence."""

from collections.abc import Sequence
from pathlib import Path

from segwright.common.errors import UserError
from segwright.common.output_directory import Staging
from segwright.common.progress import ProgressBar
from segwright.data.smnet.dataset import apply_frame_format_defaults, find_prepare_config
from segwright.data.smnet.sequences import (
    SUPPORTED_FORMATS,
    is_sequence,
    list_sequence_files,
    list_sequences,
    open_sequence,
)
from segwright.evaluate.batch_predict import BatchPredictionRunner, PredictionJob
from segwright.evaluate.smnet.floors import check_mapped_sequence
from segwright.evaluate.smnet.predictor import MapPredictor, MapUpdate
from segwright.evaluate.smnet.visualize import MAP_IMAGE_FILES, write_map_images
from segwright.evaluate.smnet.writer import OUTPUT_SUBDIRECTORIES, check_not_dataset_directory, write_map


def write_predictions(predictor: MapPredictor, inputs: Sequence[Path], runner: BatchPredictionRunner) -> None:
    """Write `semmap/NAME.h5` and `pictures/NAME/` for every sequence in `inputs`."""
    predictor.check_has_encoder()
    output_directory = runner.output_directory
    sequence_paths: dict[Path, Path] = {}
    for path, relative_path in runner.find_inputs(inputs, list_sequences, OUTPUT_SUBDIRECTORIES).items():
        if not is_sequence(path):
            runner.error_messages.append(f"{path}: unsupported format, which is not a tour. Name {SUPPORTED_FORMATS}.")
        elif sequence_paths.setdefault(_get_map_name(path, relative_path), path) != path:
            runner.error_messages.append(f"{path}: would get the same name as another tour's map. Rename it.")
    names = list(sequence_paths)
    jobs = []
    data_configs = []
    for name, path in sequence_paths.items():
        data_config = predictor.config.data
        input_paths = list_sequence_files(path)
        if config_path := find_prepare_config(path):
            data_config = apply_frame_format_defaults(data_config, config_path)
            if data_config != predictor.config.data:  # a change of the file then makes the job run again
                input_paths.append(config_path)
        data_configs.append(data_config)
        image_paths = [output_directory / "pictures" / name / file_name for file_name in MAP_IMAGE_FILES]
        jobs.append(PredictionJob(input_paths, [output_directory / "semmap" / f"{name}.h5", *image_paths]))

    def run_job(index: int, staging: Staging) -> str:
        name = names[index]
        sequence = open_sequence(sequence_paths[name], data_configs[index])
        predictor.reset()
        with ProgressBar(f"mapping {name}", len(sequence)) as progress_bar:
            for frame_index in range(len(sequence)):
                frame = sequence.read_frame(frame_index)
                if frame is not None:
                    try:
                        predictor.predict_batch(MapUpdate([frame], decode=False))
                    except UserError as error:
                        raise UserError(f"{sequence.path}: {error}") from None
                progress_bar.advance()
            check_mapped_sequence(predictor, sequence)
            prediction = write_map(staging.get_path(jobs[index].outputs[0]), predictor, predictor.class_names)
        write_map_images(staging.directory / "pictures" / name, prediction, predictor.class_names)
        cell_count = prediction.observed.sum()
        return f"{name}: {sequence.format_summary()}; {cell_count:,} cells of {prediction.cell:g} m observed"

    check_not_dataset_directory(output_directory)
    runner.initialize_output(OUTPUT_SUBDIRECTORIES, classes=list(predictor.class_names))
    runner.run_jobs(jobs, run_job)
    runner.finish("tours", [output_directory / name for name in OUTPUT_SUBDIRECTORIES])


def _get_map_name(path: Path, relative_path: Path) -> Path:
    """Return `relative_path` without `tours` directories and a file's suffix, or the last component of `path`."""
    if relative_path == Path():
        name = Path(path.name)
    else:
        parents = [component for component in relative_path.parent.parts if component != "tours"]
        name = Path(*parents, relative_path.name)
    return name if path.is_dir() else name.with_suffix("")
