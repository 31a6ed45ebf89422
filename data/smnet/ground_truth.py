"""A floor's grid and its ground-truth map, in which each cell has the class of its highest labeled point."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segwright.common.errors import UserError, check_size
from segwright.common.geometry import MAX_MAP_CELLS
from segwright.data.io.hdf5 import read_hdf5, write_hdf5
from segwright.data.smnet.points import LabeledGeometry, iterate_point_chunks

GRID_MARGIN = 1  # meters around a floor's bounding box
_ALIGNMENT_TOLERANCE = 1e-3  # cells


class MapGrid(NamedTuple):
    origin: tuple[float, float]  # x and z of the center of cell (0, 0)
    shape: tuple[int, int]  # rows along z, columns along x

    @classmethod
    def from_bounding_box(cls, center: Sequence[float], sizes: Sequence[float], cell_size: float) -> "MapGrid":
        """Return the grid that covers a box, given as x, y, z in meters, and GRID_MARGIN around it."""
        size_x = sizes[0] + 2 * GRID_MARGIN
        size_z = sizes[2] + 2 * GRID_MARGIN
        origin = (center[0] - size_x / 2, center[2] - size_z / 2)
        return cls(origin, (round(size_z / cell_size), round(size_x / cell_size)))

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "MapGrid":
        """Parse a floor's entry in `semmap_GT_info.json`."""
        x, _, z = entry["map_world_shift"]
        column_count, _, row_count = entry["dim"]
        return cls((float(x), float(z)), (int(row_count), int(column_count)))

    def compute_offset(self, origin: tuple[float, float], cell_size: float) -> np.ndarray:
        """Return the fractional row and column of the point `origin` (x, z)."""
        return np.array([(origin[1] - self.origin[1]) / cell_size, (origin[0] - self.origin[0]) / cell_size])

    def align_to(self, origin: tuple[float, float], cell_size: float) -> "MapGrid":
        """Return this grid, moved by at most half a cell along each axis so that `origin` (x, z) is a cell's center."""
        offset = self.compute_offset(origin, cell_size)
        remainder = offset - offset.round()
        if np.abs(remainder).max() < _ALIGNMENT_TOLERANCE:
            return self
        shift_z, shift_x = (remainder * cell_size).tolist()
        return MapGrid((self.origin[0] + shift_x, self.origin[1] + shift_z), self.shape)

    def to_json(self) -> dict[str, Any]:
        """Return a floor's entry for `semmap_GT_info.json`."""
        return {"dim": [self.shape[1], 0, self.shape[0]], "map_world_shift": [self.origin[0], 0.0, self.origin[1]]}


class GroundTruthMap(NamedTuple):
    labels: np.ndarray  # (H, W) int32
    instances: np.ndarray  # (H, W) int32; -1 in empty cells
    height_keys: np.ndarray  # (H, W) float32: height - min_height + 1; 0 in empty cells
    min_height: float


def rasterize_ground_truth(geometry: LabeledGeometry, grid: MapGrid, cell_size: float, path: Path) -> GroundTruthMap:
    """Give each cell the label of its highest point, or of the last one among equal heights.

    Points of class 0 are excluded, because a ceiling would otherwise occlude everything.

    Args:
        geometry: Points or triangles in a world frame with y up.
        grid: The cells to fill.
        cell_size: Edge length of a cell, in meters.
        path: The file of `geometry`, for error messages.
    """
    row_count, column_count = grid.shape
    cell_count = row_count * column_count
    if cell_count > MAX_MAP_CELLS:
        raise UserError(
            f"{path}: its map has {row_count:,} × {column_count:,} cells, and the limit is {MAX_MAP_CELLS:,}. "
            "Check that its coordinates are in meters."
        )
    geometry = geometry.select(geometry.labels > 0)
    has_objects = len(geometry.labels) > 0

    min_height = np.float32(np.inf)
    for chunk in iterate_point_chunks(geometry, path):
        _, _, heights = _assign_cells(chunk, grid, cell_size)
        min_height = min(min_height, heights.min(initial=np.inf))
    if has_objects and np.isinf(min_height):
        raise UserError(f"{path}: none of its points lies on the floor's grid. Check that both use one world frame.")

    labels = np.zeros(cell_count, np.int32)
    instances = np.full(cell_count, -1, np.int32)
    height_keys = np.zeros(cell_count, np.float32)
    for chunk in iterate_point_chunks(geometry, path):
        points, cell_indices, heights = _assign_cells(chunk, grid, cell_size)
        point_keys = heights - min_height + np.float32(1)
        np.maximum.at(height_keys, cell_indices, point_keys)
        is_highest = point_keys == height_keys[cell_indices]
        labels[cell_indices[is_highest]] = points.labels[is_highest]
        instances[cell_indices[is_highest]] = points.instances[is_highest]
    return GroundTruthMap(
        labels.reshape(grid.shape),
        instances.reshape(grid.shape),
        height_keys.reshape(grid.shape),
        float(min_height) if has_objects else 0.0,
    )


