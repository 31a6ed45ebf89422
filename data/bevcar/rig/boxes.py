"""A rig's box labels: one table for each frame, in the vehicle's frame."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import wrap_read_errors
from segwright.common.geometry import Grid
from segwright.data.bevcar.boxes import get_category_class, rasterize_boxes
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.rig.tables import read_converted_columns
from segwright.data.io.text_table import TextTable
from segwright.data.io.units import ANGLE_UNITS, LENGTH_UNITS

BOX_SUFFIXES = {".csv", ".txt", ".tsv"}
MAX_MEDIAN_SIZE = 40  # meters, of a box's longer horizontal edge
MAX_YAW = 2 * np.pi + 0.1
_BOX_UNITS = dict.fromkeys(("x", "y", "z", "length", "width", "height"), LENGTH_UNITS) | {"yaw": ANGLE_UNITS}
BOX_COLUMNS = ("class", *_BOX_UNITS)


class FrameBoxes(NamedTuple):
    categories: list[str]
    ego_from_box: np.ndarray  # (N, 4, 4), from each box's center
    sizes: np.ndarray  # (N, 3) length, width and height

    def rasterize_classes(
        self, ref_from_ego: np.ndarray, grid: Grid, categories: Mapping[str, Sequence[str]], classes: Collection[str]
    ) -> dict[str, np.ndarray]:
        """Return the mask (Z, X) of each class that has a box. See `get_category_class` for the last arguments."""
        category_classes = {name: get_category_class(name, categories, classes) for name in set(self.categories)}
        box_classes = np.array([category_classes[name] for name in self.categories])
        return {
            name: rasterize_boxes(
                ref_from_ego @ self.ego_from_box[box_classes == name], self.sizes[box_classes == name], grid
            )
            for name in set(category_classes.values()).intersection(classes)
        }


def read_boxes(path: Path, *, check_plausibility: bool = True) -> FrameBoxes:
    """Read a table with the header `BOX_COLUMNS`. A file without rows is a frame without objects."""
    with wrap_read_errors(path, f"boxes with the header {','.join(BOX_COLUMNS)}"):
        table = TextTable(path, re.compile("|".join(BOX_COLUMNS)))
        if not table.has_rows:
            return FrameBoxes([], np.zeros((0, 4, 4)), np.zeros((0, 3)))
        class_column, *value_columns = table.get_columns(BOX_COLUMNS)
        values = read_converted_columns(table, value_columns, _BOX_UNITS)
        categories = table.read_texts(class_column)
        sizes = values[:, 3:6]
        yaws = values[:, 6]
        is_valid = np.isfinite(values).all(1) & (sizes[:, :2] > 0).all(1) & np.array(list(map(bool, categories)))
        if not is_valid.all():
            raise ValueError(
                f"box {is_valid.argmin() + 1} lacks a class, a finite value, or a positive length and width"
            )
        override = "or set `check_plausibility: false` in the calibration"
        if check_plausibility and not value_columns[-1].title.unit and np.abs(yaws).max() > MAX_YAW:
            raise ValueError(
                f"a yaw of {np.abs(yaws).max():g} is not in radians. Name the column `yaw [deg]`, {override}"
            )
        median_size = np.median(sizes[:, :2].max(1))
        if check_plausibility and median_size > MAX_MEDIAN_SIZE:
            raise ValueError(
                f"its median box is {median_size:g} m long. State the units in the header, as in `x [cm]`, {override}"
            )
    zeros = np.zeros(len(values))
    poses = np.column_stack([values[:, :3], np.cos(yaws / 2), zeros, zeros, np.sin(yaws / 2)])
    return FrameBoxes(categories, pose_to_matrix(poses), sizes)
