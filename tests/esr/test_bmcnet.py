"""BMCNet-plain: comparisons with recorded outputs of the upstream code, and the commands."""

import re
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from segwright import load_predictor, models
from segwright.common import checkpoint
from segwright.common.config import flatten_dict
from segwright.common.errors import UserError
from segwright.data.esr.config import DataConfig
from segwright.data.esr.streams import Events, write_recording
from segwright.data.esr.transforms import crop_randomly
from segwright.data.esr.windows import WindowedRecording
from segwright.evaluate.esr.predictor import WindowBatch
from segwright.models.esr.bmcnet.config import BMCNetConfig
from segwright.models.esr.bmcnet.convert import convert_key
from segwright.models.esr.losses import compute_step_losses
from segwright.models.esr.registry import MODELS, create_model
from segwright.models.ops.winograd import WinogradConvolution
from segwright.models.spec import apply_overrides_with_architecture
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.esr import RECIPES, ESRConfig
from segwright.train.upstream.esr import convert_upstream_config
from support.commands import assert_same_run, invoke_cli, run_evaluate_command, run_process
from support.events import (
    RECORDED,
    UNIX_TIME,
    create_moving_bar,
    read_recording,
    write_bmcnet_checkpoint,
    write_moving_bar,
)
from support.recorded import generate_state_dict

EXPECTED = dict(np.load(RECORDED / "bmcnet.npz"))
WINDOWS = torch.tensor(EXPECTED["input"])


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.detach(), expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def upstream_weights(tmp_path_factory):
    return write_bmcnet_checkpoint("bmcnet", tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def small_weights(tmp_path_factory):
    """Untrained weights for ×4, whose output is close to the bilinear interpolation of the input."""
    torch.manual_seed(0)
    config = BMCNetConfig(channels=4, rounds=2, flip_rows=True)
    metadata = checkpoint.ModelMetadata("esr", config.model_dump(), {"scale": 4, "density": 0.5, "overlap": 0})
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    checkpoint.write_checkpoint(checkpoint.Checkpoint(metadata, create_model(config, 4).state_dict()), path)
    return path


@torch.no_grad()
def test_network_matches_in_single_steps_and_in_one_pass(upstream_weights):
    model = models.load(upstream_weights, flip_rows=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_003_296
    stepwise_state = None
    for step in range(4):
        output, stepwise_state = model(WINDOWS[:, step : step + 2], stepwise_state)
        assert_close(output, EXPECTED["output"][:, step], 1e-4)
    outputs, sequence_state = model(WINDOWS, every_step=True)
    assert_close(outputs, EXPECTED["output"], 1e-4)
    for state in (stepwise_state, sequence_state):
        assert_close(state[:1, :128], EXPECTED["state"], 1e-4)


def test_predictor_flips_rows_like_the_upstream_loader(upstream_weights):
    predictor = load_predictor(upstream_weights, "cpu", data={"window": 2048, "overlap": 1024})
    assert predictor.get_output_size((10, 14)) == (40, 56)
    passes = [predictor.predict_batch(WindowBatch(windows))[0].counts for windows in WINDOWS[0].flip(-2).split(3)]
    assert_close(torch.cat(passes).flip(-2), EXPECTED["output"][0], 1e-4)


def test_gradients_and_updates_match(upstream_weights):
    model = models.load(upstream_weights, flip_rows=False).train()
    optimizer = create_optimizer(model, RECIPES["bmcnet"].optimizer)
    targets = torch.tensor(EXPECTED["target"][:, 1:])
    for step, expected_loss in enumerate(EXPECTED["loss_by_update"]):
        outputs, _ = model(WINDOWS, every_step=True, clipped=False)
        losses = compute_step_losses(outputs, targets, straight_through=False, clipped=model.clips_outputs)
        assert_close(losses.sum(), expected_loss, 1e-4)
        optimizer.zero_grad()
        losses.sum().backward()
        if step == 0:
            assert_close(losses, EXPECTED["mse"], 1e-5)
            norms = [model.get_parameter(convert_key(name)).grad.norm() for name in EXPECTED["names"]]
            np.testing.assert_allclose(norms, EXPECTED["grad_norm"], rtol=1e-3)
            for key, expected in EXPECTED.items():
                if key.startswith("grad/"):
                    gradient = model.get_parameter(convert_key(key.removeprefix("grad/"))).grad
                    assert_close(gradient, expected, 1e-3 * np.abs(expected).max())
        optimizer.step()


@pytest.mark.parametrize("size", [(1, 1), (7, 12), (70, 75)])
def test_winograd_convolution_matches_the_direct_one(size):
    generator = torch.Generator().manual_seed(0)
    images, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 5, *size), (3, 5, 3, 3), (3,)))
    expected = F.conv2d(images, weight, bias, padding=1).permute(0, 2, 3, 1)
    actual = WinogradConvolution(weight, bias)(images.permute(0, 2, 3, 1))
    assert_close(actual, expected, 1e-5 * float(expected.abs().max()))


