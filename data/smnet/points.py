"""Read the labeled geometry of a floor, as a point cloud or a triangle mesh, and sample points on meshes."""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import plyfile

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.io.hdf5 import read_hdf5
from segwright.data.io.ply import open_ply
from segwright.data.listing import read_lines
from segwright.data.smnet.classes import PUBLISHED_CLASSES
from segwright.data.smnet.transforms import create_upright_rotation

POINT_SPACING = 0.01  # meters between the points sampled on a triangle
CHUNK_SIZE = 1 << 21  # points
MAX_STORED_POINTS = 200_000_000
MAX_SAMPLED_POINTS = 4_000_000_000
MAX_POINTS_PER_TRIANGLE = 25 * CHUNK_SIZE


class LabeledGeometry(NamedTuple):
    """N points or N triangles."""

    coordinates: np.ndarray  # (N, 3) for points, or (N, 3, 3) for the vertices of triangles
    labels: np.ndarray  # (N,)
    instances: np.ndarray  # (N,)

    @property
    def is_mesh(self) -> bool:
        return self.coordinates.ndim == 3

    def select(self, selection: np.ndarray | slice) -> "LabeledGeometry":
        """Return the elements that a mask, an index array or a slice selects."""
        return LabeledGeometry(self.coordinates[selection], self.labels[selection], self.instances[selection])


def find_geometry_file(root: Path, floor: str) -> Path | None:
    """Return the point cloud or mesh of `floor` in the dataset at `root`, or None."""
    house, _, level = floor.rpartition("_")
    candidates = [
        root / f"object_point_clouds/{floor}.h5",
        root / f"object_point_clouds/{floor}.ply",
        root / f"meshes/{floor}.ply",
        root / f"mp3d/{house}/{house}_semantic.ply",
        root / f"replica/{floor}/habitat/mesh_semantic.ply",
    ]
    if level.isdecimal():
        candidates.append(root / f"replica/{house}/habitat/mesh_semantic.ply")
    return next((path for path in candidates if path.is_file()), None)


def is_replica_level(path: Path, floor: str) -> bool:
    """Return whether `floor` is one level of the Replica scene `path`, as `apartment_0_0` is of `apartment_0`."""
    return path.parent.name == "habitat" and path.parents[1].name != floor


def read_geometry(path: Path, floor: str, world_to_upright: np.ndarray, class_names: Sequence[str]) -> LabeledGeometry:
    """Read a file from `find_geometry_file`.

    Args:
        path: The point cloud or mesh.
        floor: Name of the floor. Its suffix selects the level of a Matterport3D house.
        world_to_upright: (4, 4) matrix of the floor's sequence, whose world frame the file shares. The meshes of
            Matterport3D and Replica have z up instead.
        class_names: The dataset's classes.

    Returns:
        The elements with finite coordinates, including those of class 0, in a world frame with y up.
    """
    if path.suffix == ".h5":
        geometry = _read_hdf5_points(path)
    elif path.parent.name in ("meshes", "object_point_clouds"):
        geometry = _read_ply(path, ("label", "class"))
    else:
        geometry = _read_object_mesh(path, floor, class_names)
        world_to_upright = create_upright_rotation("z")
    invalid_labels = np.setdiff1d(geometry.labels, np.arange(len(class_names))).tolist()
    if invalid_labels:
        raise UserError(
            f"{path}: has label {invalid_labels[0]}, but the class indices are 0 to {len(class_names) - 1}. "
            "Check classes.txt."
        )
    geometry = geometry.select(np.isfinite(geometry.coordinates).all((1, 2) if geometry.is_mesh else 1))
    return geometry._replace(coordinates=geometry.coordinates @ world_to_upright[:3, :3].T + world_to_upright[:3, 3])


