"""Read and write the upstream HDF5 layout, which stores one scene at several resolutions (levels), with frames."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import cv2
import h5py
import numpy as np

from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.data.esr.streams.events import MAX_SENSOR_LENGTH, Size
from segwright.data.esr.streams.hdf5 import find_level_factors
from segwright.data.esr.streams.precision import get_dtype_step
from segwright.data.io.hdf5 import HDF5_EXCEPTIONS, append_rows, read_hdf5

FORMAT_NAME = "an HDF5 file of event levels"
FRAME_GROUP = "ori_images"
LEVEL_FACTORS = (1, 2, 4, 8, 16)
COLUMN_DTYPES = {"xs": np.int16, "ys": np.int16, "ts": np.float64, "ps": np.float64}
TIME_CHUNK_SIZE = 1 << 20  # timestamps in memory at once
MIN_TIME_STEP_COUNT = 256  # distinct times that the dtype must be able to represent within a recording
JPEG_QUALITY = 90

FrameFormat = Literal["gzip", "jpeg"]


def get_level_name(factor: int) -> str:
    """Return the name of the level that is downsampled by `factor`."""
    return "ori" if factor == 1 else f"down{factor}"


def compute_level_size(sensor_size: Size, factor: float) -> Size:
    """Return the size of a sensor that is downsampled by `factor`."""
    return round(sensor_size[0] / factor), round(sensor_size[1] / factor)


def has_levels(path: Path) -> bool:
    """Return whether `path` is an HDF5 file with at least one non-empty level."""
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return False
    with read_hdf5(path, "HDF5 events") as file:
        return bool(find_level_factors(file))


class EventLevel:
    """The events of one level, read from the file on demand."""

    def __init__(self, path: Path, name: str, size: Size) -> None:
        self.path = path
        self.name = name
        self.size = size
        self._modification_time = path.stat().st_mtime_ns
        with wrap_read_errors(path, FORMAT_NAME, *HDF5_EXCEPTIONS):
            shapes = [column.shape for column in self._get_columns().values()]
            if len(set(shapes)) > 1 or len(shapes[0]) != 1:
                raise ValueError(f"the columns of level {name} are not vectors of equal length ({shapes})")
            self.event_count: int = shapes[0][0]
            self._check_time_resolution()

    def read_columns(self, start: int, end: int, *names: str) -> list[np.ndarray]:
        """Return rows `start` to `end` of the named columns: "xs", "ys", "ts" or "ps"."""
        with wrap_read_errors(self.path, FORMAT_NAME, *HDF5_EXCEPTIONS):
            columns = self._get_columns()
            return [columns[name][start:end] for name in names]

    def read_times(self, indices: np.ndarray) -> np.ndarray:
        """Return the timestamps at ascending event `indices`."""
        selected_times = []
        for offset, times in self._iterate_times():
            start, end = indices.searchsorted([offset, offset + len(times)])
            selected_times.append(times[indices[start:end] - offset])
        return np.concatenate(selected_times)

    def search_times(self, query_times: np.ndarray) -> np.ndarray:
        """Return the event indices of the upstream binary search, which stops at the first equal time it probes."""
        left = np.zeros(len(query_times), np.int64)
        right = np.zeros(len(query_times), np.int64)
        for _, times in self._iterate_times():
            left += times.searchsorted(query_times, "left")
            right += times.searchsorted(query_times, "right")
        low = np.zeros_like(left)
        high = np.full_like(left, self.event_count - 1)
        for _ in range(self.event_count.bit_length()):
            probe = (low + high) // 2
            low = np.where(probe < left, probe + 1, low)
            high = np.where(probe >= right, probe - 1, high)
        return np.where(left < right, (low + high) // 2, left)

    def _iterate_times(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the offset and the timestamps of each chunk, after checking that they ascend."""
        last_time = -np.inf
        for offset in range(0, self.event_count, TIME_CHUNK_SIZE):
            (times,) = self.read_columns(offset, offset + TIME_CHUNK_SIZE, "ts")
            if not (times[0] >= last_time and (times[1:] >= times[:-1]).all() and np.isfinite(times[[0, -1]]).all()):
                raise UserError(f"{self.path}: the times of level {self.name} do not ascend. Sort its events by time.")
            last_time = times[-1]
            yield offset, times

    def _check_time_resolution(self) -> None:
        """Levels are aligned by time. The layout has no time unit, so the step is compared with the duration."""
        times = self._get_columns()["ts"]
        if times.dtype.kind != "f" or self.event_count < MIN_TIME_STEP_COUNT:
            return
        step = get_dtype_step(times.dtype, abs(float(times[-1])))
        duration = float(times[-1]) - float(times[0])
        if times.dtype.itemsize < 8 and 0 <= duration < MIN_TIME_STEP_COUNT * step:
            raise UserError(
                f"{self.path}: the times of level {self.name} are stored as {times.dtype.name}, which has steps of"
                f" {step:g} at {times[-1]:.6g}, and they span only {duration:g}. Export them again as float64."
            )

    def _get_columns(self) -> dict[str, Any]:
        return _open_columns(self.path, self.name, self._modification_time, os.getpid())


