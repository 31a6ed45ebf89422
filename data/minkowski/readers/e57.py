"""E57 point clouds: all scans of a file, moved by their poses into the file's coordinate system."""

from pathlib import Path
from typing import Any

import numpy as np
import plyfile
import scipy

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.minkowski.cloud import GRAY, convert_colors
from segwright.data.minkowski.coordinates import CoordinateStorage
from segwright.data.minkowski.readers.table import MAX_POINTS, PointTable, set_prediction_fields

_CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLOR_FIELDS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}


def read_e57(path: Path) -> PointTable:
    """Return the points in record order, with the index of their scan as `scan`. An invalid point is NaN.

    The standard has no label field, so a labeled copy is a PLY file.
    """
    try:
        import pye57
    except ImportError:
        raise UserError(f"{path}: E57 files need an extra. Run `pip install 'segwright[e57]'`.") from None
    with wrap_read_errors(path, "an E57 file", KeyError):
        path.stat()  # libE57 would report a missing file as corrupt
        try:
            with pye57.E57(str(path)) as file:
                headers = [file.get_header(index) for index in range(file.scan_count)]
                check_size(sum(header.point_count for header in headers), MAX_POINTS, "points")
                scans = {index: _read_scan(file, header) for index, header in enumerate(headers) if header.point_count}
                dtypes = _get_coordinate_dtypes([headers[index] for index in scans])
        except pye57.libe57.E57Exception as error:
            raise ValueError(str(error).strip().partition("\n")[0]) from None
    columns = _concatenate_scans(scans)

    def write_copy(
        output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        records = np.rec.fromarrays(list(columns.values()), names=list(columns))
        vertices = plyfile.PlyElement.describe(set_prediction_fields(records, field_name, values, confidence), "vertex")
        plyfile.PlyData([vertices], byte_order="<").write(output_path)

    return PointTable(columns, write_copy, CoordinateStorage(units=(1, 1, 1), dtypes=dtypes))


def _read_scan(file: Any, header: Any) -> dict[str, np.ndarray]:
    fields = _read_numeric_fields(file, header)
    if all(name in fields for name in _CARTESIAN_FIELDS):
        points = np.column_stack([fields.pop(name) for name in _CARTESIAN_FIELDS])
        invalid_states = fields.pop("cartesianInvalidState", None)
    else:
        ranges, azimuths, elevations = (fields.pop(name) for name in _SPHERICAL_FIELDS)
        directions = [np.cos(elevations) * np.cos(azimuths), np.cos(elevations) * np.sin(azimuths), np.sin(elevations)]
        points = ranges[:, None] * np.column_stack(directions)
        invalid_states = fields.pop("sphericalInvalidState", None)
    if invalid_states is not None:
        points[invalid_states != 0] = np.nan
    # By name, since the order of a structure's children is arbitrary
    if header.node.isDefined("pose/rotation"):
        quaternion = [header["pose"]["rotation"][name].value() for name in "xyzw"]
        points = scipy.spatial.transform.Rotation.from_quat(quaternion).apply(points)
    if header.node.isDefined("pose/translation"):
        points += [header["pose"]["translation"][name].value() for name in "xyz"]

    columns = dict(zip("xyz", points.T, strict=True))
    if all(name in fields for name in _COLOR_FIELDS):
        colors = _convert_scan_colors(header, {name: fields.pop(name) for name in _COLOR_FIELDS})
        if colors is not None:
            columns |= dict(zip(_COLOR_FIELDS.values(), colors.T, strict=True))
    # The field of an extension has a namespace prefix, as in `las:classification`.
    return {**columns, **{name.rpartition(":")[2].lower(): values for name, values in fields.items()}}


def _read_numeric_fields(file: Any, header: Any) -> dict[str, np.ndarray]:
    """Read into float64 buffers. `E57.read_scan` omits extensions and invalid points, and fails on 16-bit colors."""
    from pye57 import libe57

    prototype = libe57.StructureNode(header.points.prototype())
    numeric_types = (libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode)
    names = [name for name in header.point_fields if isinstance(prototype[name], numeric_types)]
    fields = {name: np.empty(header.point_count) for name in names}
    buffers = libe57.VectorSourceDestBuffer()
    for name, values in fields.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
    reader = header.points.reader(buffers)
    read_count = reader.read()
    reader.close()
    if read_count != header.point_count:
        raise ValueError(f"a scan ends after {read_count:,} of its {header.point_count:,} points")
    return fields


def _convert_scan_colors(header: Any, channels: dict[str, np.ndarray]) -> np.ndarray | None:
    """Return uint8 colors (N, 3), scaled by the scan's `colorLimits` if it has them, or None if all are zero."""
    fractions = []
    for name, values in channels.items():
        if not header.node.isDefined(f"colorLimits/{name}Maximum"):
            return convert_colors(list(channels.values()))
        lower, upper = (_get_node_value(header["colorLimits"][name + bound]) for bound in ("Minimum", "Maximum"))
        if not lower <= values.min() <= values.max() <= upper or lower == upper:
            return convert_colors(list(channels.values()))
        fractions.append((values - lower) / (upper - lower))
    return convert_colors(fractions)


def _get_node_value(node: Any) -> float:
    from pye57 import libe57

    return float(node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value())


def _get_coordinate_dtypes(headers: list[Any]) -> tuple[np.dtype, ...]:
    """Return float32 for each axis if a scan stores final coordinates in single precision, and otherwise ()."""
    from pye57 import libe57

    for header in headers:
        if "cartesianX" in header.point_fields and not header.translation.any():
            node = libe57.StructureNode(header.points.prototype())["cartesianX"]
            if isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE:
                return (np.dtype(np.float32),) * 3
    return ()


def _concatenate_scans(scans: dict[int, dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Where a scan lacks a field of the others, its colors are gray and other values are NaN."""
    if not scans:
        return dict.fromkeys("xyz", np.empty(0))
    columns = {}
    for name in dict.fromkeys(name for scan in scans.values() for name in scan):
        fill_value = np.uint8(GRAY) if name in _COLOR_FIELDS.values() else np.nan
        chunks = [scan[name] if name in scan else np.full(len(scan["x"]), fill_value) for scan in scans.values()]
        columns[name] = np.concatenate(chunks)
    columns["scan"] = np.repeat(np.array(list(scans), np.int32), [len(scan["x"]) for scan in scans.values()])
    return columns
