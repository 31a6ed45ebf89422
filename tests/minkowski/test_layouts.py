"""Datasets in the layouts in which they are distributed, with labels in separate files."""

import json
from pathlib import Path

import numpy as np
import pytest

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski.benchmarks import S3DIS, SCANNET, get_official_splits
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.listing import list_cloud_files
from segwright.data.minkowski.poses import read_pose
from segwright.data.minkowski.readers import read_cloud
from support.commands import invoke_cli
from support.point_files import generate_tile, read_labeled_cloud, write_array, write_las

POINTS, COLORS, LABELS = generate_tile()


def run_check(root, *settings, status=0):
    """Return the printed text of `segwright check`, with single spaces."""
    output = invoke_cli("check", "minkowski", root, "--out", root.with_name("check"), *settings, status=status)
    return " ".join(output.split())


def get_sample_counts(root):
    splits = json.loads((root.with_name("check") / "check.json").read_text())["splits"]
    return {name: split["samples"] for name, split in splits.items()}


def create_scan(points, field_count=4):
    return np.column_stack([points, np.ones((len(points), field_count - 3))]).astype("<f4")


def write_semantic_kitti(root, labels=(40, 252)):
    for seed, name in enumerate(["00/000000", "00/000001", "08/000000", "11/000000"]):
        sequence, frame = name.split("/")
        directory = root / "dataset/sequences" / sequence
        points, _, point_labels = generate_tile(seed, labels=labels)
        write_array(directory / f"velodyne/{frame}.bin", create_scan(points))
        write_array(directory / f"voxels/{frame}.bin", np.zeros(64, np.uint8))
        if sequence != "11":
            write_array(directory / f"labels/{frame}.label", (point_labels | 7 << 16).astype("<u4"))
        # The camera's z axis is the lidar's x axis, and the second frame is 2 m ahead.
        (directory / "calib.txt").write_text("P0: 1 0 0 0 0 1 0 0 0 0 1 0\nTr: 0 -1 0 0 0 0 -1 0 1 0 0 0.3\n")
        (directory / "poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n1 0 0 0 0 1 0 0 0 0 1 2\n")
    return root / "dataset/sequences"


def test_semantic_kitti_has_its_classes_splits_poses_and_output(demo_run, tmp_path):
    root = tmp_path / "data"
    sequences = write_semantic_kitti(root)
    assert len(list_cloud_files(root)) == 4
    assert set(read_labeled_cloud(sequences / "00/velodyne/000000.bin").labels) == {40, 252}
    output = run_check(root)
    assert "road" in output
    assert "class_252" not in output
    assert get_sample_counts(root) == {"train": 2, "val": 1}
    assert get_official_splits(sequences / "11/velodyne/000000.bin") == {"test"}
    np.testing.assert_allclose(read_pose(sequences / "00/velodyne/000001.bin").position, [2, 0, 0], atol=1e-12)

    invoke_cli("predict", "minkowski", demo_run, sequences / "11", "--out", tmp_path / "out")
    (output_path,) = (tmp_path / "out/clouds").rglob("predictions/000000.label")
    expected_labels = load_predictor(demo_run).predict(generate_tile(3)[0].astype(np.float32)).labels
    assert np.array_equal(np.fromfile(output_path, "<u4"), expected_labels)


@pytest.mark.parametrize("labels", [(7, 22), (0, 1)])
def test_other_dataset_in_kitti_layout_keeps_its_labels(labels, tmp_path):
    write_semantic_kitti(tmp_path / "data", labels)
    assert f"class_{labels[1]}" in run_check(tmp_path / "data")


