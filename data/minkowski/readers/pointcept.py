"""Pointcept's scene directories, with one `.npy` file for each attribute."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.minkowski.benchmarks import POINTCEPT_S3DIS_CLASS_NAMES, PTV3_S3DIS_CLASSES, S3DIS, SCANNET
from segwright.data.minkowski.readers.table import PointTable

_LABEL_ARRAYS = ("segment", "segment20", "segment200")  # in order of precedence
_VECTOR_ARRAYS = {"coord": ("x", "y", "z"), "color": ("red", "green", "blue"), "normal": ("nx", "ny", "nz")}


def read_pointcept_scene(coordinate_path: Path) -> PointTable:
    """Return the memory-mapped arrays beside `coordinate_path` by file stem, and the labels also as `label`.

    The labeled copy is the label array alone.
    """
    columns: dict[str, np.ndarray] = {}
    arrays = {path.stem: _open_array(path) for path in sorted(coordinate_path.parent.glob("[!.]*.npy"))}
    point_count = len(np.atleast_1d(_open_array(coordinate_path)))
    for name, array in arrays.items():
        field_names = _VECTOR_ARRAYS.get(name, (name.lower(),))
        expected_shape = (point_count, len(field_names))
        if array.ndim == 1:
            array = array[:, None]
        if array.shape == expected_shape:
            columns |= dict(zip(field_names, array.T, strict=True))
        elif name in _VECTOR_ARRAYS or name in _LABEL_ARRAYS:
            raise UserError(
                f"{coordinate_path.with_stem(name)}: expected shape {expected_shape} in a Pointcept scene of "
                f"{point_count:,} points, got {array.shape}. Preprocess the scene again."
            )
    label_name = next((name for name in _LABEL_ARRAYS if name in columns), None)
    if label_name:
        columns["label"] = columns[label_name]

    def write_labels(
        output_path: Path, _field_name: str, values: np.ndarray, _confidence: np.ndarray | None = None
    ) -> None:
        with output_path.open("wb") as file:
            np.save(file, values)

    return PointTable(columns, write_labels)


def convert_pointcept_labels(labels: np.ndarray, classes: Mapping[int, str]) -> np.ndarray:
    """Pointcept renumbers ScanNet and S3DIS. If `classes` are those of a recipe, return the recipe's ids."""
    if classes == SCANNET.classes:
        class_names = list(classes.values())
    elif classes in (S3DIS.classes, PTV3_S3DIS_CLASSES):
        class_names = list(POINTCEPT_S3DIS_CLASS_NAMES)
    else:
        return labels
    ids_by_name = {name: label for label, name in classes.items()}
    lookup = np.array([*(ids_by_name[name] for name in class_names), -1], np.int32)
    return np.asarray(lookup[np.where((labels >= 0) & (labels < len(class_names)), labels, -1)])


def _open_array(path: Path) -> np.ndarray:
    with wrap_read_errors(path, "a NumPy array"):
        return np.asarray(np.lib.format.open_memmap(path, "r"))
