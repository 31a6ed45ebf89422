"""Surface normals: found among a file's fields, computed from its mesh, or estimated from the points."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from segwright.data.minkowski.voxelize import compute_bounds, voxelize

NORMAL_FIELDS = (
    ("nx", "ny", "nz"),
    ("normal_x", "normal_y", "normal_z"),
    ("normalx", "normaly", "normalz"),
    ("normal x", "normal y", "normal z"),
    ("scalar_nx", "scalar_ny", "scalar_nz"),
)
_VECTOR_FIELDS = ("normals", "normal")  # of shape (N, 3)
NEIGHBOR_COUNT = 16
BLOCK_SIZE = 2**18  # voxels whose neighbor graph is in memory at once
# The cost of orienting a region by the viewpoint. An edge between neighbors costs 1 - |cos| of their normals' angle.
_VIEWPOINT_COST = 0.02
_CEILING_GRID_SIZE = 16
_CEILING_BAND = 0.2  # the top and bottom fraction of a room's height in which its ceiling and floor lie
_MIN_HORIZONTAL_COSINE = 0.9


def find_normals(columns: Mapping[str, Any], point_count: int) -> np.ndarray | None:
    """Return the normals among the lowercase `columns`, as `normalize_vectors` does, or None if there are none."""
    vectors = next((np.asarray(columns[name]) for name in _VECTOR_FIELDS if np.ndim(columns.get(name, 0)) == 2), None)
    for field_names in NORMAL_FIELDS:
        if vectors is None and all(name in columns for name in field_names):
            vectors = np.stack([np.asarray(columns[name]) for name in field_names], 1)
    if vectors is None:
        return None
    if vectors.shape != (point_count, 3):
        raise ValueError(f"expected normals of shape ({point_count}, 3), got {vectors.shape}")
    return normalize_vectors(vectors)


@np.errstate(over="ignore", invalid="ignore")
def normalize_vectors(vectors: np.ndarray) -> np.ndarray | None:
    """Return float32 unit vectors (N, 3), with 0 for a zero or non-finite vector; None if all are such."""
    vectors = np.array(vectors, np.float64)
    lengths = np.linalg.norm(vectors, axis=1)
    is_valid = np.isfinite(lengths) & (lengths > 0)
    if not is_valid.any():
        return None
    vectors[~is_valid] = 0
    lengths[~is_valid] = 1
    return np.asarray(vectors / lengths[:, None], np.float32)


def compute_mesh_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray | None:
    """Return the area-weighted sum of the normals of each vertex's faces, as `normalize_vectors` does.

    Args:
        points: The vertices, of shape (N, 3).
        faces: Counterclockwise vertex indices: an array of shape (F, 3), or an object array of F polygons.
    """
    polygon_groups: dict[int, list[np.ndarray]] = {}
    if faces.ndim == 1:
        for polygon in faces:
            polygon_groups.setdefault(len(polygon), []).append(polygon)
    sums = np.zeros_like(points)
    for polygons in [faces] if faces.ndim == 2 else map(np.stack, polygon_groups.values()):
        if not polygons.size:
            continue
        if polygons.min() < 0 or polygons.max() >= len(points):
            raise ValueError(f"its faces index vertices {polygons.min()} to {polygons.max()} of {len(points):,}")
        edges = points[polygons[:, 1:]] - points[polygons[:, :1]]
        area_vectors = np.nan_to_num(np.cross(edges[:, :-1], edges[:, 1:]).sum(1))
        for corner_indices in polygons.T:
            np.add.at(sums, corner_indices, area_vectors)
    return normalize_vectors(sums)


def estimate_normals(points: np.ndarray, voxel_size: float, sensor_position: np.ndarray | None = None) -> np.ndarray:
    """Estimate normals that point into the free space from which the surfaces were scanned.

    A plane is fitted to the nearest voxel centroids of each voxel. Signs are propagated along a minimum spanning tree
    of the neighbor graph (Hoppe et al., 1992), and each smooth region then faces a viewpoint.

    Args:
        points: Finite float64 coordinates of shape (N, 3), with z up.
        voxel_size: All points of a voxel get the same normal.
        sensor_position: If given, each normal faces this point. The default viewpoint is the center of a room with a
            ceiling, and above any other cloud.

    Returns:
        Float32 unit vectors of shape (N, 3); zeros if the points fill fewer than 3 voxels.
    """
    origin = compute_bounds(points)[0]
    points = points - origin
    grid = voxelize(points, voxel_size)
    if len(grid.coords) < 3:
        return np.zeros(points.shape, np.float32)
    point_counts = np.bincount(grid.voxel_indices)
    centroids = np.stack([np.bincount(grid.voxel_indices, column) / point_counts for column in points.T], 1)
    tree = scipy.spatial.KDTree(centroids)
    # The tree's leaves are in spatial order, so a slice of them is a compact block.
    blocks = np.array_split(tree.indices, -(-len(centroids) // BLOCK_SIZE))
    normals = np.empty(centroids.shape, np.float32)
    neighbor_indices = np.empty((len(centroids), min(NEIGHBOR_COUNT, len(centroids))), np.int32)
    for block in blocks:
        neighbor_indices[block] = tree.query(centroids[block], neighbor_indices.shape[1])[1]
        normals[block] = _fit_planes(centroids[neighbor_indices[block]])
    viewpoint = _find_viewpoint(centroids, normals) if sensor_position is None else sensor_position - origin
    for block in blocks:
        directions = viewpoint - centroids[block]
        cosines = (normals[block] * directions).sum(1) / np.linalg.norm(directions, axis=1).clip(1e-12)
        if sensor_position is None:
            cosines = _propagate_signs(normals, block, neighbor_indices[block], cosines)
        normals[block[cosines < 0]] *= -1
    return np.asarray(normals[grid.voxel_indices])


def _fit_planes(neighborhoods: np.ndarray) -> np.ndarray:
    """Return the direction of least variance (V, 3) of each of the `neighborhoods` (V, K, 3)."""
    offsets = neighborhoods - neighborhoods.mean(1, keepdims=True)
    return np.asarray(np.linalg.eigh(offsets.mT @ offsets).eigenvectors[:, :, 0])


def _find_viewpoint(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the center of a room, in which most columns have a ceiling above a floor, or a point above the cloud."""
    lower, upper = np.quantile(points, [0.005, 0.995], axis=0)
    extent = (upper - lower).clip(1e-12)
    fractions = ((points - lower) / extent).clip(0, 1 - 1e-9)
    columns = (fractions[:, :2] * _CEILING_GRID_SIZE).astype(int) @ [_CEILING_GRID_SIZE, 1]
    is_horizontal = np.abs(normals[:, 2]) > _MIN_HORIZONTAL_COSINE
    ceiling_columns = columns[is_horizontal & (fractions[:, 2] > 1 - _CEILING_BAND)]
    floor_columns = columns[is_horizontal & (fractions[:, 2] < _CEILING_BAND)]
    viewpoint: np.ndarray = (lower + upper) / 2
    is_flat = extent[2] < 0.01 * extent.max()  # the noise of one plane fills both bands
    if is_flat or len(np.intersect1d(ceiling_columns, floor_columns)) < len(np.unique(columns)) / 2:
        viewpoint[2] = upper[2] + extent[:2].max() / 2
    return viewpoint


