"""The rooms of the raw S3DIS download, whose labels are the names of their objects' files."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from segwright.common.errors import wrap_read_errors
from segwright.common.logging import log
from segwright.data.io.text_table import TextTable
from segwright.data.listing import list_files
from segwright.data.minkowski.benchmarks import S3DIS_CLASS_NAMES
from segwright.data.minkowski.cloud import PointCloud
from segwright.data.minkowski.readers.table import MAX_POINTS

IGNORE_LABEL = 255
_S3DIS_COLUMN_NAMES = re.compile("[xyzrgb]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f]")


def read_s3dis_annotations(annotation_directory: Path) -> PointCloud:
    """Return the points of all objects in a room's `Annotations/`, labeled with indices into `S3DIS_CLASS_NAMES`."""
    object_rows = [np.empty((0, 6))]
    object_labels = [np.empty(0, np.int32)]
    for file in list_files(annotation_directory, [".txt"]):
        path = annotation_directory / file
        class_name = file.stem.rpartition("_")[0]
        if class_name in S3DIS_CLASS_NAMES:
            label = S3DIS_CLASS_NAMES.index(class_name)
        else:
            label = IGNORE_LABEL
            log.warning(f"{path}: {class_name} is not an S3DIS class, so its points become unlabelled.")
        object_rows.append(_read_s3dis_object(path))
        object_labels.append(np.full(len(object_rows[-1]), label))
    rows = np.concatenate(object_rows)
    return PointCloud(rows[:, :3], rows[:, 3:].astype(np.uint8), np.concatenate(object_labels, dtype=np.int32))


def _read_s3dis_object(path: Path) -> np.ndarray:
    """Return the rows (N, 6). A file that is not a regular table is repaired line by line."""
    with wrap_read_errors(path, "lines of x y z r g b"):
        with suppress(ValueError):
            table = TextTable(path, _S3DIS_COLUMN_NAMES)
            if table.layout.first_row_number == 1 and len(table.columns) == 6:
                values = np.column_stack(table.read_numbers(table.columns, max_row_count=MAX_POINTS))
                if np.isfinite(values).all():
                    return values
        lines = path.read_text(encoding="latin-1").split("\n")
    rows = (_repair_line(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip())
    return np.array([row for row in rows if row is not None]).reshape(-1, 6)


def _repair_line(line: str, location: str) -> list[float] | None:
    """Return the line's six values, or None. The download has control characters instead of some zeros and spaces."""
    for replacement in ("0", " "):
        try:
            row = [float(token) for token in _CONTROL_CHARACTER.sub(replacement, line).split()]
        except ValueError:
            continue
        if len(row) == 6 and np.isfinite(row).all() and 0 <= min(row[3:]) <= max(row[3:]) <= 255:
            if _CONTROL_CHARACTER.search(line):
                log.warning(f"{location}: is corrupt, and is read as {' '.join(f'{value:g}' for value in row)}.")
            return row
    log.warning(f"{location}: is corrupt, and is skipped.")
    return None
