"""The defaults of `finetune`: its model, its window rule and its augmentation."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from segwright import models
from segwright.common.step_layout import StepLayout
from segwright.data.esr.config import DataConfig
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.downsample import EventDownsampler, ensure_low_resolution_copy
from segwright.data.esr.local_density import MAX_SHORTENING
from segwright.data.esr.preprocess import WindowSplitter, count_events, create_window_spec
from segwright.data.esr.streams import Events, StreamConfig, write_recording
from segwright.data.esr.streams.events import concatenate_events
from segwright.data.esr.windows import WindowedRecording
from segwright.models.esr.residual import ResidualConfig, ResidualNetwork
from support.commands import read_metrics, run_evaluate_command, run_process
from support.events import write_moving_bar

SIZE = 96, 128
INPUT_SIZE = 48, 64
CONFIG = DataConfig(density=0.12, local_density=0.5, length=3)
MAX_WINDOW_LENGTH = 368  # 0.12 events per input pixel


def create_scene(name, count=12_000):
    """Return the events of uniform noise, of a small moving spot, or of three hot pixels in noise."""
    rng = np.random.default_rng(0)
    y, x = (rng.integers(length, size=count) for length in SIZE)
    is_positive = rng.random(count) < 0.5
    if name == "spot":
        y, x = np.rint(rng.normal(np.linspace(20, 70, count), 2, (2, count)))
    if name == "hot_pixels":
        is_hot = rng.random(count) < 0.8
        y, x = (np.where(is_hot, 11 + 30 * (np.arange(count) % 3), values) for values in (y, x))
        is_positive |= is_hot
    return Events(x.astype(np.int16), y.astype(np.int16), 10 * np.arange(count), is_positive)


def open_windows(events, config, directory):
    write_recording(directory / "scene.h5", SIZE, [events])
    return WindowedRecording(
        ensure_low_resolution_copy(directory / "scene.h5", directory, 2, StreamConfig()), "", config
    )


def split_stream(events, config, boundaries):
    splitter = WindowSplitter(create_window_spec(config, INPUT_SIZE))
    chunks = map(Events._make, zip(*(np.split(column, boundaries) for column in events), strict=True))
    return [window for chunk in chunks for window in splitter.push(chunk)] + list(splitter.flush())


@pytest.mark.parametrize(("name", "shortening"), [("noise", 1), ("hot_pixels", 1), ("spot", 8)])
def test_only_concentrated_events_shorten_the_windows(name, shortening, tmp_path):
    lengths = np.diff(open_windows(create_scene(name), CONFIG, tmp_path).input_ranges)
    assert lengths.mean() == pytest.approx(MAX_WINDOW_LENGTH / shortening, rel=0.3)
    assert lengths.min() >= MAX_WINDOW_LENGTH // MAX_SHORTENING - 1


def test_short_recording_has_one_sequence(tmp_path):
    assert len(open_windows(create_scene("noise", 400), CONFIG, tmp_path)) == CONFIG.length


@pytest.mark.parametrize("overlap", [None, 0])
def test_stream_has_the_windows_of_a_file_in_any_chunks(overlap, tmp_path):
    config = CONFIG.apply_overrides({"overlap": overlap})
    scene = concatenate_events([create_scene("noise"), create_scene("spot")])._replace(t=np.arange(24_000))
    events = EventDownsampler(SIZE, 2).downsample_chunk(scene)
    windows = split_stream(events, config, [])
    lengths = [len(window.events.t) for window in windows]
    assert lengths[0] == MAX_WINDOW_LENGTH > 4 * np.median(lengths)
    np.testing.assert_array_equal(np.concatenate([window.events.t for window in windows if window.is_output]), events.t)
    boundaries = np.sort(np.random.default_rng(0).integers(len(events.t), size=300))
    assert [len(window.events.t) for window in split_stream(events, config, boundaries)] == lengths
    file_lengths = np.diff(open_windows(scene, config, tmp_path).input_ranges)[:, 0].tolist()
    assert file_lengths[:-15] == lengths[: len(file_lengths) - 15]  # a file's last event is never used


@pytest.mark.parametrize("name", ["noise", "hot_pixels", "spot"])
@pytest.mark.parametrize("window", [100, 1000])
def test_untrained_model_is_no_worse_than_the_best_scaled_bicubic(name, window, tmp_path):
    recording = open_windows(create_scene(name), DataConfig(window=window), tmp_path)
    targets = torch.from_numpy(recording.read_targets(slice(1, -1)))
    bicubic = F.interpolate(torch.from_numpy(recording.read_low_resolution_counts(slice(1, -1))), SIZE, mode="bicubic")
    baseline = bicubic * (bicubic * targets).sum() / bicubic.square().sum()
    windows = torch.from_numpy(recording.read_inputs(slice(None)))
    outputs, _ = ResidualNetwork(ResidualConfig(basech=1), 2)(windows[None], every_step=True)
    assert F.mse_loss(outputs[0], targets) <= 1.02 * F.mse_loss(baseline, targets)


@pytest.mark.parametrize(
    ("scale", "input_width", "width"), [(2, 111, 222), (2, 172, 345), (2, 174, 347), (4, 86, 346), (4, 88, 350)]
)
def test_dense_input_is_interpolated_exactly_at_rounded_sizes(scale, input_width, width):
    y, x = np.random.default_rng(0).integers((4, input_width), size=(100_000, 2)).T
    events = Events(x, y, x, np.ones(len(x), bool))
    input_size = 4, input_width
    output_size = 4 * scale, width
    windows = torch.from_numpy(count_events(events, input_size, output_size)).expand(1, 3, -1, -1, -1)
    expected = F.interpolate(
        torch.from_numpy(count_events(events, input_size, input_size)), output_size, mode="bicubic"
    )
    torch.testing.assert_close(ResidualNetwork(ResidualConfig(), scale)(windows)[0], expected, rtol=1e-3, atol=0)


def test_any_weights_scale_with_a_dense_input_and_keep_an_empty_one_empty():
    torch.manual_seed(0)
    model = ResidualNetwork(ResidualConfig(), 2)
    torch.nn.init.normal_(model.tail.weight)
    windows = model.create_example_inputs(0)["windows"] + 1
    torch.testing.assert_close(model(1000 * windows)[0] / 1000, model(100 * windows)[0] / 100, rtol=0, atol=0.2)
    assert not model(0 * windows)[0].any()


def test_augmented_crops_are_aligned_and_stay_inside_their_split(tmp_path):
    spot = create_scene("spot")
    is_training = spot.t < spot.t[6000]
    recording = open_windows(spot._replace(p=is_training), CONFIG, tmp_path)
    recording.keep_windows(recording.target_ranges[:, 1] < 5900)
    augment = {"crop": 32, "on_events": 1, "stretch": 8, "polarity": 0}
    dataset = SequenceDataset([recording], CONFIG.apply_overrides({"augment": augment, "step": 1}), StepLayout(), "")
    rng = np.random.default_rng(0)
    samples = [dataset.load_sample(index, rng) for index in range(len(dataset.names))]
    inputs, targets = map(np.stack, zip(*samples, strict=True))
    assert not inputs[:, :, 1].any()
    assert not targets[:, :, 1].any()
    assert inputs[..., ::2, ::2].sum() == inputs.sum()
    assert np.ptp(np.log(inputs.sum((1, 2, 3, 4)))) > np.log(16)
    pooled_targets = targets[:, 0].reshape(-1, 2, 16, 2, 16, 2).mean((3, 5))
    assert np.abs(pooled_targets - inputs[:, 1, :, ::2, ::2]).sum() < 0.7 * pooled_targets.sum()


@pytest.mark.slow
def test_validation_keeps_the_start_of_a_diverging_run(tmp_path):
    path = write_moving_bar(tmp_path / "bar.h5")
    settings = "train.steps=2", "optimizer.lr=10", "schedule.name=constant"
    run_process(sys.executable, "train/esr.py", "finetune", "--data", path, "--out", tmp_path / "run", *settings)
    errors = {row["step"]: row["val/mse"] for row in read_metrics(tmp_path / "run") if "val/mse" in row}
    assert errors[0] < errors[2]
    assert models.read_checkpoint(tmp_path / "run").metadata.step == 0
    scores = run_evaluate_command("esr", tmp_path / "run", path, "eval.scores=mse")["scores"]
    assert scores["mse"] == pytest.approx(errors[0], rel=1e-5)
    assert scores["best_scaled_bicubic_mse"] <= min(scores["scaled_bicubic_mse"], scores["bicubic_mse"])


@pytest.mark.slow
def test_setting_of_the_authors_network_selects_it_in_finetune(tmp_path):
    path = write_moving_bar(tmp_path / "bar.h5")
    settings = "train.steps=1", "model.has_gtc=false"
    run_process(sys.executable, "train/esr.py", "finetune", "--data", path, "--out", tmp_path / "run", *settings)
    model_config = models.read_checkpoint(tmp_path / "run").metadata.model_config
    assert (model_config["architecture"], model_config["has_gtc"]) == ("esr", False)
