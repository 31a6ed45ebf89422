"""Custom rigs, and `segwright predict`."""

import json
import shutil
import sys

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch.testing import assert_close

from segwright import models
from segwright.common.errors import UserError
from segwright.data.bevcar.poses import transform_points
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models.bevcar.finetune import adapt_checkpoint
from segwright.models.bevcar.registry import create_model
from segwright.train.engine.finetune import remap_classifier_weights
from segwright.train.recipes.bevcar import RECIPES
from support.commands import invoke_cli, read_metrics, run_evaluate_command, run_process
from support.recorded import get_external_test_file
from support.rig import FRAME_NUMBERS, TARGET_POINT

DEMO = RECIPES["demo"]


def open_rig(root, **data_overrides):
    model_config = DEMO.model.apply_overrides({"class_names": ["cone", "vehicle"]})
    return open_split(DEMO.data.apply_overrides({"root": root, **data_overrides}), "all", model_config)


def edit_calibration(root, old_text, new_text):
    path = root / "calibration.yaml"
    path.write_text(path.read_text().replace(old_text, new_text, 1))


def load_probabilities(output_directory):
    return [np.load(path) for path in sorted(output_directory.glob("probabilities/*/*"))]


@pytest.mark.parametrize("seed", [None, 1, 2, 3, 4])
def test_target_point_agrees_in_images_radar_and_labels(rig_root, seed):
    dataset = open_rig(rig_root, random_crop=True, image_size=[96, 160])
    sample = dataset.load_sample(0, None if seed is None else np.random.default_rng(seed))
    inputs = {name: tensor.numpy() for name, tensor in sample.inputs.items()}
    cameras = list(yaml.safe_load((rig_root / "calibration.yaml").read_text())["cameras"].values())
    for index in range(2):
        camera_point = transform_points(TARGET_POINT[None], np.linalg.inv(cameras[index]["pose"]))[0]
        expected_pixel = (inputs["intrinsics"][index, :3, :3] @ camera_point / camera_point[2])[:2]
        actual_pixel = np.argwhere(inputs["images"][index, 0] > 127).mean(0)[::-1] + 0.5
        assert np.abs(actual_pixel - expected_pixel).max() < 1
        grid_point = transform_points(camera_point[None], inputs["ref_from_cam"][index])
        x, y, z = dataset.grid.to_grid_coordinates(grid_point)[0]
        assert_close(inputs["voxel_features"][0, 0].tolist(), [z, y, x, 7.5, 1.0, 0.0, 1.0], atol=1e-4, rtol=0)
    assert np.abs(np.argwhere(sample.labels[0].numpy()).mean(0) - (z, x)).max() < 0.5
    assert sample.labeled.sum() == pytest.approx(40 * 36, rel=0.1)  # the masks end at 20 m, and their top is ignored


def test_poses_transform_earlier_sweeps_to_the_current_frame(rig_root):
    lines = [f"{frame:04d},{frame * 1.5},0,0,1,0,0,0\n" for frame in FRAME_NUMBERS]
    (rig_root / "drive/poses.csv").write_text("frame,x,y,z,qw,qx,qy,qz\n" + "".join(lines))
    dataset = open_rig(rig_root, sweeps=3)
    expected = TARGET_POINT - [[0, 0, 0], [1.5, 0, 0], [3, 0, 0]]
    np.testing.assert_allclose(dataset.load_radar_points(4)[:, :3], expected, atol=1e-6)
    assert len(dataset.load_radar_points(0)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffX;Y;Z;RCS;VX;VY\r\n2;-5;0;7,5;1;0\r\n\r\n",
        '"id","vy","vx","rcs","y","x"\n"a b",0,1,75e-1,-5,2\n',
        "# x y z rcs vx vy\n2  -5 0 7.5 1 0\nnan 0 0 0 0 0\n",
        "2\t-5\t0\t7.5\t1\t0",
        None,
    ],
)
def test_radar_table_formats_give_the_same_points(rig_root, text):
    expected = open_rig(rig_root).load_radar_points(0)
    path = rig_root / "drive/side/8.csv"
    path.unlink()
    if text is None:
        np.save(path.with_suffix(".npy"), [[2, -5, 0, 7.5, 1, 0]])
    else:
        path.write_bytes(text.encode())
    np.testing.assert_array_equal(open_rig(rig_root).load_radar_points(0), expected)


@pytest.mark.parametrize(
    ("corrupt_rig", "message"),
    [
        (
            lambda root: edit_calibration(root, "intrinsics", "intrinsic"),
            "calibration.yaml: cameras.nose.intrinsic: no such key",
        ),
        (lambda root: edit_calibration(root, "label_reach: 20", ""), "lacks label_reach"),
        (
            lambda root: edit_calibration(root, "- 1.0\n", "- 2.0\n"),
            "cameras.nose.pose: expected a 4×4 matrix of a rotation",
        ),
        (lambda root: (root / "drive/7/9.png").unlink(), r"7/9\.\*: no such file. 1 of 5"),
        (lambda root: (root / "drive/side/8.csv").write_text("x,y,rcs\n1,2,3\n"), "8.csv: .* no column vx, vy"),
        (lambda root: Image.new("L", (8, 9)).save(root / "drive/labels/cone/8.png"), "8.png: .* not square"),
    ],
)
def test_error_names_the_invalid_file(rig_root, corrupt_rig, message):
    corrupt_rig(rig_root)
    with pytest.raises(UserError, match=message):
        open_rig(rig_root).load_sample(0)


