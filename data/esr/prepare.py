"""Create multi-level HDF5 files from EventZoom's text files, from frames, or from any recording."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from accelerate import Accelerator
from pydantic import NonNegativeInt, PositiveFloat

from segwright.common.config import Config
from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.fingerprint import compute_modification_stamp
from segwright.common.legacy_outputs import select_files_written_together, select_unchanged_files
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.esr.config import DataConfig
from segwright.data.esr.downsample import write_downsampled_levels
from segwright.data.esr.levels import LEVEL_FACTORS, FrameFormat, append_events, create_levels, has_levels
from segwright.data.esr.simulation import resize_image, simulate_levels
from segwright.data.esr.size_estimate import (
    SizeEstimator,
    estimate_recording_bytes,
    estimate_sequence_bytes,
    estimate_text_bytes,
    log_expected_size,
)
from segwright.data.esr.split_lists import LIST_FILES, NFS_TEST_SEQUENCES, SplitListConfig, update_split_lists
from segwright.data.esr.splits import RecordingSource, find_explicit_split, list_recordings, resolve_recording_paths
from segwright.data.esr.streams import StreamConfig
from segwright.data.esr.streams.text import open_text
from segwright.data.io.hdf5 import read_hdf5, write_hdf5
from segwright.data.io.images import IMAGE_SUFFIXES, read_image
from segwright.data.io.value_range import ValueRange
from segwright.data.listing import PREPARATION_RECORD, get_natural_sort_key, list_files
from segwright.data.preparation import (
    PreparationJob,
    initialize_prepared_directory,
    is_job_up_to_date,
    read_unrecorded_settings,
    run_preparation_jobs,
)
from segwright.data.splits import SPLIT_NAMES
from segwright.data.splits.cache import load_hashes
from segwright.data.splits.names import find_directory_split
from segwright.data.unsupported_files import IMAGE_FORMATS, list_data_files

EVENTZOOM_FACTORS = {"ev_hr": 1, "ev_lr_1": 2, "ev_llr_1": 4}  # by directory name
EVENTZOOM_SENSOR_SIZE = 124, 222
NFS_FRAME_DIRECTORY = "240"
NFS_SENSOR_SIZE = 720, 1280


class PrepareConfig(Config):
    """The settings of `segwright prepare esr`."""

    levels: tuple[int, ...] = ()
    """The downsampling factors to store. Default: 1, 2, 4, 8 and 16 from frames, and 1, 2 and 4 from a recording."""
    rate: PositiveFloat = 240
    """Frames per second."""
    value_range: ValueRange | None = None
    """Black and white in frames of more than 8 bits, such as `[0, 4095]`. Default: all 16 bits."""
    keep_frames: bool = True
    """Store the frames too. Only the result images and `data.mode=frame` use them."""
    frame_format: FrameFormat = "gzip"
    """`gzip` is lossless. `jpeg` is much smaller, but the authors' code cannot read it."""
    seed: NonNegativeInt = 0
    """The seed of the simulated thresholds."""
    stream: StreamConfig = StreamConfig()
    lists: SplitListConfig = SplitListConfig()

    resume_mutable_fields = ("lists", "frame_format")


class _Job(NamedTuple):
    source_paths: list[Path]
    write_levels: Callable[[h5py.File], None]
    size_estimator: SizeEstimator


