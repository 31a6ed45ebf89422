"""`load_predictor` for RGB-D frames: equality with `segwright predict`, input checks, and the map's state."""

import copy

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.smnet.classes import PUBLISHED_CLASSES
from segwright.data.smnet.synthetic import CLASS_NAMES
from segwright.evaluate.predictor import NonFiniteOutputError
from support.commands import invoke_cli
from support.rooms import INTRINSICS, Y_UP_TO_Z_UP, render_frames, write_frames, write_upstream_checkpoint

_, FRAMES = render_frames(6)


@pytest.fixture
def predictor(color_weights):
    return load_predictor(color_weights, device="cpu")


def convert_to_millimeters(depth):
    return np.round(depth * 1000).astype(np.uint16)


def assert_equals_command(predictor, result, weights, directory, *settings):
    """Assert that `result` and the predictor's logits are those that the command writes for `directory`."""
    output_directory = directory.parent / "out"
    invoke_cli("predict", "smnet", weights, directory, "--out", output_directory, *settings)
    assert len(np.unique(result.labels)) > 1
    with h5py.File(output_directory / f"semmap/{directory.name}.h5") as file:
        np.testing.assert_array_equal(result.labels, file["semmap"], strict=True)
        np.testing.assert_array_equal(result.observed, file["observed_map"], strict=True)
        np.testing.assert_array_equal(result.heights, file["heights"], strict=True)
        np.testing.assert_array_equal(result.colours, file["colours"], strict=True)
        np.testing.assert_array_equal(predictor.get_map(with_logits=True).logits, file["scores"], strict=True)
        assert result.origin == tuple(file.attrs["origin"])
        assert result.cell == file.attrs["cell"]
    with Image.open(output_directory / f"pictures/{directory.name}/labels.png") as image:
        np.testing.assert_array_equal(result.to_image(), image.convert("RGB"))


def test_map_equals_the_command(predictor, color_weights, tmp_path):
    for color, depth, pose in FRAMES:
        result = predictor.predict(color, convert_to_millimeters(depth), pose, INTRINSICS)
    assert predictor.class_names == result.class_names == CLASS_NAMES
    assert_equals_command(predictor, result, color_weights, write_frames(tmp_path / "scan", FRAMES))


def test_added_frames_are_decoded_by_the_next_call(predictor, color_weights, tmp_path):
    for index, (color, depth, pose) in enumerate(FRAMES):
        add_frame = predictor.predict if index == 1 else predictor.add_frame
        add_frame(color, convert_to_millimeters(depth), pose, INTRINSICS)
    assert_equals_command(predictor, predictor.get_map(), color_weights, write_frames(tmp_path / "scan", FRAMES))


def test_settings_and_color_intrinsics_act_as_in_the_command(color_weights, tmp_path):
    directory = write_frames(tmp_path / "scan", FRAMES, "scannet")
    color_intrinsics = INTRINSICS * [[2], [2], [1]]
    np.savetxt(directory / "intrinsic/intrinsic_color.txt", color_intrinsics)
    _, large_frames = render_frames(len(FRAMES), image_size=(96, 128), intrinsics=color_intrinsics)
    data_settings = {"up": "z", "max_depth": 3, "depth_unit": 0.0009, "intrinsics": (51, 52, 30, 24)}
    predictor = load_predictor(color_weights, device="cpu", data=data_settings)
    for index, ((color, _, _), (_, depth, pose)) in enumerate(zip(large_frames, FRAMES, strict=True)):
        Image.fromarray(color).save(directory / f"color/{index}.png")
        depth = convert_to_millimeters(depth)
        result = predictor.predict(color, depth, Y_UP_TO_Z_UP @ pose, color_intrinsics=color_intrinsics)
    settings = ("data.max_depth=3", "data.depth_unit=0.0009", "data.intrinsics=51,52,30,24")
    assert_equals_command(predictor, result, color_weights, directory, *settings)


def test_results_and_inputs_are_not_modified_by_later_calls(predictor):
    color, depth, pose = copy.deepcopy(FRAMES[0])
    depth[0] = np.nan
    depth[1] = 1000
    inputs = (color[:, ::-1], depth, pose, INTRINSICS.copy())
    for array in inputs:
        array.flags.writeable = False
    first_result = predictor.predict(*inputs)
    first_result_copy = copy.deepcopy(first_result)
    second_result = predictor.predict(*FRAMES[1], INTRINSICS)
    assert second_result.observed.sum() > first_result.observed.sum()
    np.testing.assert_equal(vars(first_result), vars(first_result_copy))

    second_result_copy = copy.deepcopy(second_result)
    second_result.labels[:] = 255
    np.testing.assert_equal(vars(predictor.get_map()), vars(second_result_copy))


