"""Normals that are read, computed from a mesh, or estimated."""

import laspy
import numpy as np
import plyfile
import pytest

from segwright.common.errors import UserError
from segwright.data.minkowski import normals as normals_module
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.normals import estimate_normals
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.ply import write_ply
from support.point_files import UTM_OFFSET, write_array, write_las

POINTS = np.array([[0, 0, 0], [4, 0, 0], [0, 1, 0], [0, 0, 1], [4, 1, 0], [9, 9, 9.0]]) + 500
STORED_NORMALS = np.array([[0, 0, 2], [3, 4, 0], [0, -1, 0], [0, 0, 0], [np.nan] * 3, [1, 0, 0]])
UNIT_NORMALS = [[0, 0, 1], [0.6, 0.8, 0], [0, -1, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0]]


def read_normals(path):
    return read_cloud(path, DataConfig(), with_labels=False, with_normals=True).normals


def write_mesh(path, faces, *, text=False):
    face_records = np.empty(len(faces), [("vertex_indices", object)])
    for index, face in enumerate(faces):
        face_records["vertex_indices"][index] = np.array(face, np.int32)
    vertices = plyfile.PlyElement.describe(np.rec.fromarrays(POINTS.T, names="x,y,z"), "vertex")
    plyfile.PlyData([vertices, plyfile.PlyElement.describe(face_records, "face")], text).write(path)
    return path


def write_cloud_with_normals(path):
    rows = np.hstack([POINTS, STORED_NORMALS])
    if path.suffix == ".ply":
        write_ply(path, POINTS, np.zeros((6, 3)), np.zeros(6), normals=STORED_NORMALS)
    elif path.suffix == ".pcd":
        header = "FIELDS x y z normal_x normal_y normal_z\nSIZE 4 4 4 4 4 4\nTYPE F F F F F F\nCOUNT 1 1 1 1 1 1\n"
        np.savetxt(path, rows, header=f"VERSION 0.7\n{header}WIDTH 6\nHEIGHT 1\nPOINTS 6\nDATA ascii", comments="")
    elif path.suffix == ".las":
        las = laspy.read(write_las(path, POINTS, np.ones(6, np.uint8)))
        for axis, values in zip("XYZ", STORED_NORMALS.T, strict=True):
            las.add_extra_dim(laspy.ExtraBytesParams(f"Normal{axis}", np.float64))
            las[f"Normal{axis}"] = values
        las.write(path)
    elif path.suffix == ".npz":
        np.savez(path, points=POINTS, normals=STORED_NORMALS)
    elif path.suffix == ".csv":
        np.savetxt(path, rows, delimiter=",", header="X,Y,Z,Nx,Ny,Nz", comments="")
    else:
        write_array(path, POINTS)
        write_array(path.with_name("normal.npy"), STORED_NORMALS)
    return path


@pytest.mark.parametrize("name", ["a.ply", "a.pcd", "a.las", "a.npz", "a.csv", "coord.npy"])
def test_stored_normals_get_unit_length(name, tmp_path):
    np.testing.assert_allclose(read_normals(write_cloud_with_normals(tmp_path / name)), UNIT_NORMALS, atol=1e-6)


def test_zero_normals_count_as_missing(tmp_path):
    np.savez(tmp_path / "a.npz", points=POINTS, normals=np.zeros((6, 3)))
    assert read_normals(tmp_path / "a.npz") is None


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("floor_faces", [[(0, 1, 4), (0, 4, 2)], [(0, 1, 4, 2)]])
def test_mesh_normals_are_weighted_by_area(floor_faces, text, tmp_path):
    normals = read_normals(write_mesh(tmp_path / "a.ply", [*floor_faces, (0, 2, 3)], text=text))
    np.testing.assert_allclose(normals[0], np.array([0.5, 0, 4]) / np.hypot(0.5, 4), atol=1e-6)
    assert normals[[1, 3, 5]].tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_face_with_invalid_vertex_index_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.ply.*vertices 0 to 6 of 6"):
        read_normals(write_mesh(tmp_path / "a.ply", [(0, 1, 6)]))


def sample_room(*, with_ceiling):
    """Return noisy points on the faces of a box, and their inward normals."""
    rng = np.random.default_rng(0)
    fractions = rng.random((12_000, 3))
    axes = rng.integers(3, size=len(fractions))
    sides = rng.integers(2, size=len(fractions))
    fractions[np.arange(len(fractions)), axes] = sides
    normals = np.eye(3)[axes] * (1 - 2 * sides[:, None])
    is_kept = (normals[:, 2] >= 0) | with_ceiling
    return (fractions * (4, 3, 2.5) + rng.normal(0, 0.003, fractions.shape))[is_kept], normals[is_kept]


@pytest.mark.parametrize("block_size", [normals_module.BLOCK_SIZE, 3000])
@pytest.mark.parametrize("with_ceiling", [False, True])
def test_estimated_normals_point_into_the_room(with_ceiling, block_size, monkeypatch):
    monkeypatch.setattr(normals_module, "BLOCK_SIZE", block_size)
    points, expected = sample_room(with_ceiling=with_ceiling)
    cosines = (estimate_normals(points + UTM_OFFSET, 0.05) * expected).sum(1)
    assert (cosines > 0).mean() > 0.99
    assert np.median(cosines) > 0.999


@pytest.mark.parametrize("amplitude", [0, 4])
def test_estimated_normals_of_terrain_point_up(amplitude):
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 60, (5000, 3))
    points[:, 2] = amplitude * np.sin(points[:, 0] / 5) + rng.normal(0, 0.02, len(points))
    assert (estimate_normals(points, 0.5)[:, 2] > 0).all()


def test_estimated_normals_face_the_sensor():
    points, _ = sample_room(with_ceiling=True)
    normals = estimate_normals(points, 0.05, sensor_position=np.array([2, 1.5, -10]))
    assert (normals[points[:, 2] < 0.01, 2] < 0).mean() > 0.95


def test_too_few_points_get_zero_normals():
    assert not estimate_normals(POINTS[:2], 0.1).any()
    assert estimate_normals(POINTS[:0], 0.1).shape == (0, 3)