def _propagate_signs(
    normals: np.ndarray, block: np.ndarray, neighbor_indices: np.ndarray, cosines: np.ndarray
) -> np.ndarray:
    """Return a value (B,) for each voxel of `block`, which is negative if its normal must be flipped.

    Args:
        normals: Of all voxels, of shape (V, 3).
        block: The indices of B voxels.
        neighbor_indices: The neighbors of those among all voxels, of shape (B, K).
        cosines: Of the angle between each of their normals and the direction to the viewpoint, of shape (B,).
    """
    root = len(block)  # a node for the viewpoint
    nodes = np.arange(root)
    local_indices = np.full(len(normals), -1, np.int32)
    local_indices[block] = nodes
    normals = normals[block]
    targets = local_indices[neighbor_indices[:, 1:]]
    sources = np.nonzero(targets >= 0)[0]
    targets = targets[targets >= 0]
    edge_costs = 1.001 - np.abs((normals[sources] * normals[targets]).sum(1))  # a cost of 0 would remove the edge
    costs = np.concatenate([edge_costs, _VIEWPOINT_COST + 1 - np.abs(cosines)])
    # SciPy 1.13's spanning tree takes only 32-bit indices.
    edge_sources = np.concatenate([sources, nodes], dtype=np.int32)
    edges = (edge_sources, np.concatenate([targets, np.full(root, root)], dtype=np.int32))
    tree = scipy.sparse.csgraph.minimum_spanning_tree(
        scipy.sparse.csr_array((costs, edges), shape=(root + 1, root + 1))
    )
    parents = scipy.sparse.csgraph.breadth_first_order(tree, root, directed=False)[1][:root]
    parents = np.where(parents == root, nodes, parents)
    signs = np.where((normals * normals[parents]).sum(1) < 0, -1, 1)
    while (parents != parents[parents]).any():  # pointer jumping, until each parent is the first node of its region
        signs *= signs[parents]
        parents = parents[parents]
    region_votes = np.bincount(parents, signs * cosines)
    return np.asarray(signs * np.where(region_votes[parents] < 0, -1, 1))
