"""Weights, stopped runs, results, predictions and prepared data that release 0.1.0 wrote still work."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from plyfile import PlyData
from safetensors.torch import load_file

from segwright.models import load
from support.released import TASKS, extract_archive, read_json, run_command, run_expecting_error

STOP_STEP = 3
LAST_STEP = 8
CHECKPOINT = "run/checkpoints/step-000000003.safetensors"
# Another CPU rounds differently, which can change the label of an element whose two best classes tie.
MAX_CHANGED_LABELS = 2
# The effect of that many labels on a score in percent
CHANGED_LABEL_SCORE_TOLERANCE = 1.0
RELATIVE_TOLERANCE = 1e-4
# Scores that rank all probabilities: two neighbours can swap without changing a count.
RANKING_SCORE_TOLERANCE = 0.01

PRIMARY_SCORES = {"bevcar": "vehicle_iou", "esr": "mse", "imagenet_s": "miou", "minkowski": "miou", "smnet": "miou"}
PREDICTION_PATTERNS = {
    "bevcar": "probabilities/*/*.npy",
    "esr": "events/*.h5",
    "imagenet_s": "masks/*.png",
    "minkowski": "clouds/*.ply",
    "smnet": "semmap/*.h5",
}
# For each task: changes that leave the shape of every tensor as it is, so that only the comparison can refuse them
CHANGED_SETTINGS = {
    "bevcar": ["data.sweeps=1", "model.flips=true", "optimizer.lr=0.5", "train.seed=1"],
    "esr": ["data.augment.mix=1", "model.gtc_frozen=true", "optimizer.lr=0.5", "schedule.floor=0.001"],
    "imagenet_s": ["data.min_area=0.5", "model.drop_path=0.1", "optimizer.warmup=0.5", "train.batch_size=4"],
    "minkowski": ["data.augment.turn=10", "model.stride_order=legacy", "optimizer.lr=0.5", "train.seed=1"],
    "smnet": ["data.val_share=0.3", "model.clearance=0.4", "optimizer.momentum=0.5", "train.seed=1"],
}


@pytest.fixture(scope="module", params=TASKS)
def released(request, tmp_path_factory):
    """The files of one task, shared by the tests, which must not modify them."""
    return extract_archive(request.param, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def result_directory(released, tmp_path_factory):
    """The result of the current code for the released weights and data."""
    directory = tmp_path_factory.mktemp("result")
    arguments = ["segwright", "evaluate", released.task, released.weights, "data", "--out", directory]
    run_command([*arguments, *released.get_arguments("evaluate")], released.directory)
    return directory


@pytest.fixture
def working_directory(released, tmp_path):
    """A copy of the stopped run and its data. The file of `train.init` is absent, since resuming needs none."""
    for name in ("run", "data"):
        shutil.copytree(released.directory / name, tmp_path / name)
    return tmp_path


def get_resume_arguments(released):
    return [f"train/{released.task}.py", "--data", "data", "--out", "run", *released.get_arguments("train")]


def read_metrics(path):
    """Return {(step, name): value}."""
    rows = map(json.loads, path.read_text().splitlines())
    return {(row["step"], name): value for row in rows for name, value in row.items()}


def read_run_state(directory):
    paths = [*directory.glob("*.safetensors"), *directory.glob("checkpoints/*")]
    paths += [directory / name for name in ("config.yaml", "metrics.jsonl", "outcome.json")]
    return {path.name: path.read_bytes() for path in paths}


def flatten_values(value, prefix=""):
    """Return {path: scalar} for nested dicts and lists."""
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, item in items for path, leaf in flatten_values(item, f"{prefix}/{key}").items()}


def assert_same_result(actual, expected):
    """Later releases may add scores and counts. Every released one must keep its name and value."""
    assert actual["samples"] == expected["samples"]
    expected_counts = flatten_values(expected["counts"])
    all_counts = flatten_values(actual["counts"])
    actual_counts = {name: all_counts.get(name) for name in expected_counts}
    has_same_counts = actual_counts == expected_counts
    assert actual_counts == pytest.approx(expected_counts, abs=0 if "mse" in expected["scores"] else MAX_CHANGED_LABELS)
    assert expected["scores"]
    for name, expected_score in expected["scores"].items():
        tolerance = RANKING_SCORE_TOLERANCE if re.search(r"(^|_)m?ap$", name) else 0
        tolerance = tolerance if has_same_counts else CHANGED_LABEL_SCORE_TOLERANCE
        assert actual["scores"][name] == pytest.approx(expected_score, rel=RELATIVE_TOLERANCE, abs=tolerance), name


def assert_refused(arguments, directory):
    """Assert that resuming fails and leaves the run as it was. Return the error message."""
    state = read_run_state(directory / "run")
    message = run_expecting_error(arguments, directory)
    assert re.search("continue|resum", message), message
    assert read_run_state(directory / "run") == state
    return message


def read_prediction(path):
    """Return the prediction in `path` as an array with one element for each cell, pixel or point."""
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".png":
        return np.asarray(Image.open(path))
    if path.suffix == ".ply":
        return np.array(PlyData.read(path)["vertex"]["label"])
    with h5py.File(path) as file:
        if "semmap" in file:
            return file["semmap"][:]
        event_counts = np.zeros((2, 64, 96), np.int64)
        x, y, polarity = (file[f"events/{name}"][:].astype(np.int64) for name in ("xs", "ys", "ps"))
        np.add.at(event_counts, (polarity, y, x), 1)
        return event_counts


@pytest.mark.parametrize("name", ["weights.safetensors", "run/last.safetensors", CHECKPOINT])
def test_weights_load_with_their_keys(name, released):
    model = load(released.directory / name)
    assert isinstance(model, torch.nn.Module)
    assert not model.training
    expected = load_file(released.directory / (name if name == "weights.safetensors" else "run/last.safetensors"))
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_scores_and_counts_are_unchanged(released, result_directory):
    expected = read_json(released.directory / "result/result.json")
    assert_same_result(read_json(result_directory / "result.json"), expected)


def test_released_result_compares_with_new_result(released, result_directory):
    arguments = ["segwright", "compare", "result", result_directory, "--format", "json"]
    (comparison,) = json.loads(run_command(arguments, released.directory))["comparisons"]
    expected_scores = read_json(released.directory / "result/result.json")["scores"]
    actual_scores = read_json(result_directory / "result.json")["scores"]
    assert PRIMARY_SCORES[released.task] in comparison["scores"]
    for name, row in comparison["scores"].items():
        assert row["baseline"] == pytest.approx(expected_scores[name]), name
        assert row["value"] == pytest.approx(actual_scores[name]), name


def test_prepared_data_gives_the_same_result(released, tmp_path):
    expected = read_json(released.directory / "expected/prepared.json")
    if released.task == "imagenet_s":  # the prepared benchmark has 51 classes, which the weights do not predict
        run_command(["segwright", "check", "imagenet_s", "prepared/ImageNetS50", "--out", tmp_path], released.directory)
        actual_splits = read_json(tmp_path / "check.json")["splits"]
        for split in ("train", "val"):
            assert actual_splits[split]["labels"] == expected["splits"][split]["labels"]
        return
    options = [*released.get_arguments("evaluate"), *released.get_arguments("evaluate_prepared")]
    arguments = ["segwright", "evaluate", released.task, released.weights, "prepared", "--json", tmp_path / "a.json"]
    run_command([*arguments, *options], released.directory)
    assert_same_result(read_json(tmp_path / "a.json"), expected)


def test_predictions_are_unchanged(released, tmp_path):
    arguments = ["segwright", "predict", released.task, released.weights, *released.get_arguments("predict")]
    run_command([*arguments, "--out", tmp_path], released.directory)
    expected_directory = released.directory / "predictions"
    expected_paths = list(expected_directory.glob(PREDICTION_PATTERNS[released.task]))
    assert expected_paths
    for path in expected_paths:
        expected = read_prediction(path)
        actual = read_prediction(tmp_path / path.relative_to(expected_directory))
        assert len(np.unique(expected)) > 1
        assert actual.shape == expected.shape
        assert np.count_nonzero(~np.isclose(actual, expected, rtol=0, atol=1e-4)) <= MAX_CHANGED_LABELS


def test_resumed_run_matches_uninterrupted_run(released, working_directory):
    assert read_json(working_directory / "run/outcome.json")["step"] == STOP_STEP
    run_command(get_resume_arguments(released), working_directory)
    outcome = read_json(working_directory / "run/outcome.json")
    assert (outcome["outcome"], outcome["step"]) == ("finished", LAST_STEP)
    actual = read_metrics(working_directory / "run/metrics.jsonl")
    expected = read_metrics(released.directory / "expected/metrics.jsonl")
    for step in range(1, LAST_STEP + 1):
        for key in ((step, "train/loss"), (step, "train/lr")):
            assert actual[key] == pytest.approx(expected[key], rel=RELATIVE_TOLERANCE), key
    key = (LAST_STEP, f"val/{PRIMARY_SCORES[released.task]}")
    tolerance = 0 if released.task == "esr" else CHANGED_LABEL_SCORE_TOLERANCE
    assert actual[key] == pytest.approx(expected[key], rel=RELATIVE_TOLERANCE, abs=tolerance)


def remove_training_sample(released, data_directory):
    """Remove one sample, which changes the training split, and return the settings that the remaining data needs."""
    patterns = {
        "bevcar": ["samples/CAM_BACK/*1500000100000000.jpg"],
        "esr": ["recording1.npz"],
        "imagenet_s": ["images/000001.JPEG", "masks/000001.png"],
        "minkowski": ["room1.ply"],
        "smnet": ["tours/room001_0.h5", "object_point_clouds/room001_0.h5"],
    }
    for pattern in patterns[released.task]:
        (path,) = data_directory.glob(pattern)
        path.unlink()
    return ["data.only_complete=true"] if released.task == "bevcar" else []


def test_resume_on_other_data_is_refused(released, working_directory):
    settings = remove_training_sample(released, working_directory / "data")
    assert_refused([*get_resume_arguments(released), *settings], working_directory)


def test_resume_on_other_validation_data_is_refused(tmp_path):
    """BEVCar's splits are fixed, so its validation data can change while its training data stays the same."""
    released = extract_archive("bevcar", tmp_path)
    (path,) = tmp_path.glob("data/samples/CAM_BACK/*1500000000000000.jpg")
    path.unlink()
    assert_refused([*get_resume_arguments(released), "data.only_complete=true"], tmp_path)


def test_resume_with_changed_settings_is_refused(released, working_directory):
    settings = CHANGED_SETTINGS[released.task]
    message = assert_refused([*get_resume_arguments(released), *settings], working_directory)
    for setting in settings:
        assert setting.partition("=")[0] in message


@pytest.mark.slow
def test_resume_from_stored_config_file(released, working_directory):
    """config.yaml has every key of the release, including those that no page names."""
    run_command([f"train/{released.task}.py", "run/config.yaml", "--data", "data", "--out", "run"], working_directory)
    actual = read_metrics(working_directory / "run/metrics.jsonl")
    expected = read_metrics(released.directory / "expected/metrics.jsonl")
    key = (LAST_STEP, "train/loss")
    assert actual[key] == pytest.approx(expected[key], rel=RELATIVE_TOLERANCE)
