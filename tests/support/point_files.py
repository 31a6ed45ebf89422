"""A small labeled outdoor tile, and writers of the point cloud formats that segwright itself does not write."""

import laspy
import numpy as np
import pyproj

from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud

UTM_OFFSET = np.array([500_000, 4_000_000, 100])


def generate_tile(seed=0, point_count=1500, labels=(2, 6)):
    """Return float64 points (N, 3) of a 20 m square with a roof, uint8 colors (N, 3), and the two `labels` (N,)."""
    rng = np.random.default_rng(seed)
    points = np.column_stack([rng.uniform(-10, 10, (point_count, 2)), rng.normal(0, 0.03, point_count)])
    is_roof = (np.abs(points[:, :2]) < 5).all(1)
    points[is_roof, 2] += 6
    colors = rng.integers(0, 256, (point_count, 3)).astype(np.uint8)
    return points.round(3), colors, np.where(is_roof, labels[1], labels[0])


def write_las(path, points, labels, *, crs=None, scales=(0.001,) * 3, point_format=6):
    """Write a LAS file whose CRS is WKT in point format 6, and GeoTIFF keys in older formats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    las = laspy.create(point_format=point_format, file_version="1.4" if point_format > 5 else "1.2")
    las.header.scales = scales
    las.header.offsets = points.min(0)
    if crs:
        las.header.add_crs(pyproj.CRS(crs))
    las.x, las.y, las.z = points.T
    las.classification = labels
    las.write(path)
    return path


def write_array(path, array):
    """Write `array` with NumPy's header if `path` ends with .npy, and otherwise as raw bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        array.tofile(path)
    return path


def read_labeled_cloud(path, **settings):
    return read_cloud(path, DataConfig(**settings), with_labels=True)
