"""Tables in nuScenes' schema with other directories, sensors, categories and conventions."""

import json
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.evaluate.bevcar.datasets import open_split
from segwright.train.recipes.bevcar import RECIPES
from support.commands import invoke_cli, run_evaluate_command


def open_dataset(root, split="all", **overrides):
    config = RECIPES["demo"].apply_overrides({"data.root": root, **overrides})
    return open_split(config.data, split, config.model)


def edit_table(directory, name, edit_row):
    """Replace each row by `edit_row(row)`, or drop it if that is None."""
    path = directory / f"{name}.json"
    path.write_text(json.dumps(list(filter(None, map(edit_row, json.loads(path.read_text()))))))


@pytest.fixture
def tables(synthetic_nuscenes_root, tmp_path):
    return shutil.copytree(synthetic_nuscenes_root, tmp_path / "data") / "v1.0-trainval"


def convert_to_lyft(tables):
    """Remove the radars and the map, and rename the scenes, the category and the table directory."""
    edit_table(tables, "scene", lambda row: row | {"name": f"host-{row['name']}"})
    edit_table(tables, "category", lambda row: row | {"name": "car"})
    edit_table(tables, "sample_data", lambda row: None if "RADAR" in row["filename"] else row)
    shutil.rmtree(tables.parent / "maps")
    return tables.rename(tables.with_name("v1.01-train"))


def test_lyft_layout_gives_the_same_vehicles(tables, synthetic_nuscenes_root, weights_path, tmp_path):
    root = convert_to_lyft(tables).parent
    dataset = open_dataset(root)
    expected = open_dataset(synthetic_nuscenes_root).load_sample(0)
    actual = dataset.load_sample(0)
    assert not dataset.has_official_splits
    assert dataset.classes == ["vehicle"]
    assert actual.labels.any()
    assert_close(actual.labels[0], expected.labels[-1])
    assert_close(actual.inputs["images"], expected.inputs["images"])
    assert actual.inputs["voxel_count"] == 0
    result = run_evaluate_command("bevcar", weights_path, root, "--split", "all")
    assert "vehicle_iou" in result["scores"]
    assert "map_miou" not in result["scores"]


def test_t4_directories_are_merged_with_their_own_sensors(tables, synthetic_nuscenes_root, tmp_path):
    new_names = {"CAM_FRONT": "camera0", "LIDAR_TOP": "LIDAR_CONCAT", "RADAR_FRONT": "ars548"}
    edit_table(tables, "sensor", lambda row: row | {"channel": new_names.get(row["channel"], row["channel"])})
    edit_table(tables, "visibility", lambda row: row | {"token": f"t{row['token']}", "level": "none"})
    edit_table(
        tables,
        "sample_annotation",
        lambda row: row | {"visibility_token": "t4", "autolabel_metadata": [{"name": "model", "score": 1}]},
    )
    for index, version in enumerate(("a/0", "a/1", "b/0")):
        directory = shutil.copytree(tables.parent, tmp_path / "t4" / version)
        table_directory = (directory / tables.name).rename(directory / "annotation")
        edit_table(table_directory, "scene", lambda row, prefix="aab"[index]: row | {"name": prefix + row["name"]})
    dataset = open_dataset(tmp_path / "t4", model={"task": "object"})
    original = open_dataset(synthetic_nuscenes_root, model={"task": "object"})
    assert len(dataset.names) == 2 * len(original.names)
    assert dataset.cameras[0] == "camera0"
    assert dataset.get_source_files(0)[0].is_relative_to(tmp_path / "t4/a/1")
    actual = dataset.load_sample(len(original.names))
    assert_close(actual.labels, original.load_sample(0).labels)
    assert_close(actual.valid, ~actual.labels[0])
    assert actual.inputs["voxel_count"] == original.load_sample(0).inputs["voxel_count"]


def test_categories_of_which_none_is_a_class_are_refused(tables, synthetic_nuscenes_root, weights_path):
    edit_table(tables, "category", lambda row: row | {"name": "Pkw"})
    output = invoke_cli("evaluate", "bevcar", weights_path, tables.parent, status=2)
    assert "boxes maps to the class vehicle. Their categories are Pkw" in output
    assert "data.categories.vehicle=" in output
    actual = open_dataset(tables.parent, **{"data.categories.vehicle": "pkw,lkw"}).load_sample(0)
    assert_close(actual.labels, open_dataset(synthetic_nuscenes_root).load_sample(0).labels)


