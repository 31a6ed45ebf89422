"""LAS and LAZ point clouds."""

import multiprocessing
import os
import re
import shutil
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.minkowski import cloud as clouds
from segwright.data.minkowski.readers.table import CONFIDENCE_FIELD, MAX_POINTS, PointTable

LAS_SUFFIXES = (".las", ".laz")
MAX_STREAMED_POINTS = 4_000_000_000
# Byte offsets in the public header block
_MINOR_VERSION_OFFSET = 25
_VLR_COUNT_OFFSET = 100
_WAVEFORM_POINTER_OFFSET = 227  # since LAS 1.3
_EVLR_COUNT_OFFSET = 243  # since LAS 1.4
_VLR_HEADER_SIZE = 54
_WAVEFORM_RECORD = ("LASF_Spec", 65535)  # user id and record id


def read_las(path: Path) -> PointTable:
    """Return all point dimensions, with scaled coordinates as x, y and z."""
    (table,) = iterate_las_tables(path, None)
    return table


def iterate_las_tables(path: Path, chunk_size: int | None) -> Iterator[PointTable]:
    """Yield the table of `read_las` in parts of `chunk_size` rows, or in one. `write_copy` copies the whole file."""
    header = _read_header(path)
    from segwright.data.minkowski.readers.crs import read_las_storage

    storage = read_las_storage(header)
    for points in _iterate_records(path, chunk_size):
        columns = {name: points[dimension_name] for name, dimension_name in _get_dimension_names(header).items()}
        yield PointTable(columns, partial(write_las_copy, path), storage)


def write_las_copy(
    path: Path, output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
) -> None:
    """Copy the file at `path` chunk by chunk. See `CopyWriter`."""
    header = _read_header(path)
    import laspy

    original_descriptors = [item for record in header.vlrs.get("ExtraBytesVlr") for item in record.extra_bytes_structs]
    dimension_names = _get_dimension_names(header)
    dimension_name = dimension_names.get(field_name, field_name)
    if field_name in dimension_names:
        dimension = header.point_format.dimension_by_name(dimension_name)
        if not (dimension.is_standard or dimension.min <= values.min() <= values.max() <= dimension.max):
            header.remove_extra_dim(dimension_name)
    if dimension_name not in header.point_format.dimension_names:
        header.add_extra_dim(laspy.ExtraBytesParams(dimension_name, np.int32))
    new_columns = {dimension_name: values}
    if confidence is not None:
        if CONFIDENCE_FIELD in dimension_names:
            header.remove_extra_dim(dimension_names[CONFIDENCE_FIELD])
        header.add_extra_dim(laspy.ExtraBytesParams(CONFIDENCE_FIELD, np.float32))
        new_columns[CONFIDENCE_FIELD] = confidence
    for records in (header.vlrs, header.evlrs or []):  # laspy cannot write the index of a COPC file
        records[:] = [record for record in records if record.user_id != "copc"]
    if header.version.minor == 0:  # laspy cannot write LAS 1.0, whose layout is that of 1.1
        header.version = laspy.header.Version(1, 1)
    with _open_las_writer(output_path, header) as writer:
        start = 0
        for points in _iterate_records(path, clouds.CHUNK_SIZE):
            new_points = laspy.ScaleAwarePointRecord.zeros(len(points), header=header)
            for name in set(new_points.array.dtype.names) - set(new_columns):
                new_points.array[name] = points.array[name]
            for name, column in new_columns.items():
                new_points[name] = column[start : start + len(points)]
            writer.write_points(new_points)
            start += len(points)
        _restore_descriptors(writer.header, original_descriptors, new_columns)
        if header.evlrs:
            _write_evlrs(writer, header.evlrs)
    if header.version.minor == 3 and header.global_encoding.waveform_data_packets_internal:
        _append_waveforms(path, output_path, header.start_of_waveform_data_packet_record)


@contextmanager
def _open_las_writer(path: Path, header: Any) -> Iterator[Any]:
    """Yield a `laspy.LasWriter`. A failed write raises `OSError`, also within the LAZ compressor."""
    import laspy
    import lazrs

    is_compressed = path.suffix.lower() == ".laz"
    # laspy's own extra installs lazrs 0.8.
    if is_compressed and header.point_format.id in (9, 10) and re.match(r"0\.[0-8]\.", version("lazrs")):
        raise UserError(
            f"{path}: lazrs {version('lazrs')} can corrupt the waveform fields of point format "
            f"{header.point_format.id}. Run `pip install 'lazrs>=0.9'`."
        )
    try:
        with (
            path.open("w+b") as file,
            # With "ignore", laspy copies the non-ASCII bytes of the header's strings instead of raising an exception.
            laspy.LasWriter(file, header, do_compress=is_compressed, closefd=False, encoding_errors="ignore") as writer,
        ):
            yield writer
    except lazrs.LazrsError as error:
        raise OSError(str(error)) from error


