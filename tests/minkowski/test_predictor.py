"""`load_predictor` for point clouds."""

import numpy as np
import pytest
import torch

from segwright import load_predictor
from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.common.errors import UserError
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.synthetic import generate_room
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.unet import MinkowskiUNet
from support.commands import invoke_cli

POINTS, _colors, _ = generate_room(np.random.default_rng(0), (2, 1), 120)
COLORS = _colors.astype(np.uint8)
PREPROCESSING = {"classes": {2: "a", 4: "b", 5: "b", 9: "c"}, "features": ["colour"], "voxel": 0.2, "gap": 1}


@pytest.fixture(scope="module")
def predictor(demo_run):
    return load_predictor(demo_run, device="cpu")


def write_random_weights(path, name, preprocessing):
    """Write a model with three input channels and three classes. Without biases, its labels depend on the input."""
    torch.manual_seed(0)
    config = MinkowskiUNetConfig(name=name, width=0.125)
    model = MinkowskiUNet(config, 3, 3)
    torch.nn.init.zeros_(model.final.bias)
    write_checkpoint(
        Checkpoint(ModelMetadata("minkowski", config.model_dump(), preprocessing), model.state_dict()), path
    )
    return path


def read_predicted_labels(path):
    return read_cloud(path, DataConfig(), with_labels=True).labels


@pytest.mark.parametrize(
    ("points", "colors", "overrides"),
    [
        pytest.param(POINTS + 5e6, COLORS, {}, id="georeferenced"),
        pytest.param(POINTS.astype(np.float32), COLORS / 255, {}, id="float32_and_fractional_colors"),
        pytest.param(POINTS, COLORS.astype(np.uint16) * 257, {"data.thin": 0.15}, id="16_bit_colors_and_subsampling"),
        pytest.param(POINTS, None, {"eval.votes": 2, "eval.tile": 1000, "eval.overlap": 4}, id="votes_and_tiles"),
        pytest.param(np.where(POINTS > 1.5, np.nan, POINTS), COLORS, {}, id="non_finite"),
    ],
)
def test_labels_equal_predict_command(points, colors, overrides, demo_run, tmp_path):
    arrays = {"points": points} if colors is None else {"points": points, "colors": colors}
    np.savez(tmp_path / "a.npz", **arrays)
    assignments = [f"{name}={value}" for name, value in overrides.items()]
    invoke_cli("predict", "minkowski", demo_run, tmp_path / "a.npz", "--out", tmp_path / "out", *assignments)
    labels = load_predictor(demo_run, device="cpu", **overrides).predict(points, colors).labels
    assert len(np.unique(labels)) > 1
    assert np.array_equal(labels, read_predicted_labels(tmp_path / "out/clouds/a.npz"))


def test_4d_labels_equal_predict_command(tmp_path):
    weights = write_random_weights(tmp_path / "a.safetensors", "STRes16UNet14A", PREPROCESSING)
    frame_ids = np.arange(len(POINTS)) * 3 // len(POINTS)
    (tmp_path / "frames").mkdir()
    for index in range(3):
        np.savez(tmp_path / f"frames/{index}.npz", points=POINTS[frame_ids == index], colors=COLORS[frame_ids == index])
    invoke_cli("predict", "minkowski", weights, tmp_path / "frames", "--out", tmp_path / "out")
    expected = np.concatenate([read_predicted_labels(path) for path in sorted(tmp_path.glob("out/clouds/**/*.npz"))])
    predictor = load_predictor(weights, device="cpu")
    assert predictor.class_names == ("a", "b", "c")
    assert predictor.class_labels == (2, 4, 9)
    assert np.array_equal(predictor.predict(POINTS, COLORS, frame=frame_ids).labels, expected)
    assert not np.array_equal(predictor.predict(POINTS, COLORS).labels, expected)
    with pytest.raises(UserError, match="frame: expected non-decreasing"):
        predictor.predict(POINTS, COLORS, frame=frame_ids[::-1])


def test_probabilities_agree_with_labels(predictor):
    points = POINTS.copy()
    points[0] = np.inf
    result = predictor.predict(points, COLORS)
    assert predictor.class_names == ("wall", "floor", "cabinet", "chair", "table")
    assert result.probabilities.shape == (len(points), 5)
    assert result.labels[0] == 255
    assert np.isnan(result.probabilities[0]).all()
    np.testing.assert_allclose(result.probabilities[1:].sum(1), 1, atol=1e-5)
    assert np.array_equal(np.take(predictor.class_labels, result.probabilities[1:].argmax(1)), result.labels[1:])
    assert result.to_image().mode == "RGB"


def test_color_fields_replace_colors(predictor):
    red, green, blue = COLORS.T
    actual = predictor.predict(POINTS, red=red, green=green, blue=blue, intensity=np.arange(len(POINTS))).probabilities
    assert np.array_equal(actual, predictor.predict(POINTS, COLORS).probabilities)
    assert not np.array_equal(actual, predictor.predict(POINTS).probabilities)


def test_result_is_independent_of_later_calls_and_input_changes(predictor):
    points = POINTS.copy()
    colors = COLORS.copy()
    result = predictor.predict(points, colors)
    assert np.array_equal(points, POINTS)
    assert np.array_equal(colors, COLORS)
    points[:] = points[::-1] * 2
    colors[:] = 1
    predictor.predict(points, colors)
    predictor.reset()
    assert np.array_equal(result.probabilities, predictor.predict(POINTS, COLORS).probabilities)


def test_empty_cloud_gives_empty_result(predictor):
    result = predictor.predict(np.empty((0, 3)), np.empty((0, 3), np.uint8))
    assert result.labels.shape == (0,)
    assert result.probabilities.shape == (0, 5)
    assert result.to_image().mode == "RGB"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": np.zeros((3, 5))}, r"points: .*\(N, 3\).*got shape \(3, 5\)"),
        ({"points": np.zeros((5, 3), np.int32)}, "points: .*floating.*int32"),
        ({"points": [[0.0, 0.0, 0.0]]}, "points: .*got a list"),
        ({"points": np.array([[0, 0, 0], [1e12, 0, 0]])}, "points: .*span more than"),
        ({"colors": np.zeros((4, 3), np.uint8)}, r"colors: .*\(5, 3\).*got shape \(4, 3\)"),
        ({"colors": np.full((5, 3), -0.5)}, "colors: expected color values from 0 to 65535, got -0.5"),
        ({"intensity": np.zeros(4)}, r"intensity: .*\(5,\).*got shape \(4,\)"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message, predictor):
    with pytest.raises(UserError, match=message):
        predictor.predict(**{"points": np.zeros((5, 3))} | arguments)


def test_weights_of_unknown_dataset_need_data_settings(tmp_path):
    weights = write_random_weights(tmp_path / "a.safetensors", "Res16UNet14A", {})
    invoke_cli("export", weights, tmp_path / "b.safetensors")
    with pytest.raises(UserError, match=r"takes 3 channels and predicts 3 classes.*data\.voxel=None"):
        load_predictor(weights, device="cpu").predict(POINTS)
    labels = load_predictor(weights, device="cpu", data=PREPROCESSING).predict(POINTS, COLORS).labels
    assert set(labels.tolist()) <= {2, 4, 9}
