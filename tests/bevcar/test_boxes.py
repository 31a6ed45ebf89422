"""A rig's box labels, and radar with only a Doppler speed."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.preprocess import select_radar_columns
from segwright.data.bevcar.rig.layout import find_class_names
from segwright.data.bevcar.rig.tables import read_radar_table
from segwright.evaluate.bevcar.datasets import open_split
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.recipes.bevcar import RECIPES
from support.commands import invoke_cli
from support.rig import FRAME_NUMBERS

HEADER = "class,x,y,z,length,width,height,yaw\n"


def open_dataset(root, split="all", **overrides):
    config = RECIPES["demo"].apply_overrides({"data.root": root, **overrides})
    return open_split(config.data, split, config.model)


def open_rig(root, class_names=("cone", "vehicle"), **overrides):
    return open_dataset(root, model={"class_names": class_names}, **overrides)


def write_boxes(root, text):
    """Replace the vehicle masks by the same boxes in each frame."""
    shutil.rmtree(root / "drive/labels/vehicle", ignore_errors=True)
    (root / "drive/boxes").mkdir(exist_ok=True)
    for frame in FRAME_NUMBERS:
        (root / f"drive/boxes/{frame}.csv").write_text(text)


def test_boxes_give_the_masks_of_the_tables(synthetic_nuscenes_root, tmp_path):
    invoke_cli("prepare", "bevcar", synthetic_nuscenes_root, tmp_path / "rig", "splits=val_rain")
    tables = open_dataset(synthetic_nuscenes_root, "val_rain", model={"task": "object"})
    for sample, (scene, frame) in zip(tables.samples, tables.scene_frame_ids, strict=True):
        boxes = tables.index.boxes[slice(*sample["boxes"])]
        ego_pose = pose_to_matrix(tables.index.readings[sample["keyframes"][0]]["pose"])
        poses = np.linalg.inv(ego_pose) @ pose_to_matrix(boxes["pose"])
        yaws = Rotation.from_matrix(poses[:, :3, :3]).as_rotvec()[:, 2]
        rows = np.column_stack([poses[:, :3, 3], boxes["size"], yaws]).tolist()
        directory = tmp_path / "rig/val_rain" / scene
        shutil.rmtree(directory / "labels", ignore_errors=True)
        (directory / "boxes").mkdir(exist_ok=True)
        (directory / f"boxes/{frame}.csv").write_text(HEADER + "".join(f"car,{str(row)[1:-1]}\n" for row in rows))
    rig = open_rig(tmp_path / "rig/val_rain", ["vehicle"])
    for index in range(len(tables.names)):
        assert tables.load_sample(index).labels.any()
        assert_close(rig.load_sample(index).labels, tables.load_sample(index).labels)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_box_follows_the_mask_when_the_grid_rotates(rig_root, seed):
    write_boxes(rig_root, HEADER + "truck,6,2,1,3,3,2,0.3\n")
    cone_mask, vehicle_mask = open_rig(rig_root).load_sample(0, np.random.default_rng(seed)).labels
    offset = torch.argwhere(cone_mask).float().mean(0) - torch.argwhere(vehicle_mask).float().mean(0)
    assert offset.abs().max() < 1


def test_categories_merge_into_classes(rig_root):
    write_boxes(
        rig_root, HEADER + "Car,9,0,1,4,2,2,0\nadult,-9,0,1,2,2,2,0\nchild,0,9,1,2,2,1,0\nignore,0,-9,0,4,4,1,0\n"
    )
    assert find_class_names(rig_root, {}) == ("adult", "child", "cone", "vehicle")
    categories = {"person": ("adult", "child")}
    assert find_class_names(rig_root, categories) == ("cone", "person", "vehicle")
    merged = open_rig(rig_root, ["person", "vehicle"], data={"categories": categories}).load_sample(0)
    separate = open_rig(rig_root, ["adult", "child", "Car"]).load_sample(0)
    assert separate.labels.flatten(1).any(1).all()
    assert_close(merged.labels, torch.stack([separate.labels[:2].any(0), separate.labels[2]]))
    assert not merged.labeled[24, 32]


def test_class_names_match_in_any_case(rig_root):
    write_boxes(rig_root, HEADER + "person,9,0,1,2,2,2,0\nPerson,-9,0,1,2,2,2,0\n")
    (mask,) = open_rig(rig_root, ["person"]).load_sample(0).labels
    rear_half, front_half = mask.chunk(2)
    assert front_half.any()
    assert rear_half.any()


def test_empty_file_has_no_objects_and_a_missing_file_is_an_error(rig_root):
    write_boxes(rig_root, HEADER)
    assert not open_rig(rig_root).load_sample(0).labels[1].any()
    (rig_root / "drive/boxes/9.csv").unlink()
    with pytest.raises(UserError, match=r"boxes/9\.\*: no such file"):
        open_rig(rig_root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "Pkw,9,0,1,4,2,2,0\n", r"no box maps to the class vehicle.*Pkw.*data\.categories\.vehicle="),
        (HEADER + "car,9,0,1,4,2,2,90\n", r"boxes/10\.csv: .*yaw of 90 is not in radians"),
        (HEADER + "car,900,0,100,400,200,200,0\n", r"boxes/10\.csv: .*400 m long"),
        (HEADER + "car,9,0,1,0,2,2,0\n", r"boxes/10\.csv: .*box 1 lacks"),
        ("class,x,y\ncar,9,0\n", r"boxes/10\.csv: .*no column z"),
    ],
)
def test_invalid_boxes_are_refused(rig_root, text, message):
    write_boxes(rig_root, text)
    with pytest.raises(UserError, match=message):
        open_rig(rig_root)


def test_doppler_speed_is_converted_along_the_line_of_sight(tmp_path):
    expected = [[3, 4, 0, 7, 6, 8], [0, -3, 4, 1, 0, 3], [0, 0, 0, 1, 0, 0]]
    path = tmp_path / "0.csv"
    path.write_text("x,y,z,rcs,Doppler [km/h]\n3,4,0,7,36\n0,-3,4,1,-18\n0,0,0,1,5\n")
    np.testing.assert_allclose(read_radar_table(path), expected)
    records = np.rec.fromrecords([(3, 4, 7, 10)], names="x,y,rcs,range_rate")
    np.testing.assert_allclose(select_radar_columns(records), expected[:1])
    path.write_text("x,y,rcs,vx,vy,doppler\n3,4,7,6,8,\n")
    np.testing.assert_allclose(read_radar_table(path), expected[:1])


@pytest.mark.parametrize(("is_resuming", "expected"), [(False, 31.15), (True, 1)])
def test_frequency_weight_of_a_rare_class_except_in_a_run_of_the_release(rig_root, is_resuming, expected):
    dataset = open_rig(rig_root, ["cone"], data={"random_reference": False})  # in 4 of 1,440 cells
    config = RECIPES["demo"].apply_overrides({"train.class_weights": "frequency"})
    setup = SimpleNamespace(
        config=config, accelerator=Accelerator(cpu=True), is_resuming=is_resuming, get_stored_progress=dict
    )
    weights = compute_class_weights(setup, dataset.classes, dataset, dataset.count_labels, dataset.count_cells)
    assert weights.tolist() == pytest.approx([expected], rel=0.001)