def test_reset_starts_a_new_map(predictor):
    expected = predictor.predict(*FRAMES[0], INTRINSICS)
    predictor.predict(*FRAMES[3], INTRINSICS)
    predictor.reset()
    assert predictor.get_map(with_logits=True).logits.shape == (len(CLASS_NAMES), 0, 0)
    with pytest.raises(UserError, match="map is empty"):
        predictor.get_map().to_image()
    np.testing.assert_equal(vars(predictor.predict(*FRAMES[0], INTRINSICS)), vars(expected))

    predictor.reset(origin=(-4, -3), shape=(90, 100))
    result = predictor.predict(*FRAMES[0], INTRINSICS)
    assert result.origin == (-4, -3)
    assert result.labels.shape == (90, 100)


def test_frames_without_pose_or_depth_are_skipped(predictor):
    expected = predictor.predict(*FRAMES[0], INTRINSICS)
    color, depth, pose = FRAMES[3]
    np.testing.assert_equal(vars(predictor.predict(color, depth, pose * np.nan, INTRINSICS)), vars(expected))
    np.testing.assert_equal(vars(predictor.predict(color, depth * 0, pose, INTRINSICS)), vars(expected))


# The argument, a function that makes it invalid, and the expected message
INVALID_ARGUMENTS = {
    "float color": ("color", lambda color: color / 255, r"\(H, W, 3\) and dtype uint8, got .* dtype float64"),
    "channels first": ("color", lambda color: color.transpose(2, 0, 1), r"\(H, W, 3\).*got shape \(3, 48, 64\)"),
    "color size": ("color", lambda color: color[:40], "is 64×40, and its depth is 64×48"),
    "empty color": ("color", lambda color: color[:0], r"with pixels, got color of shape \(0, 64, 3\)"),
    "8-bit depth": ("depth", lambda depth: depth.astype(np.uint8), "floating or uint16.*got .* dtype uint8"),
    "depth with channels": ("depth", lambda depth: depth[..., None], r"\(H, W\).*got shape \(48, 64, 1\)"),
    "pose as a list": ("pose", np.ndarray.tolist, r"\(4, 4\).*got a list"),
    "transposed pose": ("pose", np.transpose, "a rotation and a translation"),
    "missing intrinsics": ("intrinsics", lambda _: None, r"\(3, 3\).*got a NoneType"),
    "transposed intrinsics": ("intrinsics", np.transpose, "a camera matrix"),
    "unscaled intrinsics": ("intrinsics", lambda matrix: matrix * [[2], [2], [1]], r"principal point \(61, 48\)"),
}


@pytest.mark.parametrize("case", INVALID_ARGUMENTS)
def test_invalid_argument_is_rejected(case, predictor):
    name, make_invalid, expected_message = INVALID_ARGUMENTS[case]
    arguments = dict(zip(("color", "depth", "pose", "intrinsics"), (*FRAMES[1], INTRINSICS), strict=True))
    arguments[name] = make_invalid(arguments[name])
    with pytest.raises(UserError, match=expected_message):
        predictor.predict(**arguments)
    assert predictor.get_map().labels.size == 0


def test_non_finite_logits_are_reported_on_every_call(predictor):
    predictor.predict(*FRAMES[0], INTRINSICS)
    with torch.no_grad():
        predictor.model.rnn.bias_ih.fill_(torch.nan)
    with pytest.raises(NonFiniteOutputError):
        predictor.predict(*FRAMES[1], INTRINSICS)
    with pytest.raises(NonFiniteOutputError):
        predictor.get_map()


def test_upstream_weights_have_the_published_classes_and_need_rednet(tmp_path):
    predictor = load_predictor(write_upstream_checkpoint("smnet_small", tmp_path), device="cpu")
    assert predictor.class_names == tuple(PUBLISHED_CLASSES)
    with pytest.raises(UserError, match=r"model\.encoder\.weights="):
        predictor.predict(*FRAMES[0], INTRINSICS)