def test_nuscenes_labels_and_splits_come_from_its_tables(demo_run, tmp_path):
    root = tmp_path / "data"
    tables = {"scene": [], "sample": [], "sample_data": []}
    for seed, scene in enumerate(["scene-0061", "scene-0553", "scene-0103"]):
        points, _, labels = generate_tile(seed, labels=(24, 17))
        write_array(root / f"lidarseg/v1.0-mini/samples{seed}_lidarseg.bin", labels.astype(np.uint8))
        tables["scene"].append({"token": f"scene{seed}", "name": scene})
        tables["sample"].append({"token": f"sample{seed}", "scene_token": f"scene{seed}"})
        for directory in ("samples", "sweeps"):
            filename = f"{directory}/LIDAR_TOP/n008__LIDAR_TOP__{directory}{seed}.pcd.bin"
            write_array(root / filename, create_scan(points, 5))
            reading = {"token": f"{directory}{seed}", "sample_token": f"sample{seed}", "filename": filename}
            tables["sample_data"].append(reading | {"is_key_frame": directory == "samples"})
    write_array(root / "samples/RADAR_FRONT/a.pcd", np.zeros(3))
    assert "Unpack nuScenes-lidarseg" in run_check(root, status=2).partition("error:")[2][:400]
    (root / "v1.0-mini").mkdir()
    for name, rows in tables.items():
        (root / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))

    assert "driveable_surface" in run_check(root)
    assert get_sample_counts(root) == {"train": 2, "val": 1}
    assert np.array_equal(
        read_labeled_cloud(root / "samples/LIDAR_TOP/n008__LIDAR_TOP__samples2.pcd.bin").labels, labels
    )
    invoke_cli("predict", "minkowski", demo_run, root / filename, "--out", tmp_path / "out")
    predicted_labels = np.fromfile(tmp_path / "out/clouds/n008__LIDAR_TOP__sweeps2_lidarseg.bin", np.uint8)
    assert np.array_equal(predicted_labels, load_predictor(demo_run).predict(points.astype(np.float32)).labels)


@pytest.mark.parametrize(
    ("name", "field_count"), [("scan.bin", 4), ("00/velodyne/000000.bin", 5), ("a.pcd.bin", 4), ("velodyne/0.bin", 6)]
)
def test_binary_layout_is_not_guessed(name, field_count, tmp_path):
    path = write_array(tmp_path / name, create_scan(POINTS, field_count))
    with pytest.raises(UserError, match=r"layout is unknown.*data\.columns"):
        read_cloud(path, DataConfig(), with_labels=False)
    config = DataConfig(columns=("x", "y", "z", "a", "b", "c")[:field_count])
    assert np.array_equal(read_cloud(path, config, with_labels=False).points, POINTS.astype(np.float32))


def test_unknown_binary_file_is_refused_unless_it_has_a_converted_copy(tmp_path):
    write_array(tmp_path / "a.npy", POINTS)
    write_array(tmp_path / "a.bin", POINTS)
    assert list_cloud_files(tmp_path) == [Path("a.npy")]
    write_array(tmp_path / "b.bin", POINTS)
    with pytest.raises(UserError, match=r"b\.bin: the layout"):
        list_cloud_files(tmp_path)


@pytest.mark.parametrize(
    ("cloud_name", "label_name"),
    [
        ("points/a.npy", "labels/a.npy"),
        ("points/train/a.npy", "labels/train/a.txt"),
        ("a.las", "a.labels"),
        ("a.npy", "a.label"),
    ],
)
def test_labels_are_read_from_a_separate_file(cloud_name, label_name, tmp_path):
    def write_labels(labels):
        write_array(tmp_path / label_name, labels)
        if not label_name.endswith(".npy"):
            np.savetxt(tmp_path / label_name, labels, "%d")

    if cloud_name.endswith(".las"):
        write_las(tmp_path / cloud_name, POINTS, np.ones_like(LABELS))
    else:
        write_array(tmp_path / cloud_name, POINTS)
    write_labels(LABELS)
    assert list_cloud_files(tmp_path) == [Path(cloud_name)]
    assert np.array_equal(read_labeled_cloud(tmp_path / cloud_name).labels, LABELS)
    write_labels(LABELS[1:])
    with pytest.raises(UserError, match=f"{label_name}: expected one label for each of the 1,500 points"):
        read_labeled_cloud(tmp_path / cloud_name)


def test_semantic3d_has_its_columns_and_classes(demo_run, tmp_path):
    path = tmp_path / "data/sg27_station1_intensity_rgb.txt"
    path.parent.mkdir()
    np.savetxt(path, np.column_stack([POINTS, np.full(len(POINTS), 100), COLORS]), "%g")
    np.savetxt(path.with_suffix(".labels"), np.where(np.arange(len(LABELS)) % 9, LABELS, 0), "%d")
    assert np.array_equal(read_labeled_cloud(path).colors, COLORS)
    output = run_check(path.parent)
    assert "natural terrain" in output
    assert "class_0" not in output
    invoke_cli("predict", "minkowski", demo_run, path, "--out", tmp_path / "out")
    submitted_labels = np.loadtxt(tmp_path / "out/submission" / f"{path.stem}.labels")
    assert np.array_equal(submitted_labels, load_predictor(demo_run).predict(POINTS, COLORS).labels)

    path.with_suffix(".labels").rename(path.with_name("other.labels"))
    with pytest.raises(UserError, match="may be the intensity"):
        read_labeled_cloud(path.rename(path.with_name("other.txt")))