def invert_pose(row):
    rotation = Rotation.from_quat(np.roll(row["rotation"], -1)).inv()
    pose = {"translation": -rotation.apply(row["translation"]), "rotation": np.roll(rotation.as_quat(), 1)}
    return row | {key: value.tolist() for key, value in pose.items()}


def reorder_quaternion(row):
    return row | {"rotation": [*row["rotation"][1:], row["rotation"][0]]}


@pytest.mark.parametrize(
    ("table_names", "edit_row", "setting"),
    [
        (["calibrated_sensor"], invert_pose, "pose_direction=vehicle_to_sensor"),
        (["calibrated_sensor"], reorder_quaternion, "quaternion_order=xyzw"),
        (["ego_pose", "sample_annotation"], reorder_quaternion, "ego_quaternion_order=xyzw"),
    ],
)
def test_other_convention_in_tables(tables, synthetic_nuscenes_root, table_names, edit_row, setting):
    for name in table_names:
        edit_table(tables, name, edit_row)
    with pytest.raises(UserError, match=rf"data\.calibration\.{setting}\..*check_plausibility=false"):
        open_dataset(tables.parent)
    name, value = setting.split("=")
    actual = open_dataset(tables.parent, data={"calibration": {name: value}}).load_sample(0)
    expected = open_dataset(synthetic_nuscenes_root).load_sample(0)
    assert_close(actual.inputs["ref_from_cam"], expected.inputs["ref_from_cam"])
    assert (actual.labels == expected.labels).float().mean() > 0.999


def test_float32_timestamps_are_refused(tables):
    edit_table(tables, "sample_data", lambda row: row | {"timestamp": float(np.float32(row["timestamp"]))})
    with pytest.raises(UserError, match=r"sample_data\.json: .* different timestamps"):
        open_dataset(tables.parent)


def test_drivable_area_with_a_null_polygon_is_skipped(tables, synthetic_nuscenes_root):
    path = tables.parent / "maps/expansion/demo-town.json"
    layers = json.loads(path.read_text())
    layers["drivable_area"].append({"token": "empty", "polygon_tokens": [None]})
    path.write_text(json.dumps(layers))
    actual = open_dataset(tables.parent).load_sample(0)
    assert_close(actual.labels, open_dataset(synthetic_nuscenes_root).load_sample(0).labels)


@pytest.mark.parametrize(
    ("file_name", "cause"),
    [
        ("drive.bag", "Run `segwright prepare bevcar"),
        ("drive/drive_0.db3", "Run `segwright prepare bevcar"),
        ("drive/front/0.jpg", "has images, but no calibration.yaml"),
        ("samples/CAM_FRONT/0.jpg", "Extract the nuScenes metadata"),
        ("notes.txt", "has neither a calibration.yaml nor tables"),
    ],
)
def test_error_names_what_the_directory_lacks(file_name, cause, tmp_path):
    (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file_name).touch()
    with pytest.raises(UserError, match=cause):
        open_dataset(tmp_path, "val")


def test_check_gives_frequencies_as_a_fraction_of_the_cells(rig_root, tmp_path):
    output = invoke_cli("check", "bevcar", rig_root, "--out", tmp_path / "output", "model.class_names=cone")
    (row,) = [line.split() for line in output.splitlines() if line.strip().startswith("cone")]
    assert float(row[1]) == pytest.approx(100 * 16 / (80 * 72), rel=0.01)


def test_portrait_front_camera_gets_a_level_grid(tables, synthetic_nuscenes_root):
    def roll_camera(row):
        if not row["camera_intrinsic"]:
            return row
        rotation = Rotation.from_quat(np.roll(row["rotation"], -1)) * Rotation.from_euler("z", np.pi / 2)
        return row | {"rotation": np.roll(rotation.as_quat(), 1).tolist()}

    edit_table(tables, "calibrated_sensor", roll_camera)
    expected = open_dataset(synthetic_nuscenes_root).get_ego_from_ref(0)
    np.testing.assert_allclose(open_dataset(tables.parent).get_ego_from_ref(0), expected, atol=1e-9)
