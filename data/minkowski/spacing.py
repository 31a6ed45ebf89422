"""The voxel size that suits a cloud's point spacing. A resumed run infers it again, so it must not change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy

from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.minkowski.transforms import compute_horizontal_distances

VOXEL_SIZE_IN_POINT_SPACINGS = 2
SPACING_SAMPLE_SIZE = 50_000  # points per file


def estimate_voxel_size(cloud: ChunkedCloud, up_axis: int, axis_factors: np.ndarray | float = 1) -> float | None:
    """Return a multiple of the median distance to the nearest neighbor, or None for fewer than 2 distinct points.

    It is measured in a square of `SPACING_SAMPLE_SIZE` points, after the points are multiplied by `axis_factors`.
    """
    center = _sample_center(cloud, axis_factors)
    if center is None:
        return None
    points = np.empty((0, 3))
    for chunk in _iterate_finite_chunks(cloud, axis_factors):
        points = np.concatenate([points, chunk.points])
        if len(points) > SPACING_SAMPLE_SIZE:
            distances = compute_horizontal_distances(points, center, up_axis)
            points = points[distances <= np.partition(distances, SPACING_SAMPLE_SIZE - 1)[SPACING_SAMPLE_SIZE - 1]]
    points = points[np.lexsort(points.T)]  # several times faster than `np.unique` of rows
    points = points[np.diff(points, axis=0, prepend=np.nan).any(1)]
    if len(points) < 2:
        return None
    distances, _ = scipy.spatial.KDTree(points, balanced_tree=False).query(points, 2)
    return VOXEL_SIZE_IN_POINT_SPACINGS * float(np.median(distances[:, 1]))


def _sample_center(cloud: ChunkedCloud, axis_factors: np.ndarray | float) -> np.ndarray | None:
    """Return a random finite point, which is labeled if any is; None without finite points."""
    for min_label in (0, -np.inf):
        count = sum(np.count_nonzero(chunk.labels >= min_label) for chunk in _iterate_finite_chunks(cloud, 1))
        if not count:
            continue
        index = np.random.default_rng(0).integers(count)
        for chunk in _iterate_finite_chunks(cloud, axis_factors):
            rows = np.flatnonzero(chunk.labels >= min_label)
            if index < len(rows):
                return np.asarray(chunk.points[rows[index]])
            index -= len(rows)
    return None


def _iterate_finite_chunks(cloud: ChunkedCloud, axis_factors: np.ndarray | float) -> Iterator[PointCloud]:
    for chunk in cloud.iterate_chunks():
        scaled_chunk = replace(chunk, points=chunk.points * axis_factors)
        is_finite = np.isfinite(chunk.points)
        yield scaled_chunk if is_finite.all() else scaled_chunk.select(np.flatnonzero(is_finite.all(1)))
