"""Directories of RGB-D frames in their common layouts and with common defects, read through `segwright predict`."""

import shutil

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from support.commands import invoke_cli
from support.recorded import get_external_test_file
from support.rooms import INTRINSICS, Y_UP_TO_Z_UP, render_frames, write_frames

_, FRAMES = render_frames()


@pytest.fixture
def predict_map(color_weights, tmp_path):
    """A function that returns the datasets of a directory's predicted map, and the command's "output"."""

    def run_prediction(directory, *arguments):
        output = invoke_cli("predict", "smnet", color_weights, directory, "--out", tmp_path / "out", *arguments)
        with h5py.File(tmp_path / f"out/semmap/{directory.name}.h5") as file:
            return {name: file[name][()] for name in file} | {"output": output}

    return run_prediction


@pytest.fixture
def get_prediction_error(color_weights, tmp_path):
    def run_failing_prediction(directory, *arguments):
        return invoke_cli("predict", "smnet", color_weights, directory, "--out", tmp_path / "out", *arguments, status=2)

    return run_failing_prediction


@pytest.fixture
def sequence_directory(tmp_path):
    return write_frames(tmp_path / "my tour é.1", FRAMES)


def assert_maps_match(actual, expected):
    for name in ("height_map", "colours"):
        assert (actual[name] == expected[name]).mean() > 0.998
    assert np.abs(actual["scores"] - expected["scores"]).mean() < 1e-3


@pytest.mark.parametrize("layout", ["scannet", "tum"])
def test_layouts_give_the_same_map(layout, sequence_directory, predict_map, tmp_path):
    assert_maps_match(predict_map(write_frames(tmp_path / layout, FRAMES, layout)), predict_map(sequence_directory))


def test_delimiters_line_endings_and_hidden_files_do_not_change_the_map(sequence_directory, predict_map):
    expected = predict_map(sequence_directory)
    delimiters = [",", "\t", "; ", "  "]
    for index, path in enumerate(sorted(sequence_directory.glob("*.txt"))):
        text = path.read_text().replace(" ", delimiters[index % 4]).replace("\n", "\r\n\r\n")
        path.write_text(text, encoding="utf-8-sig", newline="")
    for hidden_name in (".DS_Store", "._frame-000000.depth.png"):
        (sequence_directory / hidden_name).write_bytes(b"\0")
    assert_maps_match(predict_map(sequence_directory), expected)


def test_settings_replace_calibration_files(sequence_directory, predict_map, get_prediction_error):
    expected = predict_map(sequence_directory)
    for index, (_, depth, pose) in enumerate(FRAMES):
        np.savetxt(sequence_directory / f"frame-{index:06d}.pose.txt", (Y_UP_TO_Z_UP.T @ pose)[:3])
        (sequence_directory / f"frame-{index:06d}.depth.png").unlink()
        np.save(sequence_directory / f"frame-{index:06d}.depth.npy", 100 * depth)
    (sequence_directory / "camera-intrinsics.txt").unlink()
    (sequence_directory / "world-to-upright.txt").unlink()
    settings = ("data.intrinsics=50,52,30.5,24", "data.depth_unit=0.01", "data.up=-z")
    for given_count, missing_setting in enumerate(settings):
        assert missing_setting.partition("=")[0] in get_prediction_error(sequence_directory, *settings[:given_count])
    assert_maps_match(predict_map(sequence_directory, *settings), expected)


def test_default_up_axis_is_rejected_if_the_poses_contradict_it(tmp_path, get_prediction_error):
    y_up_frames = [(color, depth, Y_UP_TO_Z_UP.T @ pose) for color, depth, pose in FRAMES]
    assert "the up axis is unknown" in get_prediction_error(write_frames(tmp_path / "scan", y_up_frames, "scannet"))


def test_invalid_frames_are_skipped_and_counted(sequence_directory, predict_map, tmp_path):
    (sequence_directory / "frame-000010.pose.txt").write_text("-inf -1.#INF nan 1.#QNAN\n" * 4)
    Image.fromarray(np.full((48, 64), 65535, np.uint16)).save(sequence_directory / "frame-000011.depth.png")
    (sequence_directory / "frame-000009.depth.png").unlink()
    actual = predict_map(sequence_directory)
    assert "12 frames, 1 skipped without a finite pose" in actual["output"]
    assert "1 skipped without depth up to 20 m" in actual["output"]
    assert "1 skipped without a depth image" in actual["output"]
    assert_maps_match(actual, predict_map(write_frames(tmp_path / "shorter", FRAMES[:9])))


