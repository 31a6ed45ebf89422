"""Read HDF5 events that are one dataset: a matrix as v2e and MVSEC write it, or a vector of records."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from segwright.common.errors import check_size
from segwright.data.esr.streams.arrays import MAX_RECORD_BYTES, check_numeric, get_table_shape
from segwright.data.esr.streams.columns import find_column_indices, infer_column_indices
from segwright.data.esr.streams.events import CHUNK_SIZE, Block, EventSource, Size, StreamConfig

_MVSEC_DATASET = re.compile(r"/davis/(?:left|right)/events")
_MVSEC_SENSOR_SIZE = 260, 346
_V2E_DATASETS = ("/events", "/event")  # the second is from its early versions
_FRAME_DATASETS = ("image_raw", "frame")  # of MVSEC and of v2e


def is_event_table(dataset: h5py.Dataset) -> bool:
    """Return whether `dataset` has records of x, y, t and p, or is a matrix that is named like events."""
    if dataset.dtype.names:
        return dataset.ndim == 1 and find_column_indices(dataset.dtype.names) is not None
    return bool(dataset.ndim == 2 and dataset.name.lower().rstrip("s").endswith("event"))


def check_stored_values(node: h5py.HLObject) -> None:
    """Raise ValueError unless `node` is a dataset whose values have all been written.

    HDF5 returns zeros for the others, so a file of a few kilobytes could declare any number of events.
    """
    if not isinstance(node, h5py.Dataset) or node.shape is None:
        raise ValueError(f"{node.name} is not an array")
    check_size(node.dtype.itemsize, MAX_RECORD_BYTES, "bytes for each event")
    if node.chunks:
        chunk_counts = (math.ceil(length / step) for length, step in zip(node.shape, node.chunks, strict=True))
        is_complete = node.id.get_num_chunks() >= math.prod(chunk_counts)
    else:
        is_complete = node.is_virtual or node.id.get_storage_size() >= node.nbytes
    if not is_complete:
        raise ValueError(f"{node.name} declares the shape {node.shape}, but not all of its values were written")


def open_table(path: Path, dataset: h5py.Dataset, config: StreamConfig) -> EventSource:
    """Return the source of `dataset`, with the columns, time unit and size that its producer's layout implies."""
    dataset_name = dataset.name
    field_names = dataset.dtype.names
    if field_names:
        names = [field_names[index] for index in find_column_indices(field_names) or range(len(field_names))]
        check_numeric([dataset.dtype[name] for name in names])
        event_count = len(dataset)
        is_transposed = False
    else:
        check_numeric([dataset.dtype])
        event_count, column_count, is_transposed = get_table_shape(dataset.shape)
        names = [""] * column_count

    def read_blocks() -> Iterator[Block]:
        with h5py.File(path, locking=False) as file:
            table = file[dataset_name]
            for start in range(0, event_count, CHUNK_SIZE):
                rows = slice(start, start + CHUNK_SIZE)
                if field_names:
                    records = table[rows]
                    yield [records[name] for name in names]
                else:
                    yield list(table[:, rows] if is_transposed else table[rows].T)

    source = EventSource(read_blocks, column_names=names)
    if names != [""] * 4 or is_transposed:
        return source
    if _MVSEC_DATASET.fullmatch(dataset_name) and dataset.dtype.kind == "f":
        default_size = None if config.width or config.height else _MVSEC_SENSOR_SIZE
        size = _find_frame_size(dataset.parent) or default_size
        return source._replace(size=size, time_unit="s", column_names=["x", "y", "t", "p"])
    if dataset_name in _V2E_DATASETS and dataset.dtype == "uint32" and _starts_with_times(dataset):
        # Another program may write such a dataset too, so settings take precedence.
        source = source._replace(size=_find_frame_size(dataset.parent))
        if not config.columns:
            source = source._replace(column_names=["t", "x", "y", "p"])
        if not (config.columns or config.time_unit):
            note = "it is read as v2e's t,x,y,p in microseconds. Otherwise set stream.columns and stream.time_unit."
            source = source._replace(time_unit="us", notes=[note])
    return source


def _starts_with_times(dataset: h5py.Dataset) -> bool:
    """Return whether the first rows fit the order t, x, y, p."""
    block = list(dataset[:CHUNK_SIZE].T)
    is_sorted = (block[0][1:] >= block[0][:-1]).all() and (block[3] <= 1).all()
    return infer_column_indices([""] * 4, block) in ([1, 2, 0, 3], *([None] if is_sorted else []))


def _find_frame_size(group: h5py.Group) -> Size | None:
    """Return the size of the frames (N, H, W) that are stored beside the events, or None."""
    for name in _FRAME_DATASETS:
        frames = group.get(name)
        if isinstance(frames, h5py.Dataset) and frames.ndim == 3:
            return frames.shape[1], frames.shape[2]
    return None
