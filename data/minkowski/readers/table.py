"""The format-independent view of a point cloud file: named columns, and a writer for a labeled copy."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from segwright.common.errors import UserError
from segwright.common.logging import log
from segwright.data.minkowski.coordinates import CoordinateStorage

CONFIDENCE_FIELD = "confidence"
MAX_POINTS = 200_000_000
MAX_BYTES = 16_000_000_000  # of a text file, and of arrays that cannot be memory-mapped
_DEFAULT_COLUMNS = {3: "x y z", 4: "x y z label", 6: "x y z red green blue", 7: "x y z red green blue label"}


class CopyWriter(Protocol):
    def __call__(
        self, output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None, /
    ) -> None:
        """Write a copy in which `field_name` has the labels `values`, and `CONFIDENCE_FIELD` has `confidence`."""


class PointTable(NamedTuple):
    columns: Mapping[str, Any]  # lowercase field name → one value per point
    write_copy: CopyWriter
    storage: CoordinateStorage = CoordinateStorage()
    faces: np.ndarray | None = None  # the vertex indices of a mesh: (F, 3), or (F,) arrays of any length


def name_columns(rows: np.ndarray, column_names: Sequence[str], path: Path) -> dict[str, np.ndarray]:
    """Split a 2D array into named columns.

    Args:
        rows: Array of shape (N, C).
        column_names: C names, or C + 1 including `label`, which a file to predict may lack. If empty, the default
            names for C apply; where there are none, only x, y and z are returned.
        path: The file, for error messages.

    Returns:
        Lowercase name → view of shape (N,).
    """
    if rows.ndim != 2 or rows.shape[1] < 3 or rows.shape[1] > max(len(rows), 32):
        raise ValueError(f"expected shape (point count, 3 or more) with x, y, z in each row, got {rows.shape}")
    return dict(zip(resolve_column_names(column_names, rows.shape[1], path), rows.T, strict=False))


def resolve_column_names(column_names: Sequence[str], column_count: int, path: Path) -> list[str]:
    """Return the lowercase names of the first columns of a table without a header. See `name_columns`."""
    if len(column_names) == column_count + 1:
        column_names = [name for name in column_names if name.lower() != "label"]
    if column_names and len(column_names) != column_count:
        raise UserError(
            f"{path}: expected {len(column_names)} columns ({' '.join(column_names)}), got {column_count}. "
            "Name them in data.columns."
        )
    return [name.lower() for name in column_names or _get_default_column_names(column_count)]


@cache  # logs the warning once per column count
def _get_default_column_names(column_count: int) -> list[str]:
    names = _DEFAULT_COLUMNS.get(column_count, "x y z")
    if column_count > 3:
        log.warning(
            f"tables of {column_count} unnamed columns are read as `{names}`. If that is wrong, set data.columns."
        )
    return names.split()


def get_record_columns(records: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of a structured array by lowercase name."""
    return {name.lower(): records[name] for name in records.dtype.names or ()}


def set_prediction_fields(
    records: np.ndarray, field_name: str, labels: np.ndarray, confidence: np.ndarray | None
) -> np.ndarray:
    """Return a copy of `records` with `labels` in the field whose lowercase name is `field_name`, and any `confidence`.

    An existing field keeps its position, and its dtype if that can represent the values. Otherwise the dtype is int32
    for `labels` and float32 for `confidence`.
    """
    dtypes = {name: records.dtype[name] for name in records.dtype.names or ()}
    fields: dict[str, tuple[np.ndarray, np.dtype]] = {field_name: (labels, np.dtype(np.int32))}
    if confidence is not None:
        fields[CONFIDENCE_FIELD] = (confidence, np.dtype(np.float32))
    new_values = {}
    for lowercase_name, (values, default_dtype) in fields.items():
        name = next((name for name in dtypes if name.lower() == lowercase_name), lowercase_name)
        if name not in dtypes or (values.astype(dtypes[name]) != values).any():
            dtypes[name] = default_dtype
        new_values[name] = values
    result = np.empty(len(records), list(dtypes.items()))
    for name in dtypes:
        result[name] = new_values[name] if name in new_values else records[name]
    return result
