"""Reading a point cloud from any supported file format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.common.errors import UserError, check_size, format_list, wrap_read_errors
from segwright.data.minkowski.cloud import ColorRangeError, PointCloud, convert_colors
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.coordinates import check_not_geographic
from segwright.data.minkowski.fields import stack_fields
from segwright.data.minkowski.layouts import (
    POINTCEPT_COORDINATES,
    find_label_file,
    find_s3dis_annotations,
    is_pointcept_scene,
)
from segwright.data.minkowski.normals import compute_mesh_normals, find_normals
from segwright.data.minkowski.nuscenes import is_nuscenes_scan
from segwright.data.minkowski.readers.arrays import read_npy, read_npz
from segwright.data.minkowski.readers.binary import read_binary
from segwright.data.minkowski.readers.e57 import read_e57
from segwright.data.minkowski.readers.labels import read_label_file
from segwright.data.minkowski.readers.las import LAS_SUFFIXES, read_las
from segwright.data.minkowski.readers.pcd import read_pcd
from segwright.data.minkowski.readers.ply import read_ply
from segwright.data.minkowski.readers.pointcept import convert_pointcept_labels, read_pointcept_scene
from segwright.data.minkowski.readers.s3dis import read_s3dis_annotations
from segwright.data.minkowski.readers.semantic3d import is_semantic3d_scan, read_semantic3d_scan
from segwright.data.minkowski.readers.table import MAX_POINTS, PointTable
from segwright.data.minkowski.readers.text import read_text

# File suffix → function of the path and the column names for a table without a header
READERS: dict[str, Callable[[Path, Sequence[str]], PointTable]] = {
    ".ply": lambda path, _: read_ply(path),
    **dict.fromkeys(LAS_SUFFIXES, lambda path, _: read_las(path)),
    ".pcd": lambda path, _: read_pcd(path),
    ".e57": lambda path, _: read_e57(path),
    ".bin": read_binary,
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys((".txt", ".xyz", ".csv", ".tsv", ".pts", ".asc"), read_text),
}
_LABEL_FIELDS = ("label", "labels", "l", "class", "scalar_label", "classification", "scalar_classification")
_COLOR_FIELDS = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))


def read_table(path: Path, config: DataConfig) -> PointTable:
    """Return all per-point fields of the file at `path`."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(
            f"{path}: unsupported point cloud format. Convert it to {format_list(list(READERS), len(READERS))}."
        )
    if is_pointcept_scene(path):
        return read_pointcept_scene(path)
    if path.suffix == ".npy" and path.with_name(POINTCEPT_COORDINATES).is_file():
        raise UserError(f"{path}: is one attribute of a Pointcept scene, not a point cloud. Pass its directory.")
    if not config.columns and is_semantic3d_scan(path):
        return read_semantic3d_scan(path)
    return reader(path, config.columns)


def select_label_field(field_names: Collection[str], config: DataConfig) -> str:
    """Return which of a file's lowercase `field_names` holds its labels, or the name under which to add them."""
    if config.label_field:
        return config.label_field.lower()
    return next((name for name in _LABEL_FIELDS if name in field_names), "label")


def find_color_channels(columns: Mapping[str, Any]) -> list[np.ndarray] | None:
    """Return the red, green and blue columns under any of their standard lowercase names, or None."""
    for field_names in _COLOR_FIELDS:
        if all(name in columns for name in field_names):
            return [np.asarray(columns[name]) for name in field_names]
    return None


def read_cloud(
    path: Path,
    config: DataConfig,
    *,
    with_labels: bool,
    with_colors: bool = True,
    with_normals: bool = False,
    field_names: Collection[str] = (),
) -> PointCloud:
    """Read a point cloud, and refuse one in longitude and latitude.

    Args:
        path: A file with a suffix in `READERS`.
        config: Provides `columns`, `label_field`, `colour_bits` and `check_coordinates`.
        with_labels: Whether to require and read the labels, from a field or a separate file. Otherwise all are -1.
        with_colors: Whether to read the colors, if the file has any.
        with_normals: Whether to read the normals, or else compute them from the file's mesh, if it has either.
        field_names: The numeric fields to require and read.

    Returns:
        All points in file order and in the file's unit, with the file's label values.
    """
    if with_labels and (annotations := find_s3dis_annotations(path)):
        cloud = read_s3dis_annotations(annotations)
        return replace(cloud, fields=stack_fields({}, field_names, len(cloud.points), path))
    return convert_table(
        read_table(path, config),
        path,
        config,
        with_labels=with_labels,
        with_colors=with_colors,
        with_normals=with_normals,
        field_names=field_names,
    )