def prepare_dataset(source: Path, outputs: OutputDirectory, config: PrepareConfig, accelerator: Accelerator) -> str:
    """Convert `source`, and write the split lists.

    The files are distributed over the processes. A complete file whose sources are unchanged is not written again.

    Returns:
        A summary on the main process, and "" on the others.
    """
    if not set(config.levels) <= set(LEVEL_FACTORS):
        raise UserError(f"levels={config.levels}: expected factors among {LEVEL_FACTORS}.")
    source = source.absolute()
    output_directory = outputs.path.absolute()
    jobs, existing_paths = _plan_jobs(source, output_directory, config)
    origin = Origin("prepare esr", source)
    preparation_jobs = [
        PreparationJob(outputs.path / path.relative_to(output_directory), job.source_paths, partial(_write_file, job))
        for path, job in jobs.items()
    ]
    if accelerator.is_main_process:
        _adopt_legacy_files(outputs, source, origin)
        record = {"task": "esr", "source": str(source.resolve()), **config.flatten(exclude_resume_mutable=True)}
        initialize_prepared_directory(outputs, record, origin, LIST_FILES["train"])
        pending_estimators = [
            job.size_estimator
            for job, preparation_job in zip(jobs.values(), preparation_jobs, strict=True)
            if not is_job_up_to_date(preparation_job, outputs, origin)
        ]
        log_expected_size(pending_estimators, output_directory)
    outputs.synchronize(accelerator)
    run_preparation_jobs(preparation_jobs[accelerator.process_index :: accelerator.num_processes], outputs, origin)
    accelerator.wait_for_everyone()
    if not accelerator.is_main_process:
        return ""
    source_by_output = {output_path: job.source_paths[0] for output_path, job in jobs.items()}
    source_by_output |= {path: path for path in existing_paths}
    explicit_splits = _find_explicit_splits(source, source_by_output)
    recordings = RecordingSource(DataConfig(root=output_directory), config.stream, output_directory)
    hashes = load_hashes(recordings, list(source_by_output), accelerator=None)
    contents = {path: content_hash or path for path, content_hash in zip(source_by_output, hashes, strict=True)}
    lengths = update_split_lists(outputs, origin, contents, config.lists, explicit_splits)
    summary = ", ".join(f"{file_name} has {length:,}" for file_name, length in lengths.items())
    return f"Made {len(jobs):,} files in {output_directory}. Lists: {summary}"


def _write_file(job: _Job, path: Path) -> None:
    with write_hdf5(path) as file:
        job.write_levels(file)
        file.attrs["source"] = compute_modification_stamp(job.source_paths)


def _adopt_legacy_files(outputs: OutputDirectory, source: Path, origin: Origin) -> None:
    """Format version 1 recorded the source, stored its stamp in each file, and wrote the lists last."""
    if read_unrecorded_settings(outputs).get("source") != str(source.resolve()):
        return
    list_paths = select_files_written_together(outputs.path / name for name in LIST_FILES.values())
    paths = list(outputs.path.rglob("[!.]*.h5"))
    if list_paths:
        paths = select_unchanged_files(paths, min(list_paths, key=lambda path: path.stat().st_mtime_ns))
    for path in paths:
        if stamp := _read_source_stamp(path):
            outputs.adopt([path], origin._replace(job=stamp))
    outputs.adopt([*list_paths, outputs.path / PREPARATION_RECORD], origin)


def _find_explicit_splits(source: Path, source_by_output: dict[Path, Path]) -> dict[str, list[Path]]:
    """Return the output paths of the splits that `source` defines, and of NfS's published test sequences."""
    splits = {}
    nfs_test_paths = [path for path in source_by_output if path.stem in NFS_TEST_SEQUENCES.split()]
    if len(nfs_test_paths) > 1 or any(_is_nfs_directory(path.parent) for path in source_by_output.values()):
        splits["test"] = nfs_test_paths
    directory_splits = {
        output: find_directory_split(path.relative_to(source).as_posix())
        for output, path in source_by_output.items()
        if path.is_relative_to(source)
    }
    for name in SPLIT_NAMES:
        if split_source := find_explicit_split(source, name):
            members = {split_source} if split_source.is_dir() else set(resolve_recording_paths(split_source))
            splits[name] = [output for output, path in source_by_output.items() if members & {path, *path.parents}]
        elif nested_paths := [output for output, split in directory_splits.items() if split == name != "train"]:
            splits[name] = nested_paths
    return splits


def _is_nfs_directory(directory: Path) -> bool:
    """NfS stores its frames in SEQUENCE/240 or in SEQUENCE/240/SEQUENCE."""
    return NFS_FRAME_DIRECTORY in directory.parts[-2:]


