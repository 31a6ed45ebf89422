"""Read events from a text table with one event in each row."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from segwright.data.esr.streams.columns import FIELD_PATTERNS, find_column_indices, match_field
from segwright.data.esr.streams.events import Block, EventSource, StreamConfig
from segwright.data.io.table_layout import Column
from segwright.data.io.text_table import TextTable, get_unit_factor, is_text_table
from segwright.data.io.units import PIXEL_UNITS, TIME_UNITS

_KNOWN_NAMES = re.compile("|".join(FIELD_PATTERNS.values()))
_UNITS_BY_FACTOR = {TIME_UNITS[unit]: unit for unit in ("s", "ms", "us", "ns")}


def open_text(path: Path, config: StreamConfig) -> EventSource:
    """Open a text table. Only the columns that may be x, y, t and p are parsed."""
    table = TextTable(path, _KNOWN_NAMES)
    if len(table.columns) < 4:
        raise ValueError(f"expected rows of t, x, y and p, got {len(table.columns) or 'no'} columns of data")
    unmatched_header = table.layout.unmatched_header
    if unmatched_header and not config.columns:
        has_all_fields = find_column_indices([title.name for title in unmatched_header.titles]) is not None
        if has_all_fields or not unmatched_header.is_comment:
            table.check_header()
    is_header_replaced = len(config.columns) == len(table.columns) and not table.layout.is_header_exact
    names = ["" if is_header_replaced else name.replace(" ", "_") for name in table.names]
    indices = find_column_indices(names)
    if indices is None and len(config.columns) == len(names):
        indices = find_column_indices(config.columns)
    if indices is None:
        # The fields of four columns are inferred from their values. Other tables need `stream.columns`.
        indices = [
            index for index, column in enumerate(table.columns) if column.content == "numbers" or len(names) == 4
        ]
        if not indices:
            raise ValueError("none of its columns has only numbers")
        time_columns = [column for column in table.columns if match_field(column.title.name) == "t"]
    else:
        time_columns = [table.columns[indices[2]]]
    for column in table.columns:
        if match_field(column.title.name) in ("x", "y"):
            get_unit_factor(column, PIXEL_UNITS)

    def read_blocks() -> Iterator[Block]:
        for vectors in table.iterate_blocks([table.columns[index] for index in indices], require_finite=True):
            parsed_vectors = dict(zip(indices, vectors, strict=True))
            placeholder = np.broadcast_to(np.nan, len(vectors[0]))
            yield [parsed_vectors.get(index, placeholder) for index in range(len(names))]

    lengths = dict(name.split("@", 1) for name in names if "@" in name)  # faery writes x@346,y@260
    size = (int(lengths["y"]), int(lengths["x"])) if {"x", "y"} <= set(lengths) else None
    time_unit = _get_time_unit(time_columns[0], config) if time_columns else None
    if time_columns and (time_unit or config.time_unit) in ("us", "ns"):
        table.check_thousands_separators(time_columns[0])
    return EventSource(read_blocks, size, time_unit, names)


def is_text_recording(path: Path) -> bool:
    """Return whether `path` is a table of events, and not a list of files or a description."""
    return is_text_table(path, _KNOWN_NAMES)


def _get_time_unit(column: Column, config: StreamConfig) -> str | None:
    """Return the header's unit, or None. `stream.time_unit` can define a unit such as `ticks`, but not minutes."""
    unit = column.title.unit
    if not unit or (config.time_unit and unit not in TIME_UNITS):
        return None
    supported_units = {name: factor for name, factor in TIME_UNITS.items() if factor in _UNITS_BY_FACTOR}
    try:
        return _UNITS_BY_FACTOR[get_unit_factor(column, supported_units)]
    except ValueError as error:
        raise ValueError(error if unit in TIME_UNITS else f"{error} (see stream.time_unit)") from None
