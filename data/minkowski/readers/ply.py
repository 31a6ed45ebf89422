"""PLY point clouds."""

from pathlib import Path

import numpy as np
import plyfile

from segwright.common.errors import wrap_read_errors
from segwright.data.io.ply import open_ply
from segwright.data.minkowski.readers.table import PointTable, get_record_columns, set_prediction_fields


def read_ply(path: Path) -> PointTable:
    """Return the properties of the `vertex` element. A labeled copy keeps the other elements."""
    with wrap_read_errors(path, "a PLY file", plyfile.PlyParseError, KeyError):
        ply = open_ply(path)
        vertices = ply["vertex"]

    def write_copy(
        output_path: Path, field_name: str, values: np.ndarray, confidence: np.ndarray | None = None
    ) -> None:
        list_fields = [field for field in vertices.properties if isinstance(field, plyfile.PlyListProperty)]
        labeled_vertices = plyfile.PlyElement.describe(
            set_prediction_fields(vertices.data, field_name, values, confidence),
            "vertex",
            len_types={field.name: field.len_dtype for field in list_fields},
            val_types={field.name: field.val_dtype for field in list_fields},
        )
        elements = [labeled_vertices if element is vertices else element for element in ply]
        plyfile.PlyData(elements, ply.text, ply.byte_order, ply.comments, ply.obj_info).write(output_path)

    face_columns = get_record_columns(ply["face"].data) if "face" in ply else {}
    faces = face_columns.get("vertex_indices", face_columns.get("vertex_index"))
    return PointTable(get_record_columns(vertices.data), write_copy, faces=faces)


def write_ply(
    path: Path,
    points: np.ndarray,
    colors: np.ndarray,
    labels: np.ndarray,
    coordinate_dtype: str = "<f4",
    normals: np.ndarray | None = None,
) -> None:
    """Write `points` (N, 3), 8-bit `colors` (N, 3) and 8-bit `labels` (N,) in the layout of the prepared benchmarks."""
    fields = [(axis, coordinate_dtype) for axis in "xyz"] + [(name, "u1") for name in ("red", "green", "blue", "label")]
    columns = [*points.T, *colors.T, labels]
    if normals is not None:
        fields += [(name, "<f4") for name in ("nx", "ny", "nz")]
        columns += list(normals.T)
    vertices = np.rec.fromarrays(columns, np.dtype(fields))
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], byte_order="<").write(path)
