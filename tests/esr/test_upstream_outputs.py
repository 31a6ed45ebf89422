"""Comparisons with recorded outputs of the upstream code."""

import json
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from segwright import models
from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import Flips, generate_events, round_counts
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.windows import WindowedRecording
from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.losses import compute_step_losses
from segwright.models.esr.network import ESR
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.esr import RECIPES
from support.commands import read_metrics, run_evaluate_command, run_expecting_error, run_process
from support.events import RECORDED, write_checkpoint, write_lpips
from support.recorded import generate_state_dict, get_external_test_file

CASES = json.loads((RECORDED / "cases.json").read_text())
NETWORK_OUTPUTS = np.load(RECORDED / "network.npz")
WINDOWS = torch.tensor(NETWORK_OUTPUTS["input"]).float()
UPSTREAM_KEYS = {
    "level": "ori_scale",
    "scale": "scale",
    "mode": "mode",
    "window": "window",
    "overlap": "sliding_window",
    "truth": "need_gt_events",
}


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.detach() if torch.is_tensor(actual) else actual, expected, rtol=0, atol=tolerance)


def get_path_and_settings(case_name):
    path = RECORDED / "zoom.h5" if "zoom" in case_name else get_external_test_file("reference/esr/nfs.h5")
    return path, {name: CASES["loader"][case_name][key] for name, key in UPSTREAM_KEYS.items()}


@pytest.mark.parametrize("case_name", CASES["loader"])
def test_windows_match(case_name):
    path, settings = get_path_and_settings(case_name)
    expected = np.load(RECORDED / "loader.npz")
    recording = WindowedRecording(path, "", DataConfig(**settings))
    is_flipped = bool(CASES["loader"][case_name]["flips"])
    flips = Flips(is_flipped, is_flipped, is_flipped)
    low_resolution = recording.read_low_resolution_counts(slice(None))
    actual = {
        "lr_range": recording.input_ranges,
        "lr": low_resolution[:, ::-1, ::-1, ::-1] if is_flipped else low_resolution,
        "input": recording.read_inputs(slice(None), flips),
    }
    if settings["truth"]:
        actual |= {"hr_range": recording.target_ranges, "target": recording.read_targets(slice(None), flips)}
    for name, values in actual.items():
        np.testing.assert_array_equal(values, expected[f"{case_name}/{name}"], err_msg=name)


@torch.no_grad()
def test_network_matches_in_single_steps_and_in_one_pass(upstream_checkpoint):
    model = models.load(upstream_checkpoint)
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_813_120
    stepwise_state = None
    for step in range(5):
        output, stepwise_state = model(WINDOWS[:, step : step + 3], stepwise_state)
        assert_close(output, NETWORK_OUTPUTS["output"][:, step], 1e-4)
    outputs, sequence_state = model(WINDOWS, every_step=True)
    assert_close(outputs, NETWORK_OUTPUTS["output"], 1e-4)
    for state in (stepwise_state, sequence_state):
        assert_close(torch.stack(state), [NETWORK_OUTPUTS["state_forward"], NETWORK_OUTPUTS["state_backward"]], 1e-4)


@pytest.mark.parametrize("assignment", [key for key in NETWORK_OUTPUTS if "=" in key])
@torch.no_grad()
def test_ablations_match(assignment):
    name, _, value = assignment.partition("=")
    model = ESR(ESRModelConfig(basech=8, **{name: value == "True"})).eval()
    state_dict = generate_state_dict("esr", RECORDED)
    model.load_state_dict({key: state_dict[key] for key in model.state_dict()})
    assert_close(model(WINDOWS[:1, :4], every_step=True)[0], NETWORK_OUTPUTS[assignment], 1e-4)


@torch.no_grad()
def test_five_frames_with_batch_norm_match(tmp_path):
    path = write_checkpoint("esr_n5_bn", tmp_path, basech=4, num_frame=5, norm="BN")
    assert_close(models.load(path)(WINDOWS, every_step=True)[0], NETWORK_OUTPUTS["n5_bn"], 1e-4)
    torch.save(generate_state_dict("esr_n5_bn", RECORDED), tmp_path / "state_dict.pth")
    assert_close(models.load(tmp_path / "state_dict.pth")(WINDOWS[:, :5])[0], NETWORK_OUTPUTS["n5_bn"][:, 0], 1e-4)


def test_gradients_and_updates_match(upstream_checkpoint):
    path, settings = get_path_and_settings("zoom_x2")
    expected = np.load(RECORDED / "train.npz")
    config = DataConfig(**settings, step=3)
    dataset = SequenceDataset([WindowedRecording(path, "", config)], config, StepLayout(), "")
    batch = dataset.collate([dataset.load_sample(index, None) for index in (0, 1)])
    model = models.load(upstream_checkpoint).train()
    optimizer = create_optimizer(model, RECIPES["esr"].optimizer)
    for step, expected_loss in enumerate(expected["loss_by_update"]):
        outputs, _ = model(batch.inputs, every_step=True, clipped=False)
        losses = compute_step_losses(outputs, batch.targets, straight_through=False)
        assert_close(losses.sum(), expected_loss, 1e-3)
        optimizer.zero_grad()
        losses.sum().backward()
        if step == 0:
            assert_close(losses, expected["mse"], 1e-5)
            gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
            norms = [gradients[name].norm() for name in expected["names"]]
            np.testing.assert_allclose(norms, expected["grad_norm"], rtol=2e-3)
            for key in expected:
                if key.startswith("grad/"):
                    assert_close(
                        gradients[key.removeprefix("grad/")], expected[key], 1e-2 * np.abs(expected[key]).max()
                    )
        optimizer.step()