@pytest.mark.parametrize("source", ["generated", "real"])
@pytest.mark.slow
def test_nuscenes_converted_to_a_rig_gives_the_same_probabilities_and_counts(
    source, synthetic_nuscenes_root, weights_path, tmp_path
):
    root = synthetic_nuscenes_root if source == "generated" else get_external_test_file("samples/nuscenes")
    settings = ("splits=val", "data.sweeps=2", "model.grid={cells: 48, reach: 24}")
    invoke_cli("prepare", "bevcar", root, tmp_path / "rig", *settings)
    invoke_cli("predict", "bevcar", weights_path, root, "--out", tmp_path / "expected", "split=val")
    invoke_cli("predict", "bevcar", weights_path, tmp_path / "rig/val", "--out", tmp_path / "actual")
    expected = load_probabilities(tmp_path / "expected")
    assert len(expected) > 1
    np.testing.assert_array_equal(load_probabilities(tmp_path / "actual"), expected)
    actual_counts = run_evaluate_command("bevcar", weights_path, tmp_path / "rig")["counts"]
    expected_counts = run_evaluate_command("bevcar", weights_path, root)["counts"]
    for name in ("vehicle_intersection", "vehicle_union", "map_union"):
        assert actual_counts[name] == expected_counts[name]


def test_predict_needs_neither_labels_nor_the_map(synthetic_nuscenes_root, weights_path, tmp_path):
    root = shutil.copytree(synthetic_nuscenes_root, tmp_path / "data", ignore=shutil.ignore_patterns("maps"))
    (root / "v1.0-trainval/sample_annotation.json").write_text("[]")
    output_directory = tmp_path / "output"
    assert "6 samples" in invoke_cli("predict", "bevcar", weights_path, root, "--out", output_directory, "split=val")
    dataset = open_split(DEMO.data.apply_overrides({"root": synthetic_nuscenes_root}), "val", DEMO.model)
    with torch.no_grad():
        expected = models.load(weights_path)(**dataset.collate([dataset.load_sample(0)]).inputs)[0].sigmoid()
    np.testing.assert_array_equal(load_probabilities(output_directory)[0], expected)
    assert len(list(output_directory.glob("pictures/*/*.jpg"))) == 6
    videos = [cv2.VideoCapture(str(path)) for path in output_directory.glob("videos/*.mp4")]
    assert [video.get(cv2.CAP_PROP_FRAME_COUNT) for video in videos] == [3, 3]


def test_finetune_evaluate_and_predict_on_a_rig(rig_root, weights_path, tmp_path):
    (rig_root / "drive/side/9.csv").write_text("")
    run_directory = tmp_path / "run"
    settings = ["train.steps=2", f"train.init={weights_path}", "model.grid={cells: 24, reach: 12}"]
    settings += ["data.drop_camera=0.3", "data.drop_radar=0.5"]
    run_process(sys.executable, "train/bevcar.py", "--data", rig_root, "--out", run_directory, *settings)
    assert "3 samples" in (run_directory / "train.log").read_text()
    assert models.load(run_directory).classes == ("cone", "vehicle")

    result = run_evaluate_command("bevcar", run_directory, rig_root, "eval.drop=radar,left eye+7")
    assert result["samples"] == 1
    assert result["scores"]["cone_iou"] == read_metrics(run_directory)[-1]["val/cone_iou"]
    prefixes = ("", "without_radar/", "without_left eye+7/")
    assert len({json.dumps(result["counts"][f"{prefix}map_union"]) for prefix in prefixes}) == 3
    assert "no sensor tail" in invoke_cli("evaluate", "bevcar", run_directory, rig_root, "eval.drop=tail", status=2)

    shutil.rmtree(rig_root / "drive/labels")
    assert "5 samples" in invoke_cli(
        "predict", "bevcar", run_directory, rig_root / "drive", "--out", tmp_path / "output"
    )


def test_other_classes_and_grid_keep_the_matching_weights(weights_path):
    checkpoint = models.read_checkpoint(weights_path)
    overrides = {"class_names": ["cone", "walkway"], "grid": {"cells": 24, "reach": 12}}
    model = create_model(DEMO.model.apply_overrides(overrides))
    adapted = remap_classifier_weights(adapt_checkpoint(checkpoint, model), model.classes, model)
    model.load_state_dict(adapted.state_dict)
    assert_close(model.queries.data, checkpoint.state_dict["queries"][:, 12:36, 12:36])
    assert_close(model.head[6].weight[1].data, checkpoint.state_dict["head.6.weight"][3])


def test_calibration_overlay_draws_the_radar_on_the_target_point(rig_root, tmp_path):
    output = invoke_cli("check", "bevcar", rig_root, "--out", tmp_path / "output")
    assert "Labels: cone, vehicle" in output
    first_row = np.asarray(Image.open(tmp_path / "output/calibration/drive.jpg")).astype(int)[:350]
    radar_pixels = np.argwhere((np.abs(first_row - (0, 255, 255)) < 35).all(2))
    assert len({column // 608 for _, column in radar_pixels}) == 2
    row, column = radar_pixels[0]
    assert first_row[row - 6, column].min() > 180


def test_12_bit_camera_needs_a_value_range(rig_root, tmp_path):
    root = shutil.copytree(rig_root, tmp_path / "copy")
    expected_images = open_rig(root).load_sample(0).inputs["images"]
    path = root / "drive/nose/8.png"
    cv2.imwrite(str(path), cv2.imread(str(path)).astype(np.uint16) * 16)
    with pytest.raises(UserError, match=r"Set cameras\.nose\.value_range"):
        open_rig(root).load_sample(0)
    edit_calibration(root, "  nose:\n", "  nose:\n    value_range: [0, 4095]\n")
    assert open_rig(root).load_sample(0).inputs["images"].equal(expected_images)
