"""Read a rig's radar and pose tables."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from segwright.common.errors import check_size, format_list, wrap_read_errors
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.preprocess import DOPPLER_COLUMNS, RADAR_COLUMNS, select_radar_columns
from segwright.data.io.table_layout import Column
from segwright.data.io.text_table import TextTable, get_unit_factor
from segwright.data.io.units import AREA_UNITS, DECIBEL_UNITS, LENGTH_UNITS, NO_UNITS, SPEED_UNITS
from segwright.data.listing import get_natural_sort_key

POSE_COLUMNS = ("frame", "x", "y", "z", "qw", "qx", "qy", "qz")
RADAR_SUFFIXES = {".csv", ".txt", ".tsv", ".npy"}
MAX_ROW_COUNT = 1_000_000
# The units that the header of each numeric column may state
_POSITION_UNITS = dict.fromkeys(("x", "y", "z"), LENGTH_UNITS)
_RADAR_UNITS = _POSITION_UNITS | {"rcs": DECIBEL_UNITS | AREA_UNITS, "vx": SPEED_UNITS, "vy": SPEED_UNITS}
_RADAR_UNITS |= dict.fromkeys(DOPPLER_COLUMNS, SPEED_UNITS)
_POSE_UNITS = _POSITION_UNITS | dict.fromkeys(("qw", "qx", "qy", "qz"), NO_UNITS)


def read_radar_table(path: Path) -> np.ndarray:
    """Return the finite rows as a float64 array (N, 6) of `RADAR_COLUMNS`. An empty file is a frame without returns."""
    with wrap_read_errors(path, f"radar points ({', '.join(RADAR_COLUMNS)})", TypeError):
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
            check_size(len(array), MAX_ROW_COUNT, "points")
            return select_radar_columns(array)
        table = TextTable(path, re.compile("|".join(_RADAR_UNITS)))
        table.check_header(RADAR_COLUMNS)
        if not table.has_rows:
            return np.zeros((0, len(RADAR_COLUMNS)))
        if not any(table.names):
            return select_radar_columns(np.column_stack(table.read_numbers(table.columns, max_row_count=MAX_ROW_COUNT)))
        known_names = RADAR_COLUMNS if {"vx", "vy"} <= set(table.names) else _RADAR_UNITS
        columns = table.get_columns([name for name in known_names if name in table.names or name in ("x", "y")])
        values = read_converted_columns(table, columns, _RADAR_UNITS)
        for column, vector in zip(columns, values.T, strict=True):
            if len(vector) > 1 and not np.isfinite(vector).any() and np.isfinite(values[:, :2]).any():
                raise ValueError(
                    f"its column {column.title.name} has no finite value. Write zeros if the radar lacks it"
                )
            if column.title.unit in AREA_UNITS:
                if (vector <= 0).any():
                    raise ValueError(f"its column {column.title.text} has a value that is not positive")
                vector[:] = 10 * np.log10(vector)
        return select_radar_columns(values, [column.title.name for column in columns])


def read_ego_poses(path: Path, frames: list[str]) -> dict[str, np.ndarray]:
    """Return `world_from_ego` (4, 4) for each of `frames`.

    Frame names are matched without leading zeros, which spreadsheet programs remove.
    """
    with wrap_read_errors(path, f"poses with the header {','.join(POSE_COLUMNS)}"):
        table = TextTable(path, re.compile("|".join(POSE_COLUMNS)))
        if not table.has_rows:
            raise ValueError("it has no rows")
        frame_column, *value_columns = table.get_columns(POSE_COLUMNS)
        values = read_converted_columns(table, value_columns, _POSE_UNITS)
        frame_names = table.read_texts(frame_column)
        norms = np.hypot.reduce(values[:, 3:], axis=1)  # unlike a sum of squares, it does not overflow
        is_valid = np.isfinite(values).all(1) & np.isclose(norms, 1, atol=0.02)
        if not is_valid.all():
            frame = frame_names[is_valid.argmin()]
            raise ValueError(f"the frame {frame} has a non-finite value, or a quaternion whose norm is not 1")
        frame_keys = list(map(get_natural_sort_key, frame_names))
        distinct_rows = dict.fromkeys(zip(frame_keys, map(tuple, values.tolist()), strict=True))
        pose_counts = Counter(key for key, _ in distinct_rows)
        if repeated_frames := [frame for frame in frames if pose_counts[get_natural_sort_key(frame)] > 1]:
            raise ValueError(f"it has several different rows for the frame {format_list(repeated_frames)}")
        if missing_frames := [frame for frame in frames if get_natural_sort_key(frame) not in pose_counts]:
            raise ValueError(f"it has no row for the frame {format_list(missing_frames)}")
        poses = dict(zip(frame_keys, pose_to_matrix(values), strict=True))
    return {frame: poses[get_natural_sort_key(frame)] for frame in frames}


def read_converted_columns(
    table: TextTable, columns: Sequence[Column], units: Mapping[str, Mapping[str, float]]
) -> np.ndarray:
    """Return `columns` as a float64 array (N, C), converted from their header's units. `units` is by column name."""
    factors = [get_unit_factor(column, units[column.title.name]) for column in columns]
    return np.asarray(np.column_stack(table.read_numbers(columns, max_row_count=MAX_ROW_COUNT)) * factors)