@pytest.mark.parametrize("case_name", CASES["inference"])
def test_scores_and_images_match(case_name, upstream_checkpoint, tmp_path):
    path, settings = get_path_and_settings(case_name)
    case = CASES["inference"][case_name]
    arguments = [f"data.{name}={value}" for name, value in settings.items()]
    arguments += [f"eval.length={case['sequence_length']}", f"eval.step={case['step_size']}"]
    arguments += ["eval.lpips_weights=" + ",".join(map(str, write_lpips(tmp_path))), "--out", tmp_path / "out"]
    result = run_evaluate_command("esr", upstream_checkpoint, path, *arguments)
    assert result["samples"] == len(case["centre_windows"])
    summary = yaml.safe_load((tmp_path / "out/inference_all.yml").read_text())["mean"]
    for name, value in case["mean"].items():
        assert_close([result["scores"][name.removeprefix("esr_")], summary[name]], value, 1e-5)
    directory = tmp_path / "out/files" / path.name
    assert len(list(directory.glob("event_img/*/*.png"))) == 5 * result["samples"]
    assert len(list(directory.glob("img/gt_img/*.png"))) == (result["samples"] if "zoom" in case_name else 0)
    if case_name == "nfs_x2":
        image = Image.open(directory / "event_img/hr_gt_event_img/000000000.png")
        np.testing.assert_array_equal(image, np.load(RECORDED / "inference.npz")["nfs_x2/picture_target1"])


@pytest.mark.parametrize("time_mode", ["linear", "random"])
def test_generated_events_match(time_mode):
    expected = np.load(RECORDED / "inference.npz")
    rng = np.random.RandomState(123) if time_mode == "random" else None
    for counts, padded_events in zip(expected["stream/counts"], expected[f"stream/{time_mode}"], strict=True):
        actual = generate_events(round_counts(counts, None), rng)
        np.testing.assert_array_equal(actual, padded_events[padded_events[:, 3] != 0], strict=True)


@pytest.fixture
def training_checkpoint(tmp_path):
    """A checkpoint of an upstream run. The file lists that its config names are written to `tmp_path`."""
    for name in ("train.txt", "valid.txt"):
        (tmp_path / name).write_text(f"{RECORDED / 'zoom.h5'}\n")
    return get_external_test_file("reference/esr/tiny-checkpoint-iteration6.pth")


def test_upstream_checkpoint_reproduces_its_best_score(training_checkpoint, tmp_path):
    with torch.no_grad():
        outputs, _ = models.load(training_checkpoint)(WINDOWS[:1, :4], every_step=True)
    assert_close(outputs, NETWORK_OUTPUTS["tiny"], 1e-4)
    (tmp_path / "tiny.pth").symlink_to(training_checkpoint)
    result = run_evaluate_command("esr", tmp_path / "tiny.pth", tmp_path / "valid.txt", "eval.protocol=sequences")
    assert_close(result["scores"]["loss"], torch.load(training_checkpoint)["trainer"]["monitor_best"], 1e-5)


@pytest.mark.parametrize(
    ("restore", "first_step"),
    [("optimizer,schedule,step", 8), pytest.param("optimizer,schedule", 1, marks=pytest.mark.slow)],
)
def test_upstream_run_is_resumed_or_reset(training_checkpoint, restore, first_step, tmp_path):
    with h5py.File(shutil.copyfile(RECORDED / "zoom.h5", tmp_path / "inverted.h5"), "r+") as file:
        for level in (group for name, group in file.items() if name.endswith("_events")):
            level["ps"][:] = -level["ps"][:]
    (tmp_path / "valid.txt").write_text("inverted.h5\n")  # the training file would be refused
    config = torch.load(training_checkpoint)["config"]
    config["trainer"]["iteration_based_train"] |= {"iterations": first_step + 2.0, "train_log_step": 1}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    arguments = [sys.executable, "-m", "segwright.train.esr", "config.yml"]
    arguments += [f"train.init={training_checkpoint}", f"train.restore={restore}"]
    run_process(*arguments, cwd=tmp_path)
    training_rows = [row for row in read_metrics(tmp_path / "runs/esr/config") if "train/lr" in row]
    assert [row["step"] for row in training_rows] == [first_step, first_step + 1, first_step + 2]
    # The scheduler step that was due at the checkpoint is applied.
    assert_close([row["train/lr"] for row in training_rows], 1e-3 * 0.95 ** np.array([3, 3, 4]), 1e-12)
    checkpoint = models.read_checkpoint(max(tmp_path.glob("runs/esr/config/checkpoints/*")))
    assert checkpoint.training_state.optimizer_state["head.conv2d.weight/step"] == 7 + 3
    if first_step == 1:
        output = run_expecting_error(*arguments, "optimizer.name=AdamW", "--out", "other", cwd=tmp_path)
        assert "its optimizer is Adam, not AdamW" in output
