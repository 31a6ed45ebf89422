"""Point clouds in NumPy's .npy and .npz files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segwright.common.errors import check_size, wrap_read_errors
from segwright.data.minkowski.readers.table import (
    CONFIDENCE_FIELD,
    MAX_BYTES,
    PointTable,
    get_record_columns,
    name_columns,
    set_prediction_fields,
)

_POINT_KEYS = ("points", "xyz", "coord", "coords", "pos", "arr_0")
_COLOR_KEYS = ("colors", "colours", "color", "colour", "rgb")


def read_npy(path: Path, column_names: Sequence[str]) -> PointTable:
    """Return the memory-mapped fields of a structured array, or the columns of a 2D array."""
    with wrap_read_errors(path, "a NumPy array"):
        array = np.lib.format.open_memmap(path, "r")
        columns = get_record_columns(array) if array.dtype.names else name_columns(array, column_names, path)

    def write_copy(
        output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        with output_path.open("wb") as file:
            if array.dtype.names:
                np.save(file, set_prediction_fields(array, field_name, values, confidence))
            else:
                confidence_columns = [] if confidence is None else [confidence]
                np.save(file, np.column_stack([array, values.astype(array.dtype), *confidence_columns]))

    return PointTable(columns, write_copy)


def read_npz(path: Path, column_names: Sequence[str]) -> PointTable:
    """Return the columns of the point and color arrays, and every other array as one field."""
    with wrap_read_errors(path, "NumPy arrays", TypeError), np.load(path) as archive:
        check_size(sum(entry.file_size for entry in archive.zip.infolist()), MAX_BYTES, "bytes when unpacked")
        arrays: dict[str, Any] = dict(archive)
        columns: dict[str, np.ndarray] = {}
        for key, array in arrays.items():
            if key.lower() in _POINT_KEYS:
                columns = name_columns(array, column_names, path) | columns
            elif key.lower() in _COLOR_KEYS:
                columns |= dict(zip(("red", "green", "blue"), array.T, strict=False))
            else:
                columns[key.lower()] = array[:, 0] if array.shape[1:] == (1,) else array

    def write_copy(
        output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        key = next((key for key in arrays if key.lower() == field_name), field_name)
        arrays[key] = values
        if confidence is not None:
            arrays[next((key for key in arrays if key.lower() == CONFIDENCE_FIELD), CONFIDENCE_FIELD)] = confidence
        with output_path.open("wb") as file:
            np.savez(file, **arrays)

    return PointTable(columns, write_copy)
