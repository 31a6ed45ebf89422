"""PCD and E57 files, as the programs in use write them."""

import sys

import numpy as np
import plyfile
import pytest

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud, read_table
from support.commands import invoke_cli
from support.point_files import UTM_OFFSET, generate_tile, read_labeled_cloud

pypcd4 = pytest.importorskip("pypcd4")
pye57 = pytest.importorskip("pye57")

POINTS, COLORS, LABELS = generate_tile(point_count=200)
PACKED_COLORS = (COLORS.astype(np.uint32) << [16, 8, 0]).sum(1).astype(np.uint32)


def write_organized_pcd(path, encoding):
    """Write 20 × 10 points of which the first is NaN, with an opaque float color and a field of two values."""
    points = POINTS.astype(np.float32)
    points[0] = np.nan
    rgb = (PACKED_COLORS | 0xFF000000).view(np.float32)
    metadata = pypcd4.MetaData(
        fields=("x", "y", "z", "moments", "rgb", "label"),
        size=(4, 4, 4, 1, 4, 4),
        type=("F", "F", "F", "U", "U" if encoding == "ascii" else "F", "U"),
        count=(1, 1, 1, 2, 1, 1),
        points=200,
        width=20,
        height=10,
    )
    columns = [*points.T, *COLORS.T[:2], rgb.view(np.uint32) if encoding == "ascii" else rgb, LABELS]
    pypcd4.PointCloud(metadata, np.rec.fromarrays(columns, metadata.build_dtype())).save(
        path, pypcd4.Encoding(encoding)
    )
    return points


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_organized_pcd_is_read_and_written(encoding, demo_run, tmp_path):
    points = write_organized_pcd(tmp_path / "a.pcd", encoding)
    cloud = read_labeled_cloud(tmp_path / "a.pcd")
    np.testing.assert_allclose(cloud.points, points, atol=1e-9)
    assert np.array_equal(cloud.colors, COLORS)
    assert np.array_equal(cloud.labels, LABELS)

    invoke_cli("predict", "minkowski", demo_run, tmp_path / "a.pcd", "--out", tmp_path / "out")
    output = pypcd4.PointCloud.from_path(tmp_path / "out/clouds/a.pcd")
    assert (output.metadata.width, output.metadata.height, output.metadata.data) == (20, 10, encoding)
    assert np.array_equal(output.pc_data["label"], load_predictor(demo_run).predict(cloud.points, COLORS).labels)
    assert output.pc_data["label"][0] == 255
    assert np.array_equal(output.pc_data["moments__0001"], COLORS[:, 1])
    assert np.array_equal(read_labeled_cloud(tmp_path / "out/clouds/a.pcd").colors, COLORS)


@pytest.mark.parametrize("color_texts", [PACKED_COLORS.tolist(), PACKED_COLORS.view(np.float32).tolist()])
def test_ascii_pcd_keeps_its_digits_and_gains_a_label_field(color_texts, tmp_path):
    header = "# .PCD v0.7\nVERSION .7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    header += "WIDTH 200\nHEIGHT 1\nPOINTS 200\nDATA ascii\n"
    points = POINTS + UTM_OFFSET
    rows = [f"{x}\t{y}  {z} {color} \n" for (x, y, z), color in zip(points.tolist(), color_texts, strict=True)]
    (tmp_path / "a.pcd").write_text(header + "".join(rows), newline="\r\n")
    read_table(tmp_path / "a.pcd", DataConfig()).write_copy(tmp_path / "b.pcd", "label", LABELS)
    cloud = read_labeled_cloud(tmp_path / "b.pcd")
    assert np.array_equal(cloud.points, points)
    assert np.array_equal(cloud.colors, COLORS)
    assert np.array_equal(cloud.labels, LABELS)


def append_e57_scan(file, fields, pose=None, max_color=None):
    """Append a scan with any float64 `fields`, which pye57's own writer does not allow."""
    libe57 = pye57.libe57
    image_file = file.image_file

    def create_structure(values):
        node = libe57.StructureNode(image_file)
        for name, value in values.items():
            node.set(name, create_structure(value) if isinstance(value, dict) else libe57.FloatNode(image_file, value))
        return node

    entries = {"pose": pose} if pose else {}
    if max_color:
        bounds = {"Minimum": 0.0, "Maximum": max_color}
        entries["colorLimits"] = {
            f"color{color}{bound}": value for color in ("Red", "Green", "Blue") for bound, value in bounds.items()
        }
    scan = create_structure(entries)
    prototype = create_structure(dict.fromkeys(fields, 0.0))
    points = libe57.CompressedVectorNode(image_file, prototype, libe57.VectorNode(image_file, True))
    scan.set("points", points)
    file.data3d.append(scan)
    arrays = {name: np.ascontiguousarray(values, float) for name, values in fields.items()}
    buffers = libe57.VectorSourceDestBuffer()
    for name, values in arrays.items():
        buffers.append(libe57.SourceDestBuffer(image_file, name, values, len(values), True, True))
    writer = points.writer(buffers)
    writer.write(len(values))
    writer.close()


