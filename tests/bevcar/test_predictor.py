"""`load_predictor` for BEVCar."""

from unittest.mock import patch

import numpy as np
import pytest
import yaml
from PIL import Image

from segwright import UserError, load_predictor
from segwright.common.logging import log
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.preprocess import RADAR_COLUMNS
from support.commands import invoke_cli
from support.rig import FRAME_NUMBERS, TARGET_POINT

CAMERA_NAMES = ("nose", "left eye", "7")
TARGET_RETURN = np.array([[2, -5, 0, 7.5, 1, 0]])  # `TARGET_POINT` in the radar's frame


@pytest.fixture(scope="module")
def shared_predictor(weights_path):
    return load_predictor(weights_path, device="cpu", data={"sweeps": 3})


@pytest.fixture
def predictor(shared_predictor):
    shared_predictor.reset()
    return shared_predictor


@pytest.fixture
def arguments(rig_root):
    images = {name: np.array(Image.open(rig_root / f"drive/{name}/8.png").convert("RGB")) for name in CAMERA_NAMES}
    return {"images": images, "calibration": rig_root / "calibration.yaml", "radar": {"side": TARGET_RETURN.copy()}}


def create_ego_pose(frame):
    heading = 0.1 * frame
    return np.array([1.5 * frame, 0.2 * frame, 0, np.cos(heading / 2), 0, 0, np.sin(heading / 2)])


def count_radar_points(predictor, **arguments):
    return int(predictor.preprocess(**arguments).tensors["voxel_features"][..., -1].sum())


@pytest.mark.parametrize("has_poses", [False, True])
def test_predictions_equal_those_of_the_command(predictor, weights_path, rig_root, tmp_path, has_poses):
    rng = np.random.default_rng(0)
    frames = {}
    for frame in FRAME_NUMBERS:
        images = {name: rng.integers(256, size=(60, 80, 3), dtype=np.uint8) for name in CAMERA_NAMES}
        for name, image in images.items():
            Image.fromarray(image).save(rig_root / f"drive/{name}/{frame}.png")
        points = rng.uniform(-15, 15, (40, 6)) * [1, 1, 0.05, 1, 1, 1]
        np.savetxt(rig_root / f"drive/side/{frame}.csv", points, delimiter=",")
        frames[frame] = (images, {"side": points})
    if has_poses:
        pose_rows = [[frame, *create_ego_pose(frame)] for frame in FRAME_NUMBERS]
        np.savetxt(rig_root / "drive/poses.csv", pose_rows, "%.17g", ",", header="frame,x,y,z,qw,qx,qy,qz")
    invoke_cli("predict", "bevcar", weights_path, rig_root, "--out", tmp_path / "output", "data.sweeps=3")

    predictions = {}
    for frame, (images, radar) in frames.items():
        ego_pose = create_ego_pose(frame) if has_poses else None
        predictions[frame] = predictor.predict(images, rig_root / "calibration.yaml", radar, ego_pose)
    for frame, prediction in predictions.items():
        expected = np.load(tmp_path / f"output/probabilities/drive/{frame}.npy")
        np.testing.assert_array_equal(prediction.probabilities, expected)


def test_prediction_has_masks_class_names_and_an_image(predictor, arguments):
    prediction = predictor.predict(**arguments)
    assert prediction.class_names == predictor.class_names
    assert prediction.class_names[-1] == "vehicle"
    assert prediction.probabilities.shape == (8, 48, 48)
    np.testing.assert_array_equal(prediction.masks[:-1], prediction.probabilities[:-1] >= 0.4)
    np.testing.assert_array_equal(prediction.masks[-1], prediction.probabilities[-1] > 0.5)
    assert prediction.cell_size == 1
    assert len(prediction.to_image().getcolors(10_000)) > 3


@pytest.mark.parametrize("reference", [None, "nose"])
def test_cell_positions_are_in_the_ego_frame(predictor, arguments, reference):
    calibration = yaml.safe_load(arguments["calibration"].read_text()) | {"reference": reference}
    calibration["cameras"]["nose"]["pose"] = {"translation": [1.72, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]}
    arguments["calibration"] = calibration
    ((row, _, column),) = predictor.preprocess(**arguments).tensors["voxel_coords"][0].tolist()
    positions = predictor.predict(**arguments).compute_cell_positions()
    np.testing.assert_allclose(positions[row, column], TARGET_POINT[:2], atol=0.5)


def test_sweeps_accumulate_until_reset(predictor, arguments):
    counts = [count_radar_points(predictor, **arguments, ego_pose=create_ego_pose(frame)) for frame in range(4)]
    assert counts == [1, 2, 3, 3]
    predictor.reset()
    assert count_radar_points(predictor, **arguments, ego_pose=create_ego_pose(4)) == 1
    assert count_radar_points(predictor, **arguments | {"radar": None}, ego_pose=create_ego_pose(5)) == 1
    assert count_radar_points(predictor, **arguments) == 1
    assert count_radar_points(predictor, **arguments, ego_pose=create_ego_pose(6)) == 1