def _plan_jobs(source: Path, output_directory: Path, config: PrepareConfig) -> tuple[dict[Path, _Job], list[Path]]:
    """Return the jobs by output path, and the files that already have levels and are only listed."""
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{output_directory}: is inside {source}, and would be read as input. Name another directory.")
    jobs: dict[Path, _Job] = {}
    for directory in (source, source / "data"):
        if (directory / "ev_hr").is_dir():
            for name in list_files(directory / "ev_hr", {".txt"}):
                paths = [directory / level / name for level in EVENTZOOM_FACTORS]
                estimator = SizeEstimator(paths[0].stat().st_size, partial(estimate_text_bytes, paths))
                job = _Job(paths, partial(_copy_eventzoom, paths), estimator)
                jobs[output_directory / name.with_suffix(".h5")] = job
            return jobs, []

    image_paths = list_files(source, IMAGE_SUFFIXES) if source.is_dir() else []
    image_directories = {path.parent for path in image_paths}
    # NfS is detected first, because its text files of bounding boxes look like events.
    nfs_directories = {directory for directory in image_directories if _is_nfs_directory(source / directory)}
    if nfs_directories or (image_paths and not list_recordings(source)):
        if not nfs_directories:  # NfS comes with videos of its frames
            list_data_files(source, IMAGE_SUFFIXES, IMAGE_FORMATS)
        for directory in sorted(nfs_directories or image_directories):
            components = [component for component in directory.parts if component != NFS_FRAME_DIRECTORY]
            sequence_name = "_".join(dict.fromkeys(components)) or source.name  # NfS's archives repeat the name
            paths = [source / path for path in image_paths if path.parent == directory]
            paths.sort(key=lambda path: get_natural_sort_key(path.name))
            simulate = partial(_simulate_sequence, sequence_name, config)
            estimator = SizeEstimator(len(paths), partial(estimate_sequence_bytes, paths, simulate))
            job = _Job(paths, partial(simulate, paths), estimator)
            _add_job(jobs, output_directory / f"{sequence_name}.h5", job)
        return jobs, []

    existing_paths = []
    for path in resolve_recording_paths(source):
        if has_levels(path):
            existing_paths.append(path)
            continue
        relative_path = path.relative_to(source) if source.is_dir() else Path(path.name)
        factors = config.levels or (2, 4)
        write_levels = partial(write_downsampled_levels, source_path=path, factors=factors, config=config.stream)
        estimator = SizeEstimator(path.stat().st_size, partial(estimate_recording_bytes, path, factors, config.stream))
        _add_job(jobs, output_directory / relative_path.with_suffix(".h5"), _Job([path], write_levels, estimator))
    return jobs, existing_paths


def _add_job(jobs: dict[Path, _Job], output_path: Path, job: _Job) -> None:
    if output_path in jobs:
        other_path = jobs[output_path].source_paths[0]
        raise UserError(f"{job.source_paths[0]}: and {other_path} would both become {output_path.name}. Rename one.")
    jobs[output_path] = job


def _copy_eventzoom(paths: list[Path], file: h5py.File) -> None:
    """Copy times and coordinates unchanged, including events outside the sensor."""
    create_levels(file, EVENTZOOM_SENSOR_SIZE)
    for path, factor in zip(paths, EVENTZOOM_FACTORS.values(), strict=True):
        with wrap_read_errors(path, "EventZoom's lines of t x y p"):
            for t, x, y, p in open_text(path, StreamConfig()).read_blocks():
                are_integers = (x == x.astype(np.int16)).all() and (y == y.astype(np.int16)).all()
                if not (are_integers and np.isin(p, (-1, 0, 1)).all()):
                    raise ValueError("its last three columns are not two integer coordinates and a polarity")
                append_events(file, factor, x, y, t, p > 0)


def _simulate_sequence(sequence_name: str, config: PrepareConfig, frame_paths: list[Path], file: h5py.File) -> None:
    def read_frames() -> Iterator[np.ndarray]:
        size = NFS_SENSOR_SIZE if _is_nfs_directory(frame_paths[0].parent) else None
        for path in frame_paths:
            frame = np.asarray(read_image(path, exif=True, value_range=config.value_range, range_setting="value_range"))
            size = size or (frame.shape[0], frame.shape[1])
            if min(size) < max(LEVEL_FACTORS):
                raise UserError(f"{path}: is {size[1]}×{size[0]}; the minimum is {max(LEVEL_FACTORS)} pixels per axis.")
            yield resize_image(frame, size)

    if len(frame_paths) < 2:
        raise UserError(f"{frame_paths[0]}: is the only frame in its directory. Simulation needs two or more.")
    rng = np.random.default_rng((config.seed, zlib.crc32(sequence_name.encode(errors="surrogateescape"))))
    factors = config.levels or LEVEL_FACTORS
    simulate_levels(file, read_frames(), config.rate, factors, rng, config.frame_format if config.keep_frames else None)


def _read_source_stamp(path: Path) -> str | None:
    """Return the modification stamp of a prepared file's sources, or None if the file is missing or damaged."""
    try:
        with read_hdf5(path, "prepared events") as file:
            return str(file.attrs["source"])
    except UserError:
        return None