def iterate_point_chunks(geometry: LabeledGeometry, path: Path) -> Iterator[LabeledGeometry]:
    """Yield point clouds of about CHUNK_SIZE points, in order. Meshes are sampled. `path` is for error messages."""
    point_counts = np.ones(len(geometry.labels))
    if geometry.is_mesh:
        edges = geometry.coordinates[:, 1:] - geometry.coordinates[:, :1]
        steps_per_edge = np.linalg.norm(edges, axis=2) / POINT_SPACING + 1
        point_counts = 3 + steps_per_edge.prod(1) / 2
        if point_counts.sum() > MAX_SAMPLED_POINTS or point_counts.max(initial=0) > MAX_POINTS_PER_TRIANGLE:
            raise UserError(
                f"{path}: sampling its triangles would give {point_counts.sum():.2g} points. "
                "Check that its coordinates are in meters."
            )
    chunk_starts = np.flatnonzero(np.diff(point_counts.cumsum() // CHUNK_SIZE)) + 1
    for start, end in pairwise([0, *chunk_starts, len(point_counts)]):
        chunk = geometry.select(slice(start, end))
        yield _sample_triangles(chunk) if chunk.is_mesh else chunk


def _sample_triangles(mesh: LabeledGeometry) -> LabeledGeometry:
    """Return, for each triangle ABC in turn, its vertices and then a regular grid along AB and AC."""
    origins = mesh.coordinates[:, 0]
    edges = mesh.coordinates[:, 1:] - mesh.coordinates[:, :1]
    lengths = np.linalg.norm(edges, axis=2)
    directions = edges / lengths.clip(1e-30)[..., None]

    # Scan lines start on AB and run parallel to AC.
    line_triangles, line_offsets = _subdivide_lengths(lengths[:, 0])
    ab_lengths = lengths[line_triangles, 0]
    line_lengths = (ab_lengths - line_offsets) * lengths[line_triangles, 1] / ab_lengths
    point_lines, point_offsets = _subdivide_lengths(line_lengths)
    point_triangles = line_triangles[point_lines]
    grid_points = (
        origins[point_triangles]
        + line_offsets[point_lines, None] * directions[point_triangles, 0]
        + point_offsets[:, None] * directions[point_triangles, 1]
    )

    triangle_indices = np.concatenate([np.arange(len(origins)).repeat(3), point_triangles])
    order = triangle_indices.argsort(kind="stable")
    coordinates = np.concatenate([mesh.coordinates.reshape(-1, 3), grid_points])[order]
    triangle_indices = triangle_indices[order]
    return LabeledGeometry(coordinates, mesh.labels[triangle_indices], mesh.instances[triangle_indices])


def _subdivide_lengths(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every multiple of POINT_SPACING in [0, length) for each length, as (index into `lengths`, offset)."""
    step_counts = np.ceil(lengths / POINT_SPACING).astype(np.int64)
    length_indices = np.arange(len(step_counts)).repeat(step_counts)
    first_steps = step_counts.cumsum() - step_counts
    return length_indices, (np.arange(len(length_indices)) - first_steps[length_indices]) * POINT_SPACING


def _read_hdf5_points(path: Path) -> LabeledGeometry:
    with read_hdf5(path, "labeled points") as file:
        check_size(file["vertices"].size // 3, MAX_STORED_POINTS, "points")
        labels = np.ravel(file["sem_ids"])
        coordinates = np.array(file["vertices"])
        if coordinates.shape == (3, len(labels)) and len(labels) != 3:  # as MATLAB stores a matrix of points
            coordinates = coordinates.T
        if coordinates.ndim > 1 and coordinates.size and coordinates.shape[-1] != 3:
            raise ValueError(f"expected vertices of shape ({len(labels)}, 3), got {coordinates.shape}")
        coordinates = coordinates.reshape(len(labels), 3)
        return LabeledGeometry(coordinates, labels, np.ravel(file.get("obj_ids", labels)))


def _read_object_mesh(path: Path, floor: str, class_names: Sequence[str]) -> LabeledGeometry:
    """Read a Matterport3D or Replica mesh, and map its object ids to class indices. Other objects get class 0."""
    mesh = _read_ply(path, ("object_id",))
    if path.name == "mesh_semantic.ply":
        object_categories = _read_replica_categories(path, class_names)
    else:
        object_categories = _read_matterport_categories(path, level=floor.rpartition("_")[2])
    object_ids, object_indices = np.unique(mesh.labels, return_inverse=True)
    object_labels = np.zeros(len(object_ids), np.int64)
    for index, object_id in enumerate(object_ids.tolist()):
        if object_categories.get(object_id) in class_names:
            object_labels[index] = class_names.index(object_categories[object_id])
    return LabeledGeometry(mesh.coordinates, object_labels[object_indices], mesh.labels)


def _read_ply(path: Path, label_properties: tuple[str, ...]) -> LabeledGeometry:
    """Read a point cloud or a mesh. If faces have no labels, each takes the label of its first vertex."""
    with wrap_read_errors(path, "a labeled PLY file", plyfile.PlyParseError, KeyError, IndexError):
        ply = open_ply(path)
        vertices = ply["vertex"].data
        faces = ply["face"].data if "face" in ply and ply["face"].count else None
        coordinates = np.column_stack([vertices[axis] for axis in "xyz"]).astype(np.float64)
        face_labels = None if faces is None else _find_property(faces, label_properties)
        labels = _find_property(vertices, label_properties) if face_labels is None else face_labels
        if labels is None:
            raise ValueError(f"neither its faces nor its vertices have a property {label_properties[0]}")
        if faces is not None:
            polygons = faces["vertex_indices" if "vertex_indices" in faces.dtype.names else "vertex_index"]
            face_indices, triangles = _triangulate_polygons(polygons)
            coordinates = coordinates[triangles]
            labels = labels[triangles[:, 0] if face_labels is None else face_indices]
    return LabeledGeometry(coordinates, labels, labels)


def _find_property(element: np.ndarray, property_names: tuple[str, ...]) -> np.ndarray | None:
    for name in element.dtype.names or ():
        if name.lower() in property_names:
            return np.array(element[name])
    return None


def _triangulate_polygons(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygon index (T,) and the vertex indices (T, 3) of each triangle of a fan triangulation."""
    if polygons.dtype != object:
        return np.arange(len(polygons)), polygons
    rows = []
    for polygon_index, polygon in enumerate(polygons):
        for corner in range(1, len(polygon) - 1):
            rows.append((polygon_index, polygon[0], polygon[corner], polygon[corner + 1]))
    table = np.array(rows)
    return table[:, 0], table[:, 1:]


def _read_matterport_categories(mesh_path: Path, level: str) -> dict[int, str]:
    """Return the category name of each object id on one level of a Matterport3D house."""
    path = mesh_path.with_name(f"{mesh_path.parent.name}.house")
    rows = [line.split() for line in read_lines(path, "a Matterport3D house")]
    with wrap_read_errors(path, "a Matterport3D house", IndexError):
        regions = {row[1] for row in rows if row[0] == "R" and row[2] == level}
        categories = {}
        for row in rows:
            if row[0] == "C":
                # Column 5 is the mpcat40 name. For its two generic groups, column 3 has the specific name.
                categories[row[1]] = row[3] if row[5] in ("appliances", "furniture") else row[5]
        if not regions:
            raise ValueError(f"it has no level {level}")
        return {int(row[1]): categories.get(row[3], "") for row in rows if row[0] == "O" and row[2] in regions}


def _read_replica_categories(mesh_path: Path, class_names: Sequence[str]) -> dict[int, str]:
    """Return the name of each object id in a Replica scene: its own if that is a class, or the published."""
    path = mesh_path.with_name("info_semantic.json")
    published_names: dict[str, str] = {}
    for class_name, class_info in PUBLISHED_CLASSES.items():
        published_names |= dict.fromkeys(class_info.replica_names, class_name)
    published_names |= {name: name for name in class_names}
    with wrap_read_errors(path, "Replica's objects", KeyError, TypeError):
        objects = json.loads(path.read_bytes())["objects"]
        return {entry["id"]: published_names.get(entry["class_name"], entry["class_name"]) for entry in objects}
