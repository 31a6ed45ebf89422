"""Select one level of a Replica scene, whose mesh covers all levels and does not name them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from segwright.data.smnet.points import LabeledGeometry

# A level's height range relative to its camera, in meters. Habitat's camera is 1.25 m above the navigation mesh.
_CAMERA_RELATIVE_RANGE = (-1.6, 1.2)


def get_level_range(box: Mapping[str, Any] | None, camera_heights: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum height of a level: those of its bounding `box`, or else around the camera."""
    if box and "ylo" in box:
        return float(box["ylo"]), float(box["yhi"])
    camera_height = float(np.median(camera_heights))  # a tour may include stairs
    return camera_height + _CAMERA_RELATIVE_RANGE[0], camera_height + _CAMERA_RELATIVE_RANGE[1]


def select_level(mesh: LabeledGeometry, min_height: float, max_height: float) -> LabeledGeometry:
    """Return the whole objects of a y-up `mesh` whose bounding boxes have their centers in the height range."""
    object_ids, object_indices = np.unique(mesh.instances, return_inverse=True)
    heights = mesh.coordinates[..., 1]
    bottoms = np.full(len(object_ids), np.inf)
    tops = np.full(len(object_ids), -np.inf)
    np.minimum.at(bottoms, object_indices, heights.min(1))
    np.maximum.at(tops, object_indices, heights.max(1))
    centers = (bottoms + tops) / 2
    return mesh.select(((centers >= min_height) & (centers <= max_height))[object_indices])