def test_untied_weights_and_the_full_network_are_refused(tmp_path):
    state_dict = generate_state_dict("bmcnet", RECORDED)
    state_dict["neuro.para_reschunk.3.v1.bias"] += 1
    torch.save(state_dict, tmp_path / "untied.pth")
    with pytest.raises(UserError, match=r"untied.pth: .*neuro.para_reschunk.3.v1.bias differs"):
        models.load(tmp_path / "untied.pth")
    torch.save({"neuro.conv_o.weight": torch.ones(1), "neuro.conv_fpst.weight": torch.ones(1)}, tmp_path / "full.pth")
    with pytest.raises(UserError, match="The full BMCNet is not supported"):
        models.load(tmp_path / "full.pth")


def test_upstream_yaml_gives_the_published_recipe(tmp_path):
    dataset = {"scale": 4, "ori_scale": "down16", "mode": "events", "window": 2048, "sliding_window": 1024}
    dataset["sequence"] = {"sequence_length": 9, "seqn": 2}
    loader = {"path_to_datalist_txt": "list.txt", "batch_size": 2, "dataset": dataset}
    iterations = {"iterations": 100_000, "save_period": 5000, "train_log_step": 50, "valid_step": 1000}
    values = {
        "model": {"name": "BMCNet_syn_4x", "args": {"basech": 8, "num_frame": 2}},
        "optimizer": {"name": "Adam", "args": {"lr": 1e-4, "weight_decay": 1e-5, "amsgrad": True}},
        "lr_scheduler": {"name": "ExponentialLR", "args": {"gamma": 0.95}},
        "trainer": {"iteration_based_train": {"enabled": True, "lr_change_rate": 4000, **iterations}},
        "train_dataloader": loader,
        "valid_dataloader": loader,
    }
    overrides = convert_upstream_config(flatten_dict(values), tmp_path / "train.yml")
    config = apply_overrides_with_architecture(ESRConfig(), overrides, MODELS)
    expected = RECIPES["bmcnet"]
    assert (config.model, config.optimizer, config.schedule) == (expected.model, expected.optimizer, expected.schedule)
    assert config.train.seed == expected.train.seed


def test_default_output_is_bicubic_in_dense_and_in_empty_regions(upstream_weights):
    windows = torch.zeros(3, 2, 8, 24)
    windows[2, 0, 2:7, 1:6] = torch.arange(3, 8)
    windows[2, 1, 4, 20] = 1

    def compute_last_output(**settings):
        predictor = load_predictor(upstream_weights, "cpu", data=settings)
        return predictor.predict_batch(WindowBatch(windows))[0].counts[-1]

    actual = compute_last_output()
    network_output = compute_last_output(fallback_density=None)
    interpolated = F.interpolate(windows, scale_factor=4, mode="bicubic")[-1]
    dense, empty, sparse = np.s_[:, 14:22, 10:20], np.s_[:, :, 40:64], np.s_[:, 16:20, 80:84]
    for region, network_weight in ((dense, 0), (empty, 0), (sparse, 1 - 1 / 9 / 2)):
        assert (network_output - interpolated)[region].abs().max() > 0.01
        assert_close(actual[region], torch.lerp(interpolated, network_output, network_weight)[region], 1e-5)
    assert_close(compute_last_output(window=100), network_output, 0)
    assert_close(compute_last_output(window=100, fallback_density=2), actual, 0)


def test_evaluate_matches_bicubic_on_concentrated_events(upstream_weights, tmp_path):
    x, y = np.random.default_rng(0).integers(8, size=(2, 2000), dtype=np.int16)
    write_recording(tmp_path / "spot.h5", (8, 8), [Events(x, y, np.arange(2000), x > y)])
    result = run_evaluate_command("esr", upstream_weights, tmp_path / "spot.h5", "eval.scores=mse", "data.density=8")
    assert result["scores"]["mse"] == pytest.approx(result["scores"]["bicubic_mse"])
    assert "bicubic" in result["protocol"]["fallback"]


def test_half_precision_does_not_overflow_on_a_large_sensor():
    torch.manual_seed(0)
    model = create_model(BMCNetConfig(channels=4, rounds=1), 2).eval()
    torch.nn.init.constant_(model.conv_f1.bias, 30)
    inputs = model.create_example_inputs(0, (80, 80))
    with torch.autocast("cpu", torch.float16):
        actual, _ = model(**inputs)
    assert_close(actual.float(), model(**inputs)[0].detach(), 0.02)


def test_another_scale_is_refused(small_weights):
    with pytest.raises(UserError, match=r"enlarge by 4 only. Remove data.scale=2"):
        load_predictor(small_weights, data={"scale": 2})


