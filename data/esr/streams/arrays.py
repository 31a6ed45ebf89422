"""Read events from NumPy files in blocks: a memory-mapped file would stay resident, and an archive cannot be mapped."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from segwright.common.errors import check_size, format_list
from segwright.data.esr.streams.columns import find_column_indices
from segwright.data.esr.streams.events import CHUNK_SIZE, Block, EventSource, Size, StreamConfig

_MAX_COLUMNS = 32
_MAX_HEADER_BYTES = 2**16
MAX_RECORD_BYTES = 1024
_SIZE_KEYS = ("sensor_resolution", "height", "width")


def open_npy(path: Path, _: StreamConfig) -> EventSource:
    """Open a .npy file that contains a structured array or a matrix."""
    return _open_table(_ArrayReader(path))


def open_npz(path: Path, _: StreamConfig) -> EventSource:
    """Open a .npz archive that contains one array for each field, or one table."""
    with zipfile.ZipFile(path) as archive:
        arrays = {name[:-4]: _ArrayReader(path, name) for name in archive.namelist() if name.endswith(".npy")}
    size_keys = [key for key in _SIZE_KEYS if key in arrays and arrays[key].shape in ((), (1,), (2,))]
    size = parse_sensor_size({key: next(arrays[key].read_values()) for key in size_keys})
    names = list(arrays)
    if indices := find_column_indices(names):
        columns = {names[index]: arrays[names[index]] for index in indices}
        get_column_length(columns)

        def read_blocks() -> Iterator[Block]:
            return zip(*(column.read_values() for column in columns.values()), strict=True)

        return EventSource(read_blocks, size, None, list(columns))
    tables = [array for array in arrays.values() if array.dtype.names or len(array.shape) == 2]
    if "events" not in arrays and len(tables) != 1:
        raise ValueError(f"it has neither arrays x, y, t and p nor exactly one table (it has {format_list(names)})")
    return _open_table(arrays.get("events") or tables[0])._replace(size=size)


def parse_sensor_size(metadata: Mapping[str, Any]) -> Size | None:
    """Return the size from the entry `sensor_resolution`, or from `height` and `width`, or None."""
    separate_lengths = [metadata[key] for key in ("height", "width") if key in metadata]
    lengths = np.ravel(metadata.get("sensor_resolution", separate_lengths))
    if len(lengths) < 2:
        return None
    height, width = lengths[:2].tolist()
    return int(height), int(width)


def get_column_length(columns: Mapping[str, Any]) -> int:
    """Return the length of `columns`. Raise ValueError unless they are numeric vectors of equal length."""
    shapes = {name: column.shape for name, column in columns.items()}
    length = int(max((shape[0] for shape in shapes.values() if shape), default=0))
    if any(shape not in ((length,), (length, 1)) for shape in shapes.values()):
        raise ValueError(f"its columns are not vectors of equal length ({shapes})")
    check_numeric([column.dtype for column in columns.values()])
    return length


def get_table_shape(shape: tuple[int, ...]) -> tuple[int, int, bool]:
    """Return a matrix's event count, its number of values per event, and whether each event is a column."""
    event_count, column_count = shape if len(shape) == 2 else (0, 0)
    is_transposed = event_count <= _MAX_COLUMNS < column_count or (event_count == 4 and column_count != 4)
    if is_transposed:
        column_count, event_count = shape
    if not 4 <= column_count <= _MAX_COLUMNS:
        raise ValueError(f"its shape is {shape}; expected one row of t, x, y and p for each event")
    return event_count, column_count, is_transposed


def check_numeric(dtypes: list[np.dtype]) -> None:
    """Raise ValueError unless each of `dtypes` is a boolean, an integer or a float."""
    for dtype in dtypes:
        if dtype.kind not in "biuf":
            raise ValueError(f"it has a column of dtype {dtype}; expected numbers")


class _ArrayReader:
    """A .npy file, or a member of a .npz archive."""

    def __init__(self, path: Path, member_name: str = "") -> None:
        self.path = path
        self.member_name = member_name
        with self._open_file() as file:
            header = BytesIO(file.read(_MAX_HEADER_BYTES))  # NumPy would allocate the length that the header declares
        is_version_1 = np.lib.format.read_magic(header) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        try:
            self.shape, self.is_column_major, self.dtype = read_header(header)
        except (TokenError, SyntaxError):
            raise ValueError("its header is damaged") from None
        if any(length < 0 for length in self.shape):
            raise ValueError(f"its header declares the shape {self.shape}")
        self.data_offset = header.tell()

    def _open_file(self) -> Any:
        if not self.member_name:
            return self.path.open("rb")
        with zipfile.ZipFile(self.path) as archive:  # the open member keeps the file open
            return archive.open(self.member_name)

    def read_values(
        self, start: int = 0, count: int | None = None, chunk_size: int = CHUNK_SIZE
    ) -> Iterator[np.ndarray]:
        """Yield `count` values in storage order. `np.frombuffer` rejects object arrays, so no pickle is loaded."""
        check_size(self.dtype.itemsize, MAX_RECORD_BYTES, "bytes for each event")
        count = math.prod(self.shape) if count is None else count
        with self._open_file() as file:
            file.seek(self.data_offset + start * self.dtype.itemsize)
            for offset in range(0, count, chunk_size):
                byte_count = min(chunk_size, count - offset) * self.dtype.itemsize
                buffer = file.read(byte_count)
                if len(buffer) < byte_count:
                    raise EOFError
                yield np.frombuffer(buffer, self.dtype)


def _open_table(array: _ArrayReader) -> EventSource:
    """Open a structured array, or a matrix with one event in each row or in each column."""
    if names := array.dtype.names:
        check_numeric([array.dtype[names[index]] for index in find_column_indices(names) or range(len(names))])

        def read_records() -> Iterator[Block]:
            for records in array.read_values():
                yield [records[name] for name in names]

        return EventSource(read_records, column_names=list(names))

    check_numeric([array.dtype])
    event_count, column_count, is_transposed = get_table_shape(array.shape)
    is_column_major = array.is_column_major != is_transposed

    def read_blocks() -> Iterator[Block]:
        if is_column_major:
            columns = [array.read_values(index * event_count, event_count) for index in range(column_count)]
            return zip(*columns, strict=True)
        chunks = array.read_values(chunk_size=CHUNK_SIZE * column_count)
        return (list(chunk.reshape(-1, column_count).T) for chunk in chunks)

    return EventSource(read_blocks, column_names=[""] * column_count)
