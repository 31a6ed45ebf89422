"""Every supported file format is read like the reference file, and is written back with its other fields."""

import laspy
import numpy as np
import plyfile
import pytest

from segwright.common.errors import UserError
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud, read_table
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.synthetic import generate_room
from support.commands import invoke_cli
from support.recorded import get_external_test_file

_points, _colors, LABELS = generate_room(np.random.default_rng(0), (1, 1), 60)
POINTS = np.round(_points + np.array([665187, 5648349, 240]), 3)
COLORS = _colors.astype(np.uint8)
ROWS = np.column_stack([POINTS, COLORS, LABELS])

SAMPLE_ERRORS = {"meshlab_ascii_mesh.ply": "element 'face': row 0", "pyntcloud_bool_field.ply": "'bool'"}
SAMPLE_POINT_COUNTS = {
    "kitchen_fused.ply": 122056,
    "cgal_labelled_double.ply": 22300,
    "simple.laz": 1065,
    "mvk-thin.las": 6280,
}


def create_text_writer(header="", separator=" ", line_end="\n", rows=ROWS, decimal_mark="."):
    lines = [separator.join(repr(value).replace(".", decimal_mark) for value in row) for row in rows.tolist()]
    return lambda path: path.write_bytes((header + line_end.join(lines) + line_end).encode())


def write_las(path):
    cloud = laspy.create(point_format=3)
    cloud.header.scales = [0.001] * 3
    cloud.header.offsets = POINTS.min(0).round()
    cloud.x, cloud.y, cloud.z = POINTS.T
    cloud.red, cloud.green, cloud.blue = COLORS.T.astype(np.uint16) * 257
    cloud.classification = LABELS
    cloud.intensity = np.arange(len(LABELS))
    cloud.write(path)


def write_ascii_mesh(path):
    vertices = np.rec.fromarrays([*POINTS.T, *(COLORS.T / 255), LABELS * 1.0], names="X,Y,Z,r,g,b,scalar_Label")
    faces = np.array([([0, 1, 2],), ([0, 1, 2, 3],)], [("vertex_indices", object)])
    elements = [plyfile.PlyElement.describe(vertices, "vertex"), plyfile.PlyElement.describe(faces, "face")]
    plyfile.PlyData(elements, text=True).write(path)


WRITERS = {
    "binary.ply": lambda path: write_ply(path, POINTS, COLORS, LABELS, "<f8"),
    "mesh.PLY": write_ascii_mesh,
    "a.las": write_las,
    "a.laz": write_las,
    "unnamed.npy": lambda path: np.save(path, ROWS),
    "named.npy": lambda path: np.save(path, np.rec.fromarrays(ROWS.T, names="x,y,z,red,green,blue,class")),
    "a.npz": lambda path: np.savez(path, points=POINTS, colors=COLORS, labels=LABELS[:, None]),
    "unnamed.xyz": create_text_writer(),
    "windows.csv": create_text_writer('\ufeff"X","Y","Z","R","G","B","Label"\r\n', ",", "\r\n\r\n"),
    "german é.csv": create_text_writer("My scan;;\nx;y;z;r;g;b;class\n", ";", ";\n", decimal_mark=","),
    "cloudcompare.txt": create_text_writer("//X\tY\tZ\tR\tG\tB\tClassification\n1234\n", "\t"),
    "pandas.csv": create_text_writer(",x,y,z,r,g,b,label\n", ",", rows=np.column_stack([range(len(ROWS)), ROWS])),
    "spaces.asc": create_text_writer("//X Y Z R G B Label of mine\n"),
    "numpy.txt": create_text_writer("# label z y x b g r\n", rows=ROWS[:, [6, 2, 1, 0, 5, 4, 3]]),
}


