"""Poses and depth in other conventions and units: refused with the setting that fits, and right with it."""

import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright import UserError, load_predictor
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.frame_files import read_depth
from segwright.data.smnet.sequences import open_sequence
from segwright.data.smnet.synthetic import render_room, write_synthetic_dataset
from support.commands import invoke_cli
from support.recorded import get_external_test_file
from support.rooms import IMAGE_SIZE, INTRINSICS, Y_UP_TO_Z_UP, render_frames, write_frames

ROOM, FRAMES = render_frames(20)
TRANSLATION_MASK = np.pad(np.ones((3, 1), bool), [(0, 1), (3, 0)])
# The settings, and a function that writes a pose in that convention
CONVENTIONS = {
    "pose_direction=world_to_camera": np.linalg.inv,
    "camera_axes=opengl": lambda pose: pose * [1, -1, -1, 1],
    "camera_axes=flu": lambda pose: pose[:, [2, 0, 1, 3]] * [1, -1, -1, 1],
    "pose_unit=0.001": lambda pose: np.where(TRANSLATION_MASK, 1000 * pose, pose),
}


def parse_setting(setting):
    return dict([setting.split("=")])


def assert_refused_and_resolved(path, setting, expected_poses, **settings):
    with pytest.raises(UserError, match=rf"Set data\.{setting}\. .*data\.check_plausibility=false"):
        open_sequence(path, DataConfig(**settings))
    sequence = open_sequence(path, DataConfig(**parse_setting(setting), **settings))
    np.testing.assert_allclose(sequence.poses, expected_poses, atol=1e-6)


@pytest.mark.parametrize("setting", CONVENTIONS)
def test_other_pose_convention_in_files_and_in_the_predictor(setting, color_weights, tmp_path):
    frames = [(color, depth, CONVENTIONS[setting](pose)) for color, depth, pose in FRAMES]
    directory = write_frames(tmp_path / "scan", frames)
    assert_refused_and_resolved(directory, setting, [pose for _, _, pose in FRAMES])
    output = invoke_cli("predict", "smnet", color_weights, directory, "--out", tmp_path / "out", "data.up=y", status=2)
    assert f"data.{setting}" in output
    assert len(open_sequence(directory, DataConfig(check_plausibility=False))) == len(FRAMES)

    def map_frames(frames, **settings):
        predictor = load_predictor(color_weights, device="cpu", data=settings)
        return [predictor.predict(*frame, INTRINSICS) for frame in frames][-1]

    with pytest.raises(UserError, match=r"data\." + setting.partition("=")[0]):
        map_frames(frames)
    actual = map_frames(frames[:6], **parse_setting(setting))
    assert np.nanmean(actual.heights) == pytest.approx(np.nanmean(map_frames(FRAMES[:6]).heights), abs=1e-3)


@pytest.mark.parametrize("setting", CONVENTIONS)
def test_other_pose_convention_in_real_frames(setting, tmp_path):
    source = get_external_test_file("samples/rgbd/7scenes")
    directory = tmp_path / "kitchen"
    directory.mkdir()
    for path in source.iterdir():
        if path.name.endswith(".pose.txt"):
            np.savetxt(directory / path.name, CONVENTIONS[setting](np.loadtxt(path)))
        else:
            shutil.copyfile(path, directory / path.name)
    assert_refused_and_resolved(directory, setting, open_sequence(source, DataConfig()).poses)


def test_quaternion_order_in_tum_and_habitat_files(tmp_path):
    directory = write_frames(tmp_path / "tum", FRAMES, "tum")
    rows = np.loadtxt(directory / "groundtruth.txt")
    np.savetxt(directory / "groundtruth.txt", rows[:, [0, 1, 2, 3, 7, 4, 5, 6]])
    assert_refused_and_resolved(directory, "quaternion_order=wxyz", [pose for _, _, pose in FRAMES])

    write_synthetic_dataset(tmp_path / "rooms", 0, 3)
    path = min(tmp_path.glob("rooms/tours/*.h5"))
    expected_poses = open_sequence(path, DataConfig()).poses
    with h5py.File(path, "r+") as file:
        file["sensor_rotations"][...] = np.roll(file["sensor_rotations"], 1, 1)
    with pytest.raises(UserError, match=r"data\.quaternion_order=wxyz"):
        open_sequence(path, DataConfig())
    np.testing.assert_allclose(
        open_sequence(path, DataConfig(quaternion_order="wxyz")).poses, expected_poses, atol=1e-9
    )


