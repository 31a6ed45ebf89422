"""Estimate the disk space that `segwright prepare esr` needs, from a sample of its sources."""

import io
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from rich.filesize import decimal

from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.logging import log
from segwright.data.esr.levels import COLUMN_DTYPES, FRAME_GROUP, LEVEL_FACTORS, get_level_name
from segwright.data.esr.streams import StreamConfig, open_recording
from segwright.data.esr.streams.text import open_text
from segwright.data.io.hdf5 import CHUNK_BYTES

MAX_SAMPLED_FILES = 8
FILES_PER_SAMPLE = 10  # the estimate reads at most one file in this many, rounded up
SAMPLED_FRAME_COUNT = 12


class SizeEstimator(NamedTuple):
    """Estimates the size of one prepared file."""

    weight: int  # proportional to the size, and cheap to get: the number of frames, or the bytes of a recording
    estimate_bytes: Callable[[], float]


def log_expected_size(estimators: Sequence[SizeEstimator], directory: Path) -> None:
    """Log the expected size of the files that will be written to `directory`, and warn if they may not fit."""
    sample_count = min(math.ceil(len(estimators) / FILES_PER_SAMPLE), MAX_SAMPLED_FILES)
    by_weight = sorted(estimators, key=lambda estimator: estimator.weight)
    sampled_bytes = 0.0
    sampled_weight = 0
    for index in range(sample_count):
        estimator = by_weight[int((index + 0.5) * len(by_weight) / sample_count)]
        with suppress(UserError):  # the file's own job reports it
            sampled_bytes += estimator.estimate_bytes()
            sampled_weight += estimator.weight
    if not sampled_weight:
        return
    expected_bytes = round(sampled_bytes / sampled_weight * sum(estimator.weight for estimator in estimators))
    free_bytes = shutil.disk_usage(directory).free
    log.info(
        f"Expected size: about {decimal(expected_bytes)} in {len(estimators):,} files. {decimal(free_bytes)} are free."
    )
    if expected_bytes > free_bytes:
        log.warning(f"{directory}: may run out of space. Set fewer levels, or for frames frame_format=jpeg.")


def estimate_recording_bytes(path: Path, factors: Iterable[int], config: StreamConfig) -> float:
    """Return the size of a recording with its downsampled levels."""
    event_count = sum(len(events.t) for events in open_recording(path, config).iterate_chunks())
    return sum(_compute_level_bytes(event_count / factor**2) for factor in {1, *factors})


def estimate_text_bytes(paths: Iterable[Path]) -> float:
    """Return the size of a file that has one level for each of the text files `paths`."""
    total_bytes = 0
    for path in paths:
        with wrap_read_errors(path, "lines of t x y p"):
            event_count = sum(len(block[0]) for block in open_text(path, StreamConfig()).read_blocks())
        total_bytes += _compute_level_bytes(event_count)
    return total_bytes


def estimate_sequence_bytes(frame_paths: list[Path], simulate: Callable[[list[Path], h5py.File], None]) -> float:
    """Return the size of a simulated sequence, extrapolated from its central frames, which `simulate` writes."""
    start = max(len(frame_paths) - SAMPLED_FRAME_COUNT, 0) // 2
    sampled_paths = frame_paths[start : start + SAMPLED_FRAME_COUNT]
    with h5py.File(io.BytesIO(), "w") as file:
        simulate(sampled_paths, file)
        frame_bytes = sum(frame.id.get_storage_size() for frame in file.get(FRAME_GROUP, {}).values())
        level_times = [file[f"{get_level_name(factor)}_events/ts"][:] for factor in LEVEL_FACTORS]
    total_bytes = float(frame_bytes * len(frame_paths) / len(sampled_paths))
    for times in filter(len, level_times):
        # Pixels start a full threshold away from firing, so only the second half of the sample has the steady rate.
        steady_count = 2 * np.count_nonzero(times > times[-1] / 2)
        unsampled_ratio = (len(frame_paths) - len(sampled_paths)) / (len(sampled_paths) - 1)
        total_bytes += _compute_level_bytes(len(times) + steady_count * unsampled_ratio)
    return total_bytes


def _compute_level_bytes(event_count: float) -> int:
    """HDF5 allocates each column in whole chunks."""
    column_sizes = (event_count * np.dtype(dtype).itemsize for dtype in COLUMN_DTYPES.values())
    return sum(math.ceil(size / CHUNK_BYTES) * CHUNK_BYTES for size in column_sizes)