@pytest.fixture(scope="module")
def expected_labels(demo_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    WRITERS["binary.ply"](directory / "a.ply")
    invoke_cli("predict", "minkowski", demo_run, directory / "a.ply", "--out", directory / "out")
    return plyfile.PlyData.read(directory / "out/clouds/a.ply")["vertex"]["label"]


@pytest.mark.parametrize("name", WRITERS)
def test_format_is_read_and_written(name, demo_run, expected_labels, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    cloud = read_cloud(path, DataConfig(), with_labels=True)
    np.testing.assert_allclose(cloud.points, POINTS, atol=1e-8, rtol=0)
    assert np.array_equal(cloud.colors, COLORS)
    assert np.array_equal(cloud.labels, LABELS)

    invoke_cli("predict", "minkowski", demo_run, path, "--out", tmp_path / "out")
    output_path = tmp_path / "out/clouds" / name
    output_config = DataConfig(columns="x,y,z,red,green,blue,truth,label" if name.startswith("unnamed") else ())
    assert (read_cloud(output_path, output_config, with_labels=True).labels == expected_labels).mean() > 0.98
    input_columns = read_table(path, DataConfig()).columns
    output_columns = read_table(output_path, output_config).columns
    changed_fields = [key for key in input_columns if not np.array_equal(input_columns[key], output_columns[key])]
    assert len(changed_fields) == 1
    assert (tmp_path / f"out/pictures/{name}.png").exists()


@pytest.mark.parametrize("name", ["binary.ply", "mesh.PLY", "a.las", "a.laz", "unnamed.npy", "a.npz"])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.5])
def test_truncated_file_is_named_in_error(name, fraction, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name}: cannot be read"):
        read_cloud(path, DataConfig(), with_labels=True)


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "a.npy", np.array([print], object))
    np.savez(tmp_path / "a.npz", points=np.array([print], object))
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="cannot be read"):
            read_cloud(path, DataConfig(), with_labels=False)


def test_normals_are_not_read_as_colors(tmp_path):
    create_text_writer(rows=np.column_stack([POINTS, COLORS / 128 - 1]))(tmp_path / "a.xyz")
    with pytest.raises(UserError, match=r"data\.columns"):
        read_cloud(tmp_path / "a.xyz", DataConfig(), with_labels=False)


def test_ambiguous_tables_are_rejected(tmp_path):
    create_text_writer("id,easting,northing,height\n", ",", rows=ROWS[:, :4])(tmp_path / "a.csv")
    np.save(tmp_path / "b.npy", POINTS.T)
    np.savez(tmp_path / "c.npz", points=POINTS[1:], colors=COLORS)
    (tmp_path / "d.csv").write_text("x,y,z\n#DIV/0!,2,3\n1,2,3")
    messages = {"a.csv": "has no columns x", "b.npy": "expected shape", "c.npz": r"and \S+ colors", "d.csv": "#DIV"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            read_cloud(tmp_path / name, DataConfig(), with_labels=False)


def test_predict_handles_empty_single_point_and_non_finite_clouds(demo_run, tmp_path):
    for name, text in {"empty.xyz": "", "one.xyz": "1 2 3", "nan.xyz": "1 2 3\nnan nan nan\n1 2 4"}.items():
        (tmp_path / name).write_text(text)
    output = invoke_cli("predict", "minkowski", demo_run, tmp_path, "--out", tmp_path / "out", "coloured=true")
    assert "empty.xyz: has no points" in output
    assert "2 of 3 clouds" in output
    assert np.loadtxt(tmp_path / "out/clouds/nan.xyz")[1, 3] == 255
    voxel_centers = read_cloud(tmp_path / "out/coloured/nan.xyz_voxel.ply", DataConfig(), with_labels=False).points
    np.testing.assert_allclose(voxel_centers, [[1.05, 2.05, 3.05], [1.05, 2.05, 4.05]])


def test_predict_keeps_fields_of_real_files(demo_run, tmp_path):
    paths = sorted(get_external_test_file("samples/points").glob("*/*"))
    assert len(paths) == 24
    for path in paths:
        arguments = ("predict", "minkowski", demo_run, path, "--out", tmp_path)
        if path.name in SAMPLE_ERRORS:
            assert SAMPLE_ERRORS[path.name] in invoke_cli(*arguments, status=2)
            continue
        invoke_cli(*arguments)
        cloud = read_cloud(path, DataConfig(), with_labels=False)
        if not len(cloud.points):
            continue
        assert len(cloud.points) == SAMPLE_POINT_COUNTS.get(path.name, len(cloud.points))
        assert cloud.colors is None or cloud.colors.max() > 60
        input_columns = read_table(path, DataConfig()).columns
        output_columns = read_table(tmp_path / "clouds" / path.name, DataConfig()).columns
        kept_fields = (input_columns.keys() & output_columns.keys()) - {"label", "classification"}
        assert len(kept_fields) >= 3
        assert all(np.array_equal(input_columns[key], output_columns[key]) for key in kept_fields), path
