"""The content hash of a point cloud. Weights store its values, which must not change."""

import math
from dataclasses import replace

import numpy as np

from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.splits.hashes import NO_HASH, hash_arrays

_COORDINATE_BITS = 30  # more than float32 has, but fewer than would reveal the rounding of a LAS file's offset
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bit


def hash_cloud(cloud: ChunkedCloud) -> int:
    """Return a hash of the finite points and their colors that does not depend on their order or storage type."""
    max_coordinate = max(float(np.abs(_round_points(chunk).points).max(initial=0)) for chunk in cloud.iterate_chunks())
    if not max_coordinate:
        return NO_HASH
    scale = 2.0 ** (_COORDINATE_BITS - math.frexp(max_coordinate)[1])
    total = np.zeros(1, np.uint64)
    point_count = 0
    for chunk in map(_round_points, cloud.iterate_chunks()):
        columns = list(np.rint(chunk.points.astype(np.float64) * scale).astype(np.int64).T)
        if chunk.colors is not None:
            columns.append(chunk.colors.astype(np.int64) @ [2**16, 2**8, 1])
        point_hashes = np.zeros(len(chunk.points), np.uint64)
        for column in columns:
            point_hashes = (point_hashes ^ column.astype(np.uint64)) * _MULTIPLIER
            point_hashes ^= point_hashes >> np.uint64(29)
        total += point_hashes.sum(keepdims=True)
        point_count += len(chunk.points)
    return hash_arrays([total, np.array([point_count, scale])])


def _round_points(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with float32 coordinates, and without the points that are then not finite."""
    with np.errstate(over="ignore"):
        points = cloud.points.astype(np.float32)
    return replace(cloud, points=points).select(np.flatnonzero(np.isfinite(points).all(1)))
