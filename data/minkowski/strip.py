"""The strip that is held out of a single point cloud. Its bounds are in the file's own coordinates."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from segwright.common.training_record import Boundary
from segwright.data.minkowski.cloud import PointCloud

STRIP_SAMPLE_SIZE = 200_000  # maximum number of labeled points on which candidate strips are compared
STRIP_CANDIDATES_PER_AXIS = 21


def select_strip(cloud: PointCloud, classes: Mapping[int, str], fraction: float, up_axis: int) -> Boundary:
    """Return an axis-aligned strip with `fraction` of the points whose labels are in `classes`.

    Of several candidates, it minimizes the squared deviation of each class's held-out fraction from `fraction`.
    """
    indices = np.flatnonzero(np.isin(cloud.labels, list(classes)) & np.isfinite(cloud.points.sum(1)))
    if not len(indices):
        return {"axis": 0, "lower": 1, "upper": 0}  # empty; the missing labels are reported later
    subset = cloud.select(indices[:: 1 + len(indices) // STRIP_SAMPLE_SIZE])
    class_names = list(dict.fromkeys(classes.values()))
    class_indices = np.array([class_names.index(name) for name in classes.values()])
    point_classes = class_indices[np.searchsorted(list(classes), subset.labels)]
    class_counts = np.bincount(point_classes)
    is_present = class_counts > 0
    start_quantiles = np.linspace(0, 1 - fraction, STRIP_CANDIDATES_PER_AXIS)
    candidates = []
    for axis, start in product({0, 1, 2} - {up_axis}, start_quantiles):
        positions = subset.points[:, axis]
        lower, upper = np.quantile(positions, [start, min(start + fraction, 1)])
        held_out_counts = np.bincount(point_classes, (positions >= lower) & (positions <= upper))
        held_out_fractions = held_out_counts[is_present] / class_counts[is_present]
        candidates.append((np.square(held_out_fractions - fraction).sum(), axis, lower, upper))
    _, axis, lower, upper = min(candidates)
    return {"axis": axis, "lower": float(lower), "upper": float(upper)}


def compute_strip_mask(points: np.ndarray, strip: Boundary) -> np.ndarray:
    """Return a boolean mask (N,) of the `points` (N, 3) that are inside `strip`."""
    positions = points[:, int(strip["axis"])]
    return np.asarray((positions >= strip["lower"]) & (positions <= strip["upper"]))
