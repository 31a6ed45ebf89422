"""3D boxes as labels: the classes of their categories, and their rasterization, for tables and rigs alike."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import cv2
import numpy as np

from segwright.common.geometry import Grid
from segwright.data.bevcar.poses import transform_points

VEHICLE_CLASS = "vehicle"
# nuScenes' `vehicle.*`, and the names of those objects in Lyft, T4 and other data sets
VEHICLE_CATEGORIES = (
    *("vehicle", "car", "van", "suv", "pickup", "truck", "bus", "trailer", "motorcycle", "motorbike", "bicycle"),
    *("construction", "emergency", "construction_vehicle", "emergency_vehicle", "other_vehicle"),
    *("ambulance", "police_car", "fire_truck", "semi_trailer", "tractor_unit", "forklift"),
)
TOP_FACE_CORNERS = np.array([[1, 1, 1], [1, -1, 1], [-1, -1, 1], [-1, 1, 1]]) / 2  # of a unit box


def get_category_class(category: str, categories: Mapping[str, Sequence[str]], class_names: Collection[str]) -> str:
    """Return the class of a box's category, which is the category itself if nothing merges it.

    Args:
        category: The name in the data.
        categories: `data.categories`, the patterns of each class. A pattern also matches its dotted subcategories.
        class_names: The model's classes. A category among them is not merged by default.
    """
    name = _normalize_name(category)

    def matches_any(patterns: Sequence[str]) -> bool:
        patterns = [_normalize_name(pattern) for pattern in patterns]
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)

    for class_name, patterns in categories.items():
        if matches_any(patterns):
            return class_name
    if category in class_names:
        return category
    if matching_classes := [class_name for class_name in class_names if _normalize_name(class_name) == name]:
        return min(matching_classes)
    return VEHICLE_CLASS if VEHICLE_CLASS not in categories and matches_any(VEHICLE_CATEGORIES) else category


def _normalize_name(name: str) -> str:
    return name.lower().replace(" ", "_")


def rasterize_boxes(ref_from_box: np.ndarray, sizes: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the boolean mask (Z, X) under boxes. Rounding and outlines match upstream, since scores depend on them.

    Args:
        ref_from_box: Transforms (N, 4, 4) from each box's center to the grid's frame.
        sizes: Length, width and height (N, 3), along each box's x, y and z.
        grid: The model's grid.
    """
    top_faces = transform_points(TOP_FACE_CORNERS * sizes[:, None], ref_from_box)
    polygons = grid.to_grid_coordinates(top_faces)[..., ::2].astype(np.int32, order="C")  # truncated column and row
    mask = np.zeros((grid.cells, grid.cells), np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [polygon], 1)
    return mask > 0
