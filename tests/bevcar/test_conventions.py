"""Calibrations and ego poses in other conventions: refused with the setting that fits, and right with it."""

import json
import re

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from segwright import UserError, load_predictor
from segwright.data.bevcar.calibration import parse_calibration
from support.commands import invoke_cli
from support.rig import FRAME_NUMBERS

BODY_FROM_OPTICAL = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def get_quaternions(rotation, order="wxyz"):
    return np.roll(rotation.as_quat(), 1 if order == "wxyz" else 0, -1)


def create_mount(position, yaw=0, pitch=0, roll=0):
    """Return a camera's rotation and position. A positive pitch looks down."""
    return Rotation.from_euler("ZYX", [yaw, pitch, roll], degrees=True) * BODY_FROM_OPTICAL, np.array(position, float)


def create_ring(names, radius=1.0, height=1.5, **angles):
    yaws = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
    positions = np.column_stack([radius * np.cos(yaws), radius * np.sin(yaws), np.full(len(yaws), height)])
    return {name: create_mount(positions[i], np.degrees(yaws[i]), **angles) for i, name in enumerate(names)}


def describe_rig(mounts, radar_position=None, **conventions):
    """Return a calibration that is written in `conventions`, without stating them."""

    def describe_pose(rotation, position):
        if conventions.get("pose_direction"):
            position = -rotation.inv().apply(position)
            rotation = rotation.inv()
        scale = {"m": 1, "cm": 100, "mm": 1000}[conventions.get("length_unit", "m")]
        quaternion = get_quaternions(rotation, conventions.get("quaternion_order", "wxyz"))
        return {"translation": (scale * position).tolist(), "rotation": quaternion.tolist()}

    axes = {"opencv": Rotation.identity(), "opengl": Rotation.from_euler("x", np.pi), "flu": BODY_FROM_OPTICAL.inv()}
    cameras = {}
    for name, (rotation, position) in mounts.items():
        pose = describe_pose(rotation * axes[conventions.get("camera_axes", "opencv")], position)
        cameras[name] = {"pose": pose, "intrinsics": [50, 50, 48, 32]}
    if radar_position is None:
        return {"cameras": cameras}
    radar_pose = describe_pose(Rotation.identity(), np.array(radar_position))
    return {"cameras": cameras, "radars": {"bumper": {"pose": radar_pose}}}


SIDES = ("front", "left", "back", "right")
ORDINARY_RIGS = {
    "named ring": create_ring(SIDES),
    "cameras at one point": {name: create_mount([1, 0, 1.5], 90 * index) for index, name in enumerate(SIDES)},
    "unnamed ring": create_ring("abcdef", pitch=10),
    "one camera": {"cam0": create_mount([1.7, 0, 1.5])},
    "stereo pair": {"left": create_mount([1.7, 0.2, 1.5], pitch=5), "right": create_mount([1.7, -0.2, 1.5], pitch=5)},
}
CONVENTIONS = [
    {"pose_direction": "vehicle_to_sensor"},
    {"quaternion_order": "xyzw"},
    {"camera_axes": "opengl"},
    {"camera_axes": "flu"},
    {"length_unit": "mm"},
    {"length_unit": "cm"},
    {"pose_direction": "vehicle_to_sensor", "quaternion_order": "xyzw"},
]


@pytest.mark.parametrize("conventions", CONVENTIONS, ids=str)
@pytest.mark.parametrize("rig_name", ORDINARY_RIGS)
def test_other_convention_is_refused_with_the_settings_that_resolve_it(rig_name, conventions):
    expected = parse_calibration(describe_rig(ORDINARY_RIGS[rig_name], [3.4, 0, 0.5]), "rig")
    values = describe_rig(ORDINARY_RIGS[rig_name], [3.4, 0, 0.5], **conventions)
    with pytest.raises(UserError) as error:
        parse_calibration(values, "rig")
    assert dict(re.findall(r"`(\w+): (\w+)`", str(error.value))) == conventions | {"check_plausibility": "false"}
    parse_calibration(values | {"check_plausibility": False}, "rig")
    actual = parse_calibration(values | conventions, "rig")
    np.testing.assert_allclose(actual.ego_from_cam, expected.ego_from_cam, atol=1e-9)
    np.testing.assert_allclose(actual.radars["bumper"].pose, expected.radars["bumper"].pose, atol=1e-9)


UNUSUAL_RIGS = {
    "drone": {"cam": create_mount([0, 0, 120], pitch=90)},
    "oblique drone": create_ring(SIDES, 0.2, 60, pitch=45),
    "mast": {"front": create_mount([-1, 0, 8], pitch=60), "down": create_mount([-1, 0, 8], pitch=90)},
    "upside down": create_ring(SIDES, roll=180),
    "upside down and unnamed": create_ring("abcd", roll=180),
    "pair upside down": create_ring(["front", "rear"], roll=180),
    "one camera upside down": {"cam": create_mount([1.7, 0, 1.5], roll=180)},
    "rear camera upside down": create_ring(SIDES) | {"back": create_mount([-1, 0, 1], 180, roll=180)},
    "portrait": create_ring("abcdef", roll=90),
    "one portrait camera": {"cam": create_mount([1, 0, 1.5], roll=-90)},
    "small robot": create_ring(SIDES, 0.05, 0.08, pitch=-10),
    "truck": {
        "front": create_mount([6, 0, 3.2], pitch=15),
        "mirror_left": create_mount([5.5, 1.5, 2.8], 170, 10, 90),
        "trailer": create_mount([-16, 0, 3.9], 180, 40),
    },
    "facing inward": {"a": create_mount([3, 0, 3], 180, 30), "b": create_mount([-3, 0, 3], 0, 30)},
}


