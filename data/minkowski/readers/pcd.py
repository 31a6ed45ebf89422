"""PCD point clouds, in the ascii, binary and binary_compressed encodings."""

import os
import struct
from io import BufferedReader, BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import ValidationError

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.minkowski.readers.table import (
    MAX_BYTES,
    MAX_POINTS,
    PointTable,
    get_record_columns,
    set_prediction_fields,
)

_MAX_HEADER_LINES = 100
_MAX_HEADER_LINE_BYTES = 2**16
_MAX_LZF_RATIO = 88  # its longest reference has 3 bytes, and stands for 264
_PACKED_COLOR_FIELDS = ("rgb", "rgba")
_COLOR_SHIFTS = {"red": 16, "green": 8, "blue": 0}


def read_pcd(path: Path) -> PointTable:
    """Return all fields, with a packed color also as red, green and blue. A copy keeps the encoding and the shape."""
    try:
        from pypcd4 import pypcd4
    except ImportError:
        raise UserError(f"{path}: PCD files need an extra. Run `pip install 'segwright[pcd]'`.") from None
    with wrap_read_errors(path, "a PCD file", KeyError, IndexError, TypeError, RuntimeError), path.open("rb") as file:
        try:
            metadata = pypcd4.MetaData.parse_header(_read_header_lines(file))
        except ValidationError as error:
            entry = error.errors()[0]
            raise ValueError(f"the entry {str(entry['loc'][0]).upper()} of its header: {entry['msg']}") from None
        if not len(metadata.fields) == len(metadata.size) == len(metadata.type) == len(metadata.count):
            raise ValueError("its header's FIELDS, SIZE, TYPE and COUNT differ in length")
        check_size(metadata.points, MAX_POINTS, "points")
        check_size(sum(metadata.count), _MAX_HEADER_LINE_BYTES, "values for each point")
        check_size(metadata.points * metadata.build_dtype().itemsize, MAX_BYTES, "bytes when unpacked")
        is_ascii = metadata.data == pypcd4.Encoding.ASCII
        if not metadata.points:
            records = np.empty(0, metadata.build_dtype())
        elif is_ascii:
            records = _read_ascii_records(file, metadata)
        elif metadata.data == pypcd4.Encoding.BINARY:
            records = _read_binary_records(file, metadata)
        else:
            # pypcd4 parses the header again by other rules, so it gets the one that has been checked.
            contents = metadata.compose_header().encode() + _read_compressed_data(file, metadata)
            records = pypcd4.PointCloud.from_fileobj(BufferedReader(BytesIO(contents))).pc_data
        if len(records) != metadata.points:
            raise ValueError(f"it has {len(records):,} points, and its header declares {metadata.points:,}")
        columns = get_record_columns(records)
        for name in _PACKED_COLOR_FIELDS:
            if name in columns and columns[name].itemsize == 4:
                packed = columns[name].view(np.uint32)
                columns |= {channel: (packed >> shift).astype(np.uint8) for channel, shift in _COLOR_SHIFTS.items()}

    def write_copy(
        output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        labeled_records = set_prediction_fields(records, field_name, values, confidence)
        labeled_metadata = _describe_records(metadata, labeled_records.dtype)
        if not is_ascii:
            pypcd4.PointCloud(labeled_metadata, labeled_records).save(output_path, metadata.data)
            return
        with output_path.open("wb") as file:
            file.write(labeled_metadata.compose_header().encode())
            np.savetxt(file, labeled_records, "%s")  # pypcd4 would round to 10 decimals

    return PointTable(columns, write_copy)


def _read_header_lines(file: BinaryIO) -> list[str]:
    lines = []
    for line in islice(iter(lambda: file.readline(_MAX_HEADER_LINE_BYTES), b""), _MAX_HEADER_LINES):
        lines.append(line.decode(errors="replace").strip())
        if line.startswith(b"DATA"):
            return lines
    raise ValueError("it has no header that ends with a line DATA")


def _count_remaining_bytes(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _read_binary_records(file: BinaryIO, metadata: Any) -> np.ndarray:
    """Return the declared points, or as many as the file has. PCL pads the end of the file."""
    dtype = metadata.build_dtype()
    records: np.ndarray = np.fromfile(file, dtype, min(metadata.points, _count_remaining_bytes(file) // dtype.itemsize))
    return records


def _read_compressed_data(file: BinaryIO, metadata: Any) -> bytes:
    """Return the two sizes and the LZF data. pypcd4 allocates both sizes before it reads."""
    sizes = file.read(8)
    if len(sizes) < 8:
        raise EOFError
    compressed_size, unpacked_size = struct.unpack("<II", sizes)
    if compressed_size > _count_remaining_bytes(file):
        raise EOFError
    expected_size = metadata.points * metadata.build_dtype().itemsize
    if not expected_size <= unpacked_size <= _MAX_LZF_RATIO * compressed_size:
        raise ValueError(
            f"its sizes contradict each other: {expected_size:,} bytes of points, {unpacked_size:,} when unpacked "
            f"and {compressed_size:,} when compressed"
        )
    return sizes + file.read(compressed_size)


@np.errstate(over="ignore")  # a color beyond float32 has no meaning
def _read_ascii_records(file: BinaryIO, metadata: Any) -> np.ndarray:
    """Parse floats as float64, since text may have more digits than its declared type, and colors as uint32."""
    declared_dtype = metadata.build_dtype()
    lines = (line for line in (line.replace(b",", b" ") for line in file) if line.strip())
    if not (first_line := next(lines, None)):  # NumPy would warn
        return np.empty(0, declared_dtype)
    dtypes = {name: declared_dtype[name] for name in declared_dtype.names}
    color_names = [name for name in dtypes if name.lower() in _PACKED_COLOR_FIELDS]
    dtypes |= {name: np.float64 for name, dtype in dtypes.items() if dtype.kind == "f" or name in color_names}
    records: np.ndarray = np.loadtxt(chain([first_line], lines), list(dtypes.items()), ndmin=1)
    for name in color_names:
        # Writers print either the packed integer or the float32 with its bits, regardless of the declared type.
        values: np.ndarray = records[name]
        if ((values == np.rint(values)) & (np.abs(values) < 2**32)).all():
            records[name] = values % 2**32
        else:
            records[name] = values.astype(np.float32).view(np.uint32)
    return records.astype(list((dtypes | dict.fromkeys(color_names, np.uint32)).items()))


def _describe_records(metadata: Any, dtype: np.dtype) -> Any:
    """Return `metadata` with the field types of `dtype`, which may have more fields at its end."""
    added_names = (dtype.names or ())[sum(metadata.count) :]
    counts = (*metadata.count, *[1] * len(added_names))
    field_dtypes = [dtype[int(index)] for index in np.cumsum([0, *counts[:-1]])]
    return metadata.derive(
        fields=(*metadata.fields, *added_names),
        count=counts,
        size=tuple(field_dtype.itemsize for field_dtype in field_dtypes),
        type=tuple(field_dtype.kind.upper() for field_dtype in field_dtypes),
    )