def _restore_descriptors(header: Any, original_descriptors: list[Any], changed_names: Collection[str]) -> None:
    """Restore the descriptors of the unchanged extra fields: laspy drops their no-data values when a field is added."""
    originals = {item.name: item for item in original_descriptors if item.format_name() not in changed_names}
    for record in header.vlrs.get("ExtraBytesVlr"):
        record.extra_bytes_structs = [originals.get(item.name, item) for item in record.extra_bytes_structs]


def _write_evlrs(writer: Any, records: Any) -> None:
    """Write `records` with the waveform data first, so that the header's pointer to it is known."""
    import laspy

    for index, record in enumerate(records):
        if isinstance(record.description, bytes):  # `write_evlrs` accepts only ASCII
            description = record.description.decode("ascii", "ignore")
            records[index] = laspy.VLR(record.user_id, record.record_id, description, record.record_data_bytes())
    records.sort(key=lambda record: (record.user_id, record.record_id) != _WAVEFORM_RECORD)
    writer.write_evlrs(records)
    if (records[0].user_id, records[0].record_id) == _WAVEFORM_RECORD:
        writer.header.start_of_waveform_data_packet_record = writer.header.start_of_first_evlr


def _append_waveforms(path: Path, output_path: Path, offset: int) -> None:
    """Copy the waveform record at byte `offset` of a LAS 1.3 file, which laspy does not read, if `offset` is not 0."""
    if not offset:
        return
    with path.open("rb") as source, output_path.open("r+b") as destination:
        destination.seek(_WAVEFORM_POINTER_OFFSET)
        destination.write(struct.pack("<Q", output_path.stat().st_size))
        destination.seek(0, os.SEEK_END)
        source.seek(min(offset, path.stat().st_size))
        shutil.copyfileobj(source, destination)


def read_las_point_count(path: Path) -> int:
    """Return the point count that the header states."""
    return int(_read_header(path).point_count)


def read_las_field_limits(path: Path) -> dict[str, float]:
    """Return the largest value of each field by lowercase name. A copy widens an extra field, so that has no limit."""
    dimensions = _read_header(path).point_format.dimensions
    return {dimension.name.lower(): dimension.max if dimension.is_standard else np.inf for dimension in dimensions}


def _read_header(path: Path) -> Any:
    with _open_las(path) as reader:
        return reader.header


def _get_dimension_names(header: Any) -> dict[str, str]:
    """Return laspy's name for each lowercase name."""
    return {name.lower(): name for name in header.point_format.dimension_names} | {axis: axis for axis in "xyz"}


def _iterate_records(path: Path, chunk_size: int | None) -> Iterator[Any]:
    """Yield at least one `laspy.ScaleAwarePointRecord`, each of at most `chunk_size` points."""
    with _open_las(path) as reader:
        point_count = reader.header.point_count
        check_size(point_count, MAX_STREAMED_POINTS if chunk_size else MAX_POINTS, "points")
        chunk_size = chunk_size or MAX_POINTS
        for start in range(0, max(point_count, 1), chunk_size):
            points = reader.read_points(chunk_size)
            if len(points) < min(chunk_size, point_count - start):
                raise ValueError(f"it ends after {start + len(points):,} of its {point_count:,} points")
            yield points


@contextmanager
def _open_las(path: Path) -> Iterator[Any]:
    """Yield a `laspy.LasReader`, and convert the read errors of the block to `UserError`."""
    try:
        import laspy
        import lazrs
        import pyproj  # noqa: F401 (imported by `crs`)
    except ImportError:
        raise UserError(f"{path}: LAS and LAZ files need an extra. Run `pip install 'segwright[las]'`.") from None
    with wrap_read_errors(path, "a LAS file", laspy.LaspyException, lazrs.LazrsError):
        _check_record_count(path)
        # A forked loader worker would wait forever for the threads of its parent's parallel decompressor.
        backend = laspy.LazBackend.Lazrs if multiprocessing.parent_process() else None
        with laspy.open(path, laz_backend=backend) as reader:
            yield reader


def _check_record_count(path: Path) -> None:
    """Reject more variable-length records than the file can contain, since laspy would read past its end."""
    with path.open("rb") as file:
        header = file.read(_EVLR_COUNT_OFFSET + 4)
    if header[:4] != b"LASF":
        return
    record_count = struct.unpack_from("<I", header, _VLR_COUNT_OFFSET)[0]
    if header[_MINOR_VERSION_OFFSET] > 3:
        record_count += struct.unpack_from("<I", header, _EVLR_COUNT_OFFSET)[0]
    check_size(record_count, path.stat().st_size // _VLR_HEADER_SIZE, "records in its header")