def write_pointcept_scene(directory, seed=0, label_name="segment"):
    points, colors, labels = generate_tile(seed)
    arrays = {"coord": points.astype("f4"), "color": colors, "normal": points, label_name: labels[:, None].astype("i2")}
    for name, array in (arrays | {"instance": np.arange(len(points))}).items():
        write_array(directory / f"{name}.npy", array)
    return directory / "coord.npy"


def test_pointcept_directory_is_one_cloud(demo_run, tmp_path):
    root = tmp_path / "data"
    for seed, name in enumerate(["val/scene_0", "train/scene_0", "train/scene_1"]):
        write_pointcept_scene(root / name, seed)
    assert "with colour" in run_check(root)
    assert get_sample_counts(root) == {"train": 2, "val": 1}
    invoke_cli("predict", "minkowski", demo_run, root / "val", "--out", tmp_path / "out")
    (output_path,) = (tmp_path / "out/clouds").rglob("*.npy")
    assert output_path.parts[-2:] == ("scene_0", "segment.npy")
    assert np.array_equal(np.load(output_path), load_predictor(demo_run).predict(POINTS.astype("f4"), COLORS).labels)
    with pytest.raises(UserError, match="one attribute of a Pointcept scene"):
        read_labeled_cloud(root / "val/scene_0/color.npy")


@pytest.mark.parametrize(
    ("config", "label_name", "expected_names"),
    [(SCANNET, "segment20", {"cabinet", "table"}), (S3DIS, "segment", {"wall", "door"})],
)
def test_pointcept_numbering_is_converted_for_benchmark_recipes(config, label_name, expected_names, tmp_path):
    cloud = read_cloud(write_pointcept_scene(tmp_path, label_name=label_name), config, with_labels=True)
    assert {config.classes[label] for label in cloud.labels} == expected_names


def test_labels_of_which_none_maps_to_a_class_are_listed(demo_run, tmp_path):
    path = write_las(tmp_path / "a.las", POINTS, LABELS + 100)
    assert "its labels are 102, 106, and data.classes has 0, 1" in run_check(path, "data.classes=a,b", status=2)
    assert "102, 106" in invoke_cli("evaluate", "minkowski", demo_run, path, status=2)


def test_check_accepts_an_unlabeled_cloud_unless_a_field_may_hold_labels(tmp_path):
    np.savez(tmp_path / "a.npz", points=POINTS, intensity=LABELS)
    assert "no labels, so usable by `predict`" in run_check(tmp_path / "a.npz")
    assert (tmp_path / "check/samples.png").exists()
    np.savez(tmp_path / "a.npz", points=POINTS, semantic=LABELS)
    assert "semantic. Set data.label_field" in run_check(tmp_path / "a.npz", status=2)


def test_class_list_names_the_labels(tmp_path):
    root = tmp_path / "data"
    root.mkdir()
    for seed in range(3):
        points, _, labels = generate_tile(seed, labels=(1, 2))
        np.savetxt(root / f"tile{seed}.txt", np.column_stack([points, labels]))
    (root / "Classes.txt").write_text("# my classes\n1 lawn\n2 roof\n")
    output = run_check(root)
    assert "lawn" in output
    assert "class_1" not in output
    assert "class_1" in run_check(root, "data.class_file=null")
    (tmp_path / "names.csv").write_text("lawn\nroof\n")
    assert "has no name for the label 2" in run_check(root, f"data.class_file={tmp_path / 'names.csv'}", status=2)


def test_label_array_and_label_file_with_a_header(tmp_path):
    for name in ("a", "b"):
        write_array(tmp_path / f"{name}.npy", POINTS)
    write_array(tmp_path / "a_labels.npy", LABELS)
    np.savetxt(tmp_path / "b.labels", LABELS, "%d", header="label", comments="")
    assert list_cloud_files(tmp_path) == [Path("a.npy"), Path("b.npy")]
    for name in ("a", "b"):
        assert np.array_equal(read_labeled_cloud(tmp_path / f"{name}.npy").labels, LABELS)
    (tmp_path / "b.labels").write_text("label\n1\nroof\n")
    with pytest.raises(UserError, match="line 3 is not one label"):
        read_labeled_cloud(tmp_path / "b.npy")


def test_check_accepts_a_cloud_whose_last_column_is_an_opaque_alpha(tmp_path):
    np.savetxt(tmp_path / "a.xyz", np.column_stack([POINTS, COLORS, np.full(len(POINTS), 255)]))
    assert "no labels, so usable by `predict`" in run_check(tmp_path / "a.xyz")
