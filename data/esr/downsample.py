"""Derive from a recording the events that a lower-resolution sensor would produce for the same scene."""

import zlib
from pathlib import Path

import h5py
import numpy as np

from segwright.common.errors import UserError
from segwright.common.logging import log
from segwright.data.esr.levels import append_events, compute_level_size, create_levels, has_levels
from segwright.data.esr.streams import Events, StreamConfig, open_recording
from segwright.data.esr.streams.events import Size
from segwright.data.io.hdf5 import write_hdf5


class EventDownsampler:
    """An output pixel averages factor² input pixels, so each input event is 1 / factor² of its threshold.

    It therefore fires on every factor²-th event of one polarity. Its counters start at seeded random values.
    """

    def __init__(self, sensor_size: Size, factor: int) -> None:
        self.input_size = sensor_size
        self.output_size = compute_level_size(sensor_size, factor)
        self.period = factor**2
        cell_count = 2 * self.output_size[0] * self.output_size[1]
        self.counters = np.random.RandomState(0).randint(self.period, size=cell_count)

    def downsample_chunk(self, events: Events) -> Events:
        """Return the output events of the next chunk of the stream."""
        y = events.y.astype(np.int64) * self.output_size[0] // self.input_size[0]
        x = events.x.astype(np.int64) * self.output_size[1] // self.input_size[1]
        cells = 2 * (y * self.output_size[1] + x) + events.p
        order = cells.argsort(kind="stable")
        unique_cells, starts, counts = np.unique(cells[order], return_index=True, return_counts=True)
        counter_values = np.arange(1, len(cells) + 1) + (self.counters[unique_cells] - starts).repeat(counts)
        self.counters[unique_cells] = (self.counters[unique_cells] + counts) % self.period
        fired_indices = np.sort(order[counter_values % self.period == 0])
        return Events(x, y, events.t, events.p).select(fired_indices)


def write_downsampled_levels(
    file: h5py.File, source_path: Path, factors: tuple[int, ...], config: StreamConfig
) -> None:
    """Write the recording at `source_path` to `file`, with one downsampled level for each of `factors`.

    Times become seconds since the first event, whose original time is stored in the attribute `start_us`.
    """
    recording = open_recording(source_path, config)
    if min(recording.size) < max(factors):
        raise UserError(f"{source_path}: its sensor of size {recording.size} cannot be downsampled by {max(factors)}.")
    create_levels(file, recording.size)
    downsamplers = {factor: EventDownsampler(recording.size, factor) for factor in factors if factor > 1}
    for events in recording.iterate_chunks():
        start_time = file.attrs.setdefault("start_us", events.t[0])
        levels = {factor: downsampler.downsample_chunk(events) for factor, downsampler in downsamplers.items()}
        for factor, (x, y, t, p) in {1: events, **levels}.items():
            append_events(file, factor, x, y, (t - start_time) / 1e6, p)
    if "start_us" not in file.attrs:
        raise UserError(f"{source_path}: has no events inside its sensor.")
    for note in recording.get_notes():
        log.warning(note)


def ensure_low_resolution_copy(path: Path, cache_directory: Path, scale: int, config: StreamConfig) -> Path:
    """Return `path` if it has levels. Otherwise return a cached copy with a level downsampled by `scale`."""
    if has_levels(path):
        return path
    cache_key = f"{path} {path.stat().st_size} {path.stat().st_mtime_ns} {scale} {config}"
    checksum = zlib.crc32(cache_key.encode(errors="surrogateescape"))
    cache_path = cache_directory / f"{path.name[:100]}-{checksum:08x}.h5"
    if not cache_path.exists():
        with write_hdf5(cache_path) as file:
            write_downsampled_levels(file, path, (scale,), config)
    return cache_path
