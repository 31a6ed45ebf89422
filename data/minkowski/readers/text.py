"""Text point clouds: one point in each row of a table."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from segwright.common.errors import UserError, check_size, format_list, wrap_read_errors
from segwright.data.io.table_layout import Column
from segwright.data.io.text_table import TextTable, get_unit_factor, is_text_table
from segwright.data.io.units import ANGLE_UNITS, LENGTH_UNITS
from segwright.data.minkowski.coordinates import CoordinateStorage
from segwright.data.minkowski.readers.table import (
    CONFIDENCE_FIELD,
    MAX_BYTES,
    MAX_POINTS,
    PointTable,
    resolve_column_names,
)

_AXES = ("x", "y", "z")
_KNOWN_NAMES = re.compile(
    r"[xyzrgbl]|n[xyz]|(?:diffuse_)?(?:red|green|blue)|(?:scalar_)?(?:labels?|class|classification|intensity)"
)
_PTS_COLUMNS = {4: "x y z intensity", 7: "x y z intensity red green blue"}
_MAX_UNNAMED_COLUMNS = 32  # with more columns than rows, each row is probably one axis
_MIN_INDEX_LENGTH = 8  # fewer consecutive integers may be coordinates


def read_text(path: Path, column_names: Sequence[str]) -> PointTable:
    """Return the columns, named by the header or else by `column_names`. A copy keeps the text of other fields.

    Coordinates stay in the unit that the header states. If the axes differ, all are converted to the unit of x.
    """
    with wrap_read_errors(path, "a text point cloud"):
        check_size(path.stat().st_size, MAX_BYTES, "bytes")
        table = TextTable(path, _KNOWN_NAMES, allow_row_counts=True)
        columns = _name_columns(table, column_names) if table.has_rows else {}
        units = _get_axis_units([columns[axis] for axis in _AXES if axis in columns])
        fields = _read_fields(table, columns) if table.has_rows else dict.fromkeys(_AXES, np.empty(0))
        for axis, unit in zip(_AXES, units, strict=False):
            if unit != units[0]:
                fields[axis] *= unit / units[0]

    def write_copy(
        output_path: Path, field_name: str, labels: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        if confidence is None:
            table.write_copy(output_path, _select_output_column(columns, field_name), map(str, labels))
            return
        with TemporaryDirectory(dir=output_path.parent) as directory:
            labeled_path = Path(directory, path.name)
            write_copy(labeled_path, field_name, labels)
            labeled_table = TextTable(labeled_path, _KNOWN_NAMES, allow_row_counts=True)
            column = _select_output_column(columns, CONFIDENCE_FIELD)
            labeled_table.write_copy(output_path, column, (f"{value:.4f}" for value in confidence))

    return PointTable(fields, write_copy, CoordinateStorage(units=units[:1] * 3))


def _select_output_column(columns: dict[str, Column], field_name: str) -> Column | str:
    """Return the column to replace, or the name of a new one. Without a header, a replacement would not be evident."""
    column = columns.get(field_name)
    return column if column and column.title.text else field_name


def is_text_cloud(path: Path) -> bool:
    """Return whether `path` is a table of points, and not a list of files or a description."""
    return is_text_table(path, _KNOWN_NAMES)


def _name_columns(table: TextTable, configured_names: Sequence[str]) -> dict[str, Column]:
    """Return the columns by lowercase name."""
    layout = table.layout
    if set(_AXES) <= set(table.names) and (layout.is_header_exact or not configured_names):
        table.get_columns([name for name in dict.fromkeys(table.names) if name in _AXES])
        # `label (manual)` can be selected by its full title, which distinguishes it from `label (auto)`.
        columns = {column.title.text: column for column in table.columns if column.title.name not in ("", *_AXES)}
        for column in table.columns:
            if column.title.name and table.names.count(column.title.name) == 1:
                columns[column.title.name] = column
            elif column.title.is_known and [c.title.text for c in table.columns].count(column.title.text) > 1:
                table.get_columns([column.title.name])
        return columns
    columns_to_name = table.columns
    if not configured_names:
        columns_to_name = _select_unnamed_columns(table)
        if table.path.suffix.lower() == ".pts":
            configured_names = _PTS_COLUMNS.get(len(columns_to_name), "").split()
    names = resolve_column_names(configured_names, len(columns_to_name), table.path)
    return dict(zip(names, columns_to_name, strict=False))


def _select_unnamed_columns(table: TextTable) -> list[Column]:
    """Return the columns to which the default names apply. Raise UserError if those could be wrong."""
    remedy = "Name the columns in data.columns."
    if any(re.match(r"(?:lat|latitude)\b", name) for name in table.names):
        remedy = "Its coordinates are longitude and latitude: project them to a linear unit, such as UTM."
    default_names = [*_AXES, *(("red", "green", "blue") if len(table.columns) >= 6 else ()), "label"]
    try:
        table.check_header(["x", "y", "z", "r", "g", "b", "label"] if _has_short_colors(table) else default_names)
    except ValueError as error:
        raise UserError(f"{table.path}: {error}, or name the columns in data.columns.") from None
    columns = [column for column in table.columns if column.content != "text"]
    titles = (column.title for column in columns)
    has_misplaced_axis = any(title.is_known and title.name != axis for title, axis in zip(titles, _AXES, strict=False))
    if any(table.names) and (len(columns) > 3 or has_misplaced_axis):
        raise UserError(
            f"{table.path}: its header has no columns x, y and z, only {format_list(table.names)}. {remedy}"
        )
    if len(columns) > _MAX_UNNAMED_COLUMNS and len(table.layout.sample_rows) < _MAX_UNNAMED_COLUMNS:
        raise ValueError(f"expected one point in each row, got {len(columns):,} columns and few rows. Transpose it")
    if len(columns) < 3:
        table.read_numbers(table.columns, max_row_count=MAX_POINTS)  # reports the first cell that is not a number
    if len(columns) > 3 and table.columns[0].content != "text":
        if len(columns) < len(table.columns):
            raise UserError(f"{table.path}: has a text column and no header. {remedy}")
        if _starts_with_index(table.layout.sample_rows):
            raise UserError(f"{table.path}: has no header, and its first column counts the rows. {remedy}")
    return columns


def _has_short_colors(table: TextTable) -> bool:
    header = table.layout.unmatched_header
    return header is not None and any(title.name == "r" for title in header.titles)


def _starts_with_index(rows: list[list[str]]) -> bool:
    """Return whether the rows are consecutive integers, followed by three coordinates with fractions."""
    if len(rows) < _MIN_INDEX_LENGTH or not all(len(cells) > 3 and cells[0].isdecimal() for cells in rows):
        return False
    is_consecutive = bool((np.diff([float(cells[0]) for cells in rows]) == 1).all())
    return is_consecutive and any(re.search(r"[.,]\d*[1-9]", cells[3]) for cells in rows)


def _read_fields(table: TextTable, columns: dict[str, Column]) -> dict[str, np.ndarray]:
    """Return the values of the numeric columns, and of text columns with a known name."""
    coordinate_columns = [columns[axis] for axis in _AXES if axis in columns]
    other_columns = [
        column
        for name, column in columns.items()
        if name not in _AXES
        and (column.content == "numbers" or (column.content != "text" and _KNOWN_NAMES.fullmatch(name)))
    ]
    numeric_columns = list(dict.fromkeys([*coordinate_columns, *other_columns]))
    vectors = table.read_numbers(numeric_columns, set(other_columns), max_row_count=MAX_POINTS)
    values = dict(zip(numeric_columns, vectors, strict=True))
    for name, column in columns.items():
        if column not in values and (column.content == "mixed" or _KNOWN_NAMES.fullmatch(name)):
            values[column] = np.array(table.read_texts(column))
    return {name: values[column] for name, column in columns.items() if column in values}


def _get_axis_units(columns: list[Column]) -> tuple[float, ...]:
    """Return each axis' unit in meters, or (). A unit on one axis only, as in `x y z [mm]`, applies to all."""
    if any(column.title.unit in ANGLE_UNITS for column in columns):
        raise ValueError("its coordinates are angles. Project longitude and latitude to a linear unit, such as UTM")
    units = tuple(get_unit_factor(column, LENGTH_UNITS) for column in columns if column.title.unit)
    if len(set(units)) <= 1:
        return units[:1] * len(columns)
    if len(units) < len(_AXES):
        raise ValueError("its header states different units for two axes and none for the third. State all three")
    return units