@lru_cache(maxsize=64)
def _open_columns(path: Path, level_name: str, *_cache_key: int) -> dict[str, Any]:
    """Cached for each process and file version, because opening a file takes longer than reading a sequence."""
    group = h5py.File(path, "r", locking=False)[f"{level_name}_events"]
    return {name: group[name] for name in COLUMN_DTYPES}


def open_levels(
    path: Path, requested_level: str | None, scale: int, *, with_target: bool
) -> tuple[EventLevel, EventLevel | None, Size]:
    """Open the input level of a file, and the level that is `scale` times finer.

    Args:
        path: A file in the upstream layout.
        requested_level: The name of the input level. If None, the finest usable level.
        scale: The ratio of output size to input size.
        with_target: Whether the finer level is required.

    Returns:
        The input level, the target level (None unless `with_target`), and the output size.
    """
    with read_hdf5(path, FORMAT_NAME) as file:
        height, width = map(int, file.attrs["sensor_resolution"])
        if not (0 < height <= MAX_SENSOR_LENGTH and 0 < width <= MAX_SENSOR_LENGTH):
            raise ValueError(f"its sensor is {width}×{height}; each axis must be 1 to {MAX_SENSOR_LENGTH} pixels")
        factors = find_level_factors(file)
    candidates = [
        name
        for name, factor in factors.items()
        if not with_target or ("real" not in name and _get_target_level_name(factor, scale) in factors)
    ]
    if requested_level not in candidates and (requested_level or not candidates):
        if requested_level and requested_level not in factors:
            cause = f"no level {requested_level}"
        else:
            cause = f"no level {scale} times finer than {requested_level or 'another'}"
        raise UserError(
            f"{path}: has {cause}; its levels are {format_list(list(factors))}."
            " Set data.level, data.scale or data.truth."
        )
    name = requested_level or min(candidates, key=factors.__getitem__)
    input_level = EventLevel(path, name, compute_level_size((height, width), factors[name]))
    output_size = compute_level_size((height, width), factors[name] / scale)
    if with_target:
        return input_level, EventLevel(path, _get_target_level_name(factors[name], scale), output_size), output_size
    if "real" not in name:
        output_size = scale * input_level.size[0], scale * input_level.size[1]
    return input_level, None, output_size


def read_frame_times(path: Path) -> np.ndarray:
    """Return the timestamps of the file's frames. The array is empty if it has none."""
    with read_hdf5(path, FORMAT_NAME) as file:
        frames = sorted(file.get(FRAME_GROUP, {}).items())
        return np.array([frame.attrs["timestamp"] for _, frame in frames], np.float64)


def read_frame(path: Path, index: int, size: Size) -> np.ndarray:
    """Return frame `index` as uint8 RGB of shape (*size, 3)."""
    with read_hdf5(path, FORMAT_NAME) as file:
        stored_frame = file[f"{FRAME_GROUP}/image{index:09d}"][()]
        if stored_frame.ndim == 1:
            stored_frame = cv2.imdecode(stored_frame, cv2.IMREAD_COLOR)
            if stored_frame is None:
                raise ValueError(f"frame {index} is not a JPEG image")
        frame = cv2.resize(stored_frame.astype(np.uint8), size[::-1], interpolation=cv2.INTER_CUBIC)
        return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(frame)[..., 2::-1], (*size, 3)))


def write_frame(file: h5py.File, index: int, frame: np.ndarray, time: float, frame_format: FrameFormat) -> None:
    """Store a uint8 RGB `frame`. With "gzip" it is a BGR array for any HDF5 reader, and with "jpeg" a byte vector."""
    name = f"{FRAME_GROUP}/image{index:09d}"
    bgr_frame = cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)
    if frame_format == "jpeg":
        _, encoded = cv2.imencode(".jpg", bgr_frame, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        dataset = file.create_dataset(name, data=encoded.ravel())
    else:  # higher levels take 40 % longer, and save 3 %
        dataset = file.create_dataset(name, data=bgr_frame, chunks=frame.shape, compression="gzip", compression_opts=1)
    dataset.attrs["timestamp"] = time


def create_levels(file: h5py.File, sensor_size: Size) -> None:
    """Store `sensor_size`, and create every level without events."""
    file.attrs["sensor_resolution"] = sensor_size
    for factor in LEVEL_FACTORS:
        append_events(file, factor, *np.zeros((4, 0)))


def append_events(
    file: h5py.File, factor: int, x: np.ndarray, y: np.ndarray, t: np.ndarray, is_positive: np.ndarray
) -> None:
    """Append events to the level that is downsampled by `factor`."""
    group = file.require_group(f"{get_level_name(factor)}_events")
    for (name, dtype), values in zip(COLUMN_DTYPES.items(), (x, y, t, np.where(is_positive, 1, -1)), strict=True):
        append_rows(group, name, values.astype(dtype))


def _get_target_level_name(input_factor: int, scale: int) -> str:
    return "" if input_factor % scale else get_level_name(input_factor // scale)