def test_another_density_keeps_windows_without_overlap(small_weights):
    config = load_predictor(small_weights, data={"density": 0.25}).get_data_config((20, 20))
    assert config.compute_window_and_hop((20, 20)) == (100, 100)


@pytest.mark.parametrize("eval_length", [None, 4])
@torch.no_grad()
def test_evaluate_scores_unclipped_outputs_at_the_target_size(eval_length, small_weights):
    settings = {"scale": 4, "level": "down4", "window": 300, "overlap": 0}
    recording = WindowedRecording(RECORDED / "zoom.h5", "", DataConfig(**settings))
    assert recording.output_size[1] != 4 * recording.input_level.size[1]
    windows = torch.from_numpy(recording.read_low_resolution_counts(slice(None)))
    targets = torch.from_numpy(recording.read_targets(slice(None)))
    if eval_length:  # the upstream selection
        windows = windows[: 2 - eval_length]
        targets = targets[1 : len(windows)]
    else:
        windows = torch.cat([windows[:1], windows])
    outputs = models.load(small_weights)(windows[None], every_step=True)[0][0]
    assert outputs.min() < 0
    expected_mse = F.mse_loss(F.interpolate(outputs, recording.output_size, mode="bicubic"), targets)

    arguments = ["data.level=down4", "data.window=300", "eval.scores=mse", f"eval.length={eval_length or 'null'}"]
    result = run_evaluate_command("esr", small_weights, RECORDED / "zoom.h5", *arguments)
    assert result["samples"] == len(targets)
    assert result["scores"]["mse"] == pytest.approx(float(expected_mse), rel=1e-5)


def test_predict_takes_a_list_file_and_equals_the_predictor(small_weights, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("listed.h5", "unlisted.h5"):
        write_moving_bar(tmp_path / "in" / name)
    (tmp_path / "list.txt").write_text("# recordings\nin/listed.h5\n")
    arguments = "predict", "esr", small_weights, tmp_path / "list.txt", "--out", tmp_path / "out"
    output = invoke_cli(*arguments)
    seconds, factor = map(float, re.search(r"0.6 s of recording took (\S+) s: real-time factor (\S+)", output).groups())
    assert factor == pytest.approx(seconds / 0.6, abs=0.02)
    assert [path.name for path in tmp_path.glob("out/events/*")] == ["listed.h5"]
    size, (x, y, t, p) = read_recording(tmp_path / "out/events/listed.h5")
    assert size == (96, 160)
    assert len(t) == pytest.approx(16 * 6000, rel=0.1)
    assert abs(np.mean(x - (t - UNIX_TIME) * 160 / 600_000)) < 2
    assert np.mean(p == (y < 48)) > 0.9

    predictor = load_predictor(small_weights, "cpu")
    records = np.rec.fromarrays(create_moving_bar(), names="x,y,t,p")
    results = [predictor.predict(chunk, (24, 40)) for chunk in np.array_split(records, 7)]
    events = np.concatenate([result.events for result in (*results, predictor.flush())])
    np.testing.assert_array_equal([events[name] for name in "xytp"], [x, y, t, p])

    (tmp_path / "list.txt").write_text("in/missing.h5\nin/unlisted.h5\n")
    assert "missing.h5: no such file" in invoke_cli(*arguments[:-1], tmp_path / "other", status=2)
    assert list(tmp_path.glob("other/events/**/unlisted.h5"))


@pytest.mark.parametrize("target_width", [118, 120, 122])
def test_crops_of_coarse_inputs_and_targets_are_aligned(target_width):
    inputs = np.broadcast_to((np.arange(30) + 0.5) / 30, (9, 30))
    targets = np.broadcast_to((np.arange(target_width) + 0.5) / target_width, (36, target_width))
    for seed in range(30):
        input_crop, target_crop = crop_randomly(inputs, targets, np.array([18, 18]), np.random.default_rng(seed), 4)
        assert (input_crop.shape, target_crop.shape) == ((4, 4), (16, 16))
        assert abs(input_crop.mean() - target_crop.mean()) * target_width <= 0.5


@pytest.mark.slow
def test_finetune_inherits_the_model_and_resumes_exactly(small_weights, tmp_path):
    path = write_moving_bar(tmp_path / "bar.h5", 20_000, (26, 42))
    arguments = [sys.executable, "-m", "segwright.train.esr", "finetune", "--data", path, f"train.init={small_weights}"]
    arguments += ["schedule.name=constant", "train.eval_every=2", "train.log_every=1", "data.augment.noise=0.2"]
    run_process(*arguments, "train.steps=4", "--out", tmp_path / "whole")
    for step_count in (2, 4):
        run_process(*arguments, f"train.steps={step_count}", "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    config = load_predictor(tmp_path / "whole").config
    assert config.model == load_predictor(small_weights).config.model
    assert (config.data.scale, config.data.overlap, config.data.fallback_density) == (4, 0, 2)