@pytest.mark.parametrize("radar_position", [None, [3.4, 0, 0.5]])
@pytest.mark.parametrize("rig_name", UNUSUAL_RIGS)
def test_unusual_rig_is_accepted_unchanged(rig_name, radar_position):
    mounts = UNUSUAL_RIGS[rig_name]
    calibration = parse_calibration(describe_rig(mounts, radar_position), "rig")
    expected = [rotation.as_matrix() for rotation, _ in mounts.values()]
    np.testing.assert_allclose(calibration.ego_from_cam[:, :3, :3], expected, atol=1e-9)


@pytest.mark.parametrize("command", ["check", "evaluate", "predict"])
def test_commands_lead_with_the_inverted_extrinsics(command, rig_root, weights_path, tmp_path):
    path = rig_root / "calibration.yaml"
    calibration = yaml.safe_load(path.read_text())
    for camera in calibration["cameras"].values():
        camera["pose"] = np.linalg.inv(camera["pose"]).tolist()
    path.write_text(json.dumps(calibration))
    weights = [] if command == "check" else [weights_path]
    output = invoke_cli(command, "bevcar", *weights, rig_root, "--out", tmp_path / "output", status=2)
    assert "pose_direction: vehicle_to_sensor" in output
    assert "has no scene" not in output


@pytest.fixture(scope="module")
def predictor(weights_path):
    return load_predictor(weights_path, device="cpu", data={"sweeps": 3})


def preprocess_drive(predictor, ego_poses, radar_scale=1, camera=None, **conventions):
    """Return the last frame's voxel coordinates."""
    calibration = describe_rig(ORDINARY_RIGS["one camera"], [3.4, 0, 0.5]) | conventions
    calibration["cameras"]["cam0"] |= camera or {}
    images = {"cam0": np.zeros((64, 96, 3), np.uint8)}
    radar = {"bumper": radar_scale * np.array([[10.2, 3.2, 0, 1, 0, 0]])}
    predictor.reset()
    batches = [predictor.preprocess(images, calibration, radar, pose) for pose in ego_poses]
    return batches[-1].tensors["voxel_coords"].tolist()


def create_trajectory():
    """Return the rotations and positions of a vehicle on a curve."""
    headings = np.linspace(0.7, 1.1, len(FRAME_NUMBERS))
    positions = 30 * np.column_stack([np.sin(headings), -np.cos(headings), np.zeros(len(headings))])
    return Rotation.from_euler("z", headings[:, None]), positions + np.array([100, 50, 0])


@pytest.mark.parametrize(
    "conventions",
    [{"ego_quaternion_order": "xyzw"}, {"ego_pose_direction": "world_to_vehicle"}, {"ego_length_unit": "mm"}],
)
def test_ego_poses_in_another_convention(predictor, conventions):
    rotations, positions = create_trajectory()
    expected = preprocess_drive(predictor, np.column_stack([positions, get_quaternions(rotations)]))
    if "ego_pose_direction" in conventions:
        rotations = rotations.inv()
        positions = -rotations.apply(positions)
    if "ego_length_unit" in conventions:
        positions = 1000 * positions
    poses = np.column_stack([positions, get_quaternions(rotations, conventions.get("ego_quaternion_order", "wxyz"))])
    ((name, value),) = conventions.items()
    with pytest.raises(UserError, match=f"`{name}: {value}`.*check_plausibility"):
        preprocess_drive(predictor, poses)
    assert preprocess_drive(predictor, poses, **conventions) == expected


def test_utm_poses_need_float64(predictor, rig_root, weights_path, tmp_path):
    rotations, positions = create_trajectory()
    poses = np.column_stack([positions + np.array([5e5, 5.4e6, 0]), get_quaternions(rotations)])
    assert len(preprocess_drive(predictor, poses)[0]) == 3
    with pytest.raises(UserError, match=r"float32 precision, in steps of 0\.5"):
        preprocess_drive(predictor, poses.astype(np.float32))
    rows = np.column_stack([FRAME_NUMBERS, poses.astype(np.float32)])
    np.savetxt(rig_root / "drive/poses.csv", rows, "%.17g", ",", header="frame,x,y,z,qw,qx,qy,qz", comments="")
    output = invoke_cli("predict", "bevcar", weights_path, rig_root, "--out", tmp_path / "output", status=2)
    assert re.search(r"poses\.csv: .* float32 precision", output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"camera": {"intrinsics": [4.2, 4.2, 48, 32]}}, "field of view of 170°"),
        ({"camera": {"intrinsics": [25, 25, 24, 16]}}, "principal point is at 24, 16"),
        ({"camera": {"intrinsics": [100, 100, 96, 64], "size": [96, 64]}}, "principal point is at 96, 64 of 96×64"),
        ({"camera": {"size": [64, 96]}}, "calibrated for 64×96"),
        ({"radar_scale": 1000}, "median return is 10,690 m away"),
    ],
)
def test_implausible_intrinsics_and_radar_are_refused_unless_overridden(predictor, arguments, message):
    with pytest.raises(UserError, match=f"{message}.*check_plausibility: false"):
        preprocess_drive(predictor, [None], **arguments)
    preprocess_drive(predictor, [None], **arguments, check_plausibility=False)


def test_reversing_passes_unless_the_quaternion_order_explains_it(predictor):
    positions = np.arange(5)[:, None] * [2.0, 0, 0]
    preprocess_drive(predictor, np.column_stack([-positions, np.tile([1, 0, 0, 0], (5, 1))]))
    with pytest.raises(UserError, match=r"only backward.*ego_quaternion_order: xyzw"):
        preprocess_drive(predictor, np.column_stack([positions, np.tile([0, 0, 0, 1], (5, 1))]))