def _assign_cells(
    points: LabeledGeometry, grid: MapGrid, cell_size: float
) -> tuple[LabeledGeometry, np.ndarray, np.ndarray]:
    """Return the points that lie on the grid, their flat cell indices, and their float32 heights."""
    row_count, column_count = grid.shape
    x, y, z = (points.coordinates - np.array([grid.origin[0], 0, grid.origin[1]])).astype(np.float32).T
    rows = np.round(z / np.float32(cell_size))
    columns = np.round(x / np.float32(cell_size))
    is_inside = (rows >= 0) & (rows < row_count) & (columns >= 0) & (columns < column_count)
    cell_indices = rows[is_inside].astype(np.int64) * column_count + columns[is_inside].astype(np.int64)
    return points.select(is_inside), cell_indices, y[is_inside]


def write_ground_truth(path: Path, ground_truth: GroundTruthMap) -> None:
    """Write an HDF5 file in the upstream format."""
    datasets = {
        "map_semantic": ground_truth.labels,
        "map_instance": ground_truth.instances,
        "map_heights": ground_truth.height_keys,
        "mask": ground_truth.labels > 0,
    }
    with write_hdf5(path) as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression="gzip", compression_opts=1)


def read_ground_truth(path: Path, num_classes: int, min_height: float) -> GroundTruthMap:
    """Read an HDF5 file in the upstream format. Missing instances and heights are filled as for empty cells."""
    labels = read_label_map(path, ("map_semantic",), num_classes).astype(np.int32)
    with read_hdf5(path, "a ground-truth map") as file:
        instances = np.array(file.get("map_instance", np.full_like(labels, -1)), np.int32)
        # The upstream code names the heights `map_z` for floors without objects.
        height_keys = np.array(file.get("map_heights", file.get("map_z", np.zeros(labels.shape))), np.float32)
    return GroundTruthMap(labels, instances, height_keys, min_height)


def read_label_map(path: Path, dataset_names: tuple[str, ...], num_classes: int) -> np.ndarray:
    """Return (H, W) labels from the first of `dataset_names` that the HDF5 file has."""
    with read_hdf5(path, "a map of labels") as file:
        dataset = file[next((name for name in dataset_names if name in file), dataset_names[0])]
        check_size(dataset.size, MAX_MAP_CELLS, "cells")
        return validate_label_map(dataset[()], num_classes)


def validate_label_map(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Return `labels` as uint8, or as int16 above 256 classes. Raise ValueError unless they are 2-D class indices."""
    if labels.ndim != 2 or labels.dtype.kind not in "iu":
        raise ValueError(f"expected its labels as a 2-D integer array, got {labels.dtype} {labels.shape}")
    if not 0 <= labels.min() <= labels.max() < num_classes:
        raise ValueError(f"expected labels from 0 to {num_classes - 1}, got {labels.min()} to {labels.max()}")
    return labels.astype(np.uint8 if num_classes <= 256 else np.int16)