def convert_table(
    table: PointTable,
    path: Path,
    config: DataConfig,
    *,
    with_labels: bool,
    with_colors: bool,
    with_normals: bool = False,
    field_names: Collection[str] = (),
) -> PointCloud:
    """Return the cloud in `table`, which was read from `path`. See `read_cloud`."""
    columns = table.columns
    with wrap_read_errors(path, "a point cloud", KeyError, TypeError):
        point_count = len(columns["x"])
        check_size(point_count, MAX_POINTS, "points")
        points = np.empty((point_count, 3))
        storage = table.storage
        with np.errstate(invalid="ignore"):  # a signaling NaN
            for axis, name in enumerate("xyz"):
                points[:, axis] = columns[name]
        if not (storage.scales or storage.dtypes):
            storage = storage._replace(dtypes=tuple(columns[name].dtype for name in "xyz"))
        if config.check_coordinates:
            check_not_geographic(points, storage, path)
        colors = read_colors(find_color_channels(columns), path, config) if with_colors else None
        if colors is not None and colors.shape != points.shape:
            raise ValueError(f"it has {point_count:,} points and {len(colors):,} colors")
        normals = _read_normals(table, points) if with_normals else None
        labels = (
            _read_labels(columns, path, config) if with_labels and point_count else np.full(point_count, -1, np.int32)
        )
        fields = stack_fields(columns, field_names, point_count, path)
        return PointCloud(points, colors, labels, storage, normals, fields)


def _read_normals(table: PointTable, points: np.ndarray) -> np.ndarray | None:
    normals = find_normals(table.columns, len(points))
    if normals is None and table.faces is not None:
        return compute_mesh_normals(points, table.faces)
    return normals


@np.errstate(invalid="ignore")  # a value beyond int32 differs from its cast, and is rejected
def _read_labels(columns: Mapping[str, Any], path: Path, config: DataConfig) -> np.ndarray:
    """A separate label file takes precedence over a detected field, but not over `config.label_field`."""
    point_count = len(columns["x"])
    label_field = select_label_field(columns, config)
    label_path = None if config.label_field and label_field in columns else find_label_file(path)
    if label_path:
        values = read_label_file(label_path, path, point_count)
    elif label_field in columns:
        values = np.asarray(columns[label_field])
    else:
        raise UserError(_describe_missing_labels(path, label_field, list(columns)))
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, -1)
    elif values.dtype == np.uint32:  # PCL marks an unlabeled point with the largest value, which is -1 as int32
        values = np.where(values == np.iinfo(np.uint32).max, -1, values.astype(np.int64))
    if values.dtype.kind not in "biuf" or values.shape != (point_count,) or (values.astype(np.int32) != values).any():
        source = f"{label_path}:" if label_path else f"{path}: its field {label_field}"
        raise UserError(
            f"{source} does not contain one integer for each point. Store class ids there, or set data.label_field."
        )
    if is_pointcept_scene(path) and not config.label_field:
        return convert_pointcept_labels(values.astype(np.int32), config.classes)
    return values.astype(np.int32)


def _describe_missing_labels(path: Path, label_field: str, field_names: list[str]) -> str:
    if is_nuscenes_scan(path):
        return f"{path}: has no labels. Unpack nuScenes-lidarseg and the tables v1.0-*/ beside samples/."
    if path.suffix.lower() == ".bin":
        return f"{path}: has no labels. Put {path.stem}.label beside it, or into labels/ beside velodyne/ or points/."
    if is_pointcept_scene(path) and label_field == "label":
        return f"{path.parent}: this Pointcept scene has no segment.npy. Add it, or set data.label_field."
    return (
        f"{path}: has no field {label_field}, only {format_list(field_names, 20)}. Set data.label_field to the field "
        f"with the labels, name the columns of a table in data.columns, or put {path.stem}.labels beside the file."
    )


def read_colors(channels: Sequence[np.ndarray] | None, path: Path, config: DataConfig) -> np.ndarray | None:
    """Return the result of `convert_colors` for the `channels` of the file at `path`, or None without any."""
    try:
        return None if channels is None else convert_colors(channels, config.colour_bits)
    except ColorRangeError as error:
        raise UserError(f"{path}: {error}. If these columns are not colors, name them in data.columns.") from None