def test_color_of_another_size_is_aligned_or_rejected(sequence_directory, predict_map, get_prediction_error):
    expected = predict_map(sequence_directory)
    color_intrinsics = INTRINSICS * [[2.1], [2.1], [1]] + [[0, 0, 8], [0, 0, 3], [0, 0, 0]]
    _, large_frames = render_frames(image_size=(110, 150), intrinsics=color_intrinsics)
    for index, (color, _, _) in enumerate(large_frames):
        Image.fromarray(color).save(sequence_directory / f"frame-{index:06d}.color.png")
    assert "is 150×110, and its depth is 64×48" in get_prediction_error(sequence_directory)

    np.savetxt(sequence_directory / "color-intrinsics.txt", color_intrinsics)
    color_errors = np.abs(predict_map(sequence_directory)["colours"].astype(int) - expected["colours"]).max(2)
    assert np.quantile(color_errors[expected["observed_map"]], 0.75) <= 2

    np.savetxt(sequence_directory / "color-intrinsics.txt", INTRINSICS)
    message = get_prediction_error(sequence_directory)
    assert "is 150×110, but its intrinsics have the principal point (30.5, 24)" in message


# The file that the message must name, a function that corrupts it, and the expected cause
CORRUPTIONS = {
    "transposed pose": ("frame-000003.pose.txt", lambda path: np.savetxt(path, FRAMES[3][2].T), "not a rotation"),
    "decimal and separating commas": (
        "frame-000003.pose.txt",
        lambda path: path.write_text(path.read_text().replace(".", ",").replace(" ", ",")),
        "32 numbers",
    ),
    "8-bit depth": ("frame-000003.depth.png", lambda path: Image.new("L", (64, 48), 9).save(path), "16 bits"),
    "truncated depth": ("frame-000003.depth.png", lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated"),
    "missing color": (
        "frame-000003.depth.png",
        lambda path: (path.parent / "frame-000003.color.png").unlink(),
        "has no color file",
    ),
    "duplicate color": (
        "frame-000003.color.png",
        lambda path: shutil.copy(path, path.with_suffix(".jpg")),
        "same frame",
    ),
    "empty intrinsics": ("camera-intrinsics.txt", lambda path: path.write_text(""), "0 numbers"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_error_names_the_corrupt_file(corruption, sequence_directory, get_prediction_error):
    file_name, corrupt_file, expected_cause = CORRUPTIONS[corruption]
    corrupt_file(sequence_directory / file_name)
    message = get_prediction_error(sequence_directory)
    assert f"{sequence_directory / file_name}: " in message
    assert expected_cause in message


def test_7scenes_kitchen_table_has_its_real_size(predict_map, tmp_path):
    result = predict_map(get_external_test_file("samples/rgbd/7scenes"), "model.cell=0.02")
    is_at_table_height = np.abs(result["heights"] - 0.71) < 0.04
    components, _ = ndimage.label(ndimage.binary_opening(ndimage.binary_fill_holes(is_at_table_height), iterations=3))
    table_mask = components == np.bincount(components[components > 0]).argmax()
    (table_box,) = ndimage.find_objects(table_mask.astype(int))
    size_x = 0.02 * np.median(table_mask[table_box].sum(1))
    size_z = 0.02 * np.median(table_mask[table_box].sum(0))
    assert (size_x, size_z) == pytest.approx((2.1, 0.9), abs=0.1)  # the real size is known to one decimal
    assert table_mask[table_box][5:-5, 5:-5].mean() > 0.99  # a rectangle, apart from noise at its edges
    assert np.nanmedian(result["heights"][table_mask]) == pytest.approx(0.71, abs=0.02)
    for name in ("labels", "heights", "colours"):
        assert Image.open(tmp_path / f"out/pictures/7scenes/{name}.png").size == table_mask.shape[::-1]


def test_12_bit_colors_need_a_value_range(sequence_directory, predict_map, get_prediction_error):
    expected = predict_map(sequence_directory)
    for path in sequence_directory.glob("*.color.png"):
        cv2.imencode(".png", np.asarray(Image.open(path))[..., ::-1].astype(np.uint16) * 16)[1].tofile(path)
    assert "Set data.value_range" in get_prediction_error(sequence_directory)
    assert_maps_match(predict_map(sequence_directory, "data.value_range=[0, 4095]", "--force"), expected)
