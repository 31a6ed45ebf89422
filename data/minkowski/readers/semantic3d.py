"""The text scans of Semantic3D (Hackel et al., 2017), whose seven columns have no header."""

from pathlib import Path

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.minkowski.layouts import has_semantic3d_name
from segwright.data.minkowski.readers.table import PointTable
from segwright.data.minkowski.readers.text import read_text

SEMANTIC3D_COLUMNS = ("x", "y", "z", "intensity", "red", "green", "blue")
_MAX_LINE_BYTES = 1000


def is_semantic3d_scan(path: Path) -> bool:
    """Return whether `path` starts with seven numbers, and has Semantic3D's name or a `.labels` file beside it."""
    if path.suffix != ".txt" or not (has_semantic3d_name(path) or path.with_suffix(".labels").is_file()):
        return False
    with wrap_read_errors(path, "a text point cloud"), path.open("rb") as file:
        values = file.readline(_MAX_LINE_BYTES).split()
    return len(values) == len(SEMANTIC3D_COLUMNS) and all(value[-1:].isdigit() for value in values)


def read_semantic3d_scan(path: Path) -> PointTable:
    """Return the columns of a file for which `is_semantic3d_scan` holds."""
    table = read_text(path, SEMANTIC3D_COLUMNS)
    fourth_column = table.columns["intensity"]
    if not has_semantic3d_name(path) and 0 <= fourth_column.min() <= fourth_column.max() <= 255:
        raise UserError(
            f"{path}: has no header, and its fourth column may be the intensity, as in Semantic3D, or red. "
            f"Name the columns, as in data.columns={','.join(SEMANTIC3D_COLUMNS)}."
        )
    return table