@pytest.mark.parametrize("depth_unit", [0.01, 0.0002])
def test_other_depth_unit_in_real_frames(depth_unit, tmp_path):
    source = get_external_test_file("samples/rgbd/7scenes")
    directory = shutil.copytree(source, tmp_path / "kitchen", copy_function=shutil.copyfile)
    directory.chmod(0o755)
    for path in directory.glob("*.depth.png"):
        millimeters = np.asarray(Image.open(path)) % 65535
        Image.fromarray(np.round(millimeters / 1000 / depth_unit).astype(np.uint16)).save(path, compress_level=0)
    assert_refused_and_resolved(directory, f"depth_unit={depth_unit}", open_sequence(source, DataConfig()).poses)


@pytest.mark.parametrize(("pitch", "roll"), [(-90, 0), (-20, 180), (0, 180), (-20, 90), (10, -90), (25, 0)])
def test_unusual_mount_is_accepted(pitch, roll, color_weights, tmp_path):
    frames = []
    for yaw in range(0, 200, 20):
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler("YXZ", [yaw, pitch, roll], degrees=True).as_matrix() * [1, -1, -1]
        pose[:3, 3] = (yaw / 300, 1.4, 0.1)
        frames.append((*render_room(ROOM, pose, INTRINSICS, IMAGE_SIZE), pose))
    assert len(open_sequence(write_frames(tmp_path / "scan", frames), DataConfig(up="y"))) == len(frames)
    predictor = load_predictor(color_weights, device="cpu")
    assert all(predictor.preprocess(*frame, INTRINSICS).frames for frame in frames)


@pytest.mark.parametrize("up", ["-y", "z", "x"])
def test_wrong_up_axis_is_refused(up, tmp_path):
    with pytest.raises(UserError, match=r"points along y\. Check data\.up"):
        open_sequence(write_frames(tmp_path / "scan", FRAMES), DataConfig(up=up))


# The arguments of the predictor for each frame, and the expected message
IMPLAUSIBLE_FRAMES = {
    "float millimeters": (lambda depth, pose: (1000 * depth, pose, INTRINSICS), r"data\.depth_unit"),
    "z up": (lambda depth, pose: (depth, Y_UP_TO_Z_UP @ pose, INTRINSICS), r"data\.up"),
    "float32 UTM": (
        lambda depth, pose: (depth, np.float32(pose + 5e6 * TRANSLATION_MASK), INTRINSICS),
        "float32 precision",
    ),
    "focal length in mm": (lambda depth, pose: (depth, pose, INTRINSICS - np.diag([46, 48, 0])), "field of view"),
}


@pytest.mark.parametrize("case", IMPLAUSIBLE_FRAMES)
def test_predictor_refuses_implausible_frames(case, color_weights):
    create_arguments, message = IMPLAUSIBLE_FRAMES[case]
    predictor = load_predictor(color_weights, device="cpu")
    with pytest.raises(UserError, match=rf"{message}.*data\.check_plausibility=false"):
        _ = [predictor.preprocess(color, *create_arguments(depth, pose)) for color, depth, pose in FRAMES]


def test_pgm_depth_is_not_stretched_by_its_maximum(tmp_path):
    path = tmp_path / "depth.pgm"
    path.write_bytes(b"P5\n3 1\n4095\n" + np.array([0, 1000, 4000], ">u2").tobytes())
    assert read_depth(path).tolist() == [[0, 1000, 4000]]


def test_float32_timestamps_are_refused(tmp_path):
    directory = write_frames(tmp_path / "tum", FRAMES, "tum")
    rows = np.loadtxt(directory / "groundtruth.txt")
    np.savetxt(directory / "groundtruth.txt", rows.astype(np.float32))
    with pytest.raises(UserError, match=r"groundtruth\.txt: its 20 lines have only 1 different timestamps"):
        open_sequence(directory, DataConfig())


def test_labels_of_which_none_is_a_class_are_refused(color_weights, tmp_path):
    root = tmp_path / "rooms"
    write_synthetic_dataset(root, 0, 3)
    for path in root.glob("object_point_clouds/*.h5"):
        with h5py.File(path, "r+") as file:
            file["sem_ids"][...] = 0
    for arguments in (
        ["evaluate", "smnet", color_weights, root],
        ["prepare", "smnet", root, tmp_path / "prepared", "model.encoder.name=colour"],
    ):
        assert "every label is the background" in invoke_cli(*arguments, status=2)