def test_sweeps_do_not_alias_the_callers_arrays(predictor, arguments):
    ego_pose = np.eye(4)
    predictor.preprocess(**arguments, ego_pose=ego_pose)
    np.testing.assert_array_equal(arguments["radar"]["side"], TARGET_RETURN)
    arguments["radar"]["side"][:] = 1000
    ego_pose[0, 3] = 1000
    assert count_radar_points(predictor, **arguments | {"radar": None}, ego_pose=np.eye(4)) == 1


def test_equivalent_argument_forms_give_the_same_result(predictor, arguments):
    predictor.predict(**arguments, ego_pose=create_ego_pose(0))
    expected = predictor.predict(**arguments, ego_pose=create_ego_pose(1)).probabilities
    predictor.reset()
    calibration = yaml.safe_load(arguments["calibration"].read_text())
    for camera in calibration["cameras"].values():
        camera["pose"] = np.array(camera["pose"])
        camera["intrinsics"] = tuple(camera["intrinsics"])
    images = {name: Image.fromarray(image) for name, image in reversed(arguments["images"].items())}
    radar = {"side": np.rec.fromarrays(TARGET_RETURN.T[::-1], names=RADAR_COLUMNS[::-1])}
    predictor.predict(images, calibration, radar, pose_to_matrix(create_ego_pose(0)))
    actual = predictor.predict(images, calibration, radar, pose_to_matrix(create_ego_pose(1))).probabilities
    np.testing.assert_array_equal(actual, expected)


def test_missing_camera_equals_a_rig_without_it(predictor, arguments, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    complete = predictor.predict(**arguments).probabilities
    del arguments["images"]["nose"]
    actual = predictor.predict(**arguments).probabilities
    with_none = predictor.predict(**arguments | {"images": arguments["images"] | {"nose": None}}).probabilities
    np.testing.assert_array_equal(with_none, actual)
    assert caplog.text.count("images['nose']: is missing") == 1

    calibration = yaml.safe_load(arguments["calibration"].read_text())
    del calibration["cameras"]["nose"]
    expected = predictor.predict(**arguments | {"calibration": calibration}).probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.abs(actual - complete).max() > 1e-2


def test_geometry_of_a_fixed_rig_is_computed_once(predictor, arguments):
    calibration = yaml.safe_load(arguments["calibration"].read_text()) | {"reference_height": 1.25}
    with patch.object(predictor.model, "compute_camera_geometry", wraps=predictor.model.compute_camera_geometry) as spy:
        for frame in range(3):
            predictor.predict(**arguments | {"calibration": calibration}, ego_pose=create_ego_pose(frame))
        assert spy.call_count == 1
        calibration["reference_height"] = 1.75
        assert predictor.predict(**arguments | {"calibration": calibration}).ego_from_grid[2, 3] == 1.75
        assert spy.call_count == 2


def test_edited_calibration_file_is_read_again(predictor, arguments):
    assert predictor.predict(**arguments).ego_from_grid[2, 3] == 1.5
    with arguments["calibration"].open("a") as file:
        file.write("reference_height: 2\n")
    assert predictor.predict(**arguments).ego_from_grid[2, 3] == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": {"nose": np.zeros((3, 8, 8), np.uint8)}}, r"images\['nose'\].*\(H, W, 3\).*\(3, 8, 8\)"),
        ({"images": {"nose": np.zeros((8, 8, 3))}}, r"dtype uint8, got .*float64"),
        ({"images": {}, "radar": None}, "images: is empty"),
        ({"exposure_poses": {"nose": np.eye(3)}}, r"exposure_poses\['nose'\].*\(4, 4\)"),
        ({"exposure_poses": {"nose": np.eye(4)}, "ego_pose": None}, "exposure_poses: needs ego_pose"),
        ({"images": {"tail": np.zeros((8, 8, 3), np.uint8)}}, "no such sensor tail"),
        ({"images": np.zeros((3, 8, 8, 3), np.uint8)}, "images: expected a dict"),
        ({"radar": {"side": np.zeros((5, 4))}}, r"radar\['side'\].*\(N, 6\).*\(5, 4\)"),
        ({"radar": {"side": np.zeros(5, [("x", "f4"), ("y", "f4")])}}, "no column rcs, vx, vy"),
        ({"radar": {"roof": TARGET_RETURN}}, "no such sensor roof"),
        ({"ego_pose": np.eye(3)}, r"ego_pose.*\(4, 4\).*\(3, 3\)"),
        ({"ego_pose": 2 * np.eye(4)}, "ego_pose: expected a rotation"),
        ({"ego_pose": np.zeros(7)}, "unit quaternion"),
        ({"calibration": {"cameras": {}}}, "calibration: cameras"),
        ({"calibration": "absent.yaml"}, r"absent\.yaml: no such file"),
    ],
)
def test_invalid_argument_is_named_and_leaves_no_sweep(predictor, arguments, overrides, message):
    arguments["ego_pose"] = np.eye(4)
    with pytest.raises(UserError, match=message):
        predictor.predict(**arguments | overrides)
    assert count_radar_points(predictor, **arguments) == 1