def write_two_scan_e57(path):
    """The first half of the tile is Cartesian with 12-bit colors; the second is spherical, from a turned scanner."""
    with pye57.E57(str(path), "w") as file:
        file.image_file.extensionsAdd("las", "urn:example:las")
        fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), POINTS[:100].T, strict=True))
        fields |= dict(zip(("colorRed", "colorGreen", "colorBlue"), COLORS[:100].T / 255 * 4095, strict=True))
        fields |= {"cartesianInvalidState": 2 * (np.arange(100) == 0), "las:classification": LABELS[:100]}
        append_e57_scan(file, fields, max_color=4095.0)

        world_x, world_y, z = (POINTS[100:] - [1, 2, 3]).T
        x = world_y
        y = -world_x
        fields = {
            "sphericalRange": np.sqrt(x**2 + y**2 + z**2),
            "sphericalAzimuth": np.arctan2(y, x),
            "sphericalElevation": np.arctan2(z, np.hypot(x, y)),
            "las:classification": LABELS[100:],
        }
        rotation = {"x": 0.0, "y": 0.0, "z": 0.5**0.5, "w": 0.5**0.5}
        append_e57_scan(file, fields, pose={"rotation": rotation, "translation": {"x": 1.0, "y": 2.0, "z": 3.0}})


def test_e57_scans_are_merged_by_their_poses(demo_run, tmp_path):
    write_two_scan_e57(tmp_path / "a.e57")
    cloud = read_labeled_cloud(tmp_path / "a.e57")
    assert np.isnan(cloud.points[0]).all()
    np.testing.assert_allclose(cloud.points[1:], POINTS[1:], atol=1e-9)
    assert np.array_equal(cloud.colors[:100], COLORS[:100])
    assert (cloud.colors[100:] == 127).all()
    assert np.array_equal(cloud.labels, LABELS)

    invoke_cli("predict", "minkowski", demo_run, tmp_path / "a.e57", "--out", tmp_path / "out")
    vertices = plyfile.PlyData.read(tmp_path / "out/clouds/a.e57.ply")["vertex"]
    assert np.array_equal(
        vertices["classification"], load_predictor(demo_run).predict(cloud.points, cloud.colors).labels
    )
    assert np.array_equal(vertices["x"], cloud.points[:, 0], equal_nan=True)
    assert np.array_equal(vertices["scan"], np.arange(200) // 100)


@pytest.mark.parametrize("name", ["ascii.pcd", "binary.pcd", "binary_compressed.pcd", "a.e57"])
def test_predict_writes_the_confidence(name, demo_run, tmp_path):
    path = tmp_path / name
    if path.suffix == ".pcd":
        write_organized_pcd(path, path.stem)
    else:
        write_two_scan_e57(path)
    cloud = read_labeled_cloud(path)
    expected = load_predictor(demo_run).predict(cloud.points, cloud.colors)
    invoke_cli("predict", "minkowski", demo_run, path, "--out", tmp_path / "out", "confidence=true")
    (output_path,) = (tmp_path / "out/clouds").iterdir()
    np.testing.assert_allclose(read_table(output_path, DataConfig()).columns["confidence"], expected.confidence, 1e-6)
    np.testing.assert_array_equal(read_labeled_cloud(output_path).labels, expected.labels)


@pytest.mark.parametrize("name", ["ascii.pcd", "binary.pcd", "binary_compressed.pcd", "a.e57"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
def test_truncated_file_is_refused_and_kept(name, fraction, tmp_path):
    path = tmp_path / name
    if path.suffix == ".pcd":
        write_organized_pcd(path, path.stem)
    else:
        write_two_scan_e57(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name}: cannot be read as an? (PCD|E57) file"):
        read_labeled_cloud(path)
    assert path.exists()


@pytest.mark.parametrize(("module", "extra"), [("pypcd4", "pcd"), ("pye57", "e57"), ("pyproj", "las")])
def test_missing_extra_is_named(module, extra, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"segwright\[{extra}\]"):
        read_cloud(tmp_path / f"a.{extra}", DataConfig(), with_labels=False)
