"""Components that the recorded upstream outputs do not cover, compared with reference implementations."""

import copy

import h5py
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from segwright.common.errors import UserError
from segwright.common.step_layout import StepLayout
from segwright.data.esr import levels
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import round_counts, subtract_count_offset
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.downsample import EventDownsampler
from segwright.data.esr.simulation import EventSimulator
from segwright.data.esr.streams import Events
from segwright.data.esr.windows import WindowedRecording
from segwright.evaluate.esr.visualize import colorize_counts
from segwright.metrics.image_quality import compute_chamfer_distances, compute_psnr
from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.layers import DeformableConv
from segwright.models.esr.network import ESR
from segwright.train.engine.optim import create_optimizer
from segwright.train.engine.torch_optim import ScheduleConfig
from segwright.train.recipes.esr import RECIPES
from support.events import RECORDED

SEEDS = st.integers(0, 2**31)


def search_like_upstream(times, query):
    low = 0
    high = len(times) - 1
    while low <= high:
        probe = (low + high) // 2
        if times[probe] == query:
            return probe
        if times[probe] < query:
            low = probe + 1
        else:
            high = probe - 1
    return low


@given(times=st.lists(st.integers(0, 9), min_size=1, max_size=40).map(sorted))
def test_search_times_matches_the_upstream_binary_search(times, tmp_path_factory):
    path = tmp_path_factory.mktemp("search") / "a.h5"
    queries = np.arange(-1, 11, 0.5)
    with h5py.File(path, "w") as file:
        levels.append_events(file, 1, *np.array([times] * 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels, "TIME_CHUNK_SIZE", 7)
        actual = levels.EventLevel(path, "ori", (10, 10)).search_times(queries)
    assert actual.tolist() == [search_like_upstream(times, query) for query in queries]


@given(SEEDS)
def test_simulator_matches_a_per_pixel_loop(seed):
    frames = np.random.default_rng(seed).integers(0, 256, (5, 2, 3), np.uint8)
    thresholds = 0.23, 0.31
    frame_rate = 1500
    expected = []
    for y, x in np.ndindex(2, 3):
        brightness = np.log(frames[:, y, x] / 255 + 0.001)
        reference = brightness[0]
        last_time = -1
        for index in range(4):
            change = brightness[index + 1] - brightness[index]
            step = thresholds[0] if change > 0 else -thresholds[1]
            while (brightness[index + 1] - reference) / step >= 1:
                reference += step
                time = (index + (reference - brightness[index]) / change) / frame_rate
                if time - last_time >= 1e-4:
                    expected.append((x, y, time, step > 0))
                    last_time = time
    simulator = EventSimulator(frames[0], 0, thresholds)
    chunks = [np.column_stack(simulator.process_frame(frames[index], index / frame_rate)) for index in range(1, 5)]
    np.testing.assert_allclose(np.concatenate(chunks), sorted(expected, key=lambda event: event[2]), atol=1e-12)


@given(SEEDS, st.sampled_from([2, 4]), st.integers(1, 400))
def test_downsampler_keeps_every_nth_event_for_any_chunk_size(seed, factor, chunk_size):
    rng = np.random.default_rng(seed)
    events = Events(rng.integers(8, size=400), rng.integers(4, size=400), np.arange(400), rng.random(400) < 0.7)
    downsampler = EventDownsampler((4, 8), factor)
    chunks = [events.select(slice(start, start + chunk_size)) for start in range(0, 400, chunk_size)]
    output = np.concatenate([np.column_stack(downsampler.downsample_chunk(chunk)) for chunk in chunks])
    assert (np.diff(output[:, 2]) > 0).all()
    for x, y, p in np.ndindex(8 // factor, 4 // factor, 2):
        input_times = events.t[(events.x // factor == x) & (events.y // factor == y) & (events.p == p)].tolist()
        output_times = output[(output[:, [0, 1, 3]] == (x, y, p)).all(1), 2].tolist()
        assert output_times in [input_times[phase :: factor**2] for phase in range(factor**2)]


def test_deformable_convolution_matches_torchvision():
    torch.manual_seed(0)
    layer = DeformableConv(16)
    x, offset_features = torch.randn(2, 1, 2, 5, 7, 16)
    torch.nn.init.normal_(layer.conv_offset_mask.weight, std=0.2)
    offsets, mask_logits = layer.conv_offset_mask(offset_features[0].permute(0, 3, 1, 2)).split([144, 72], 1)
    expected = torchvision.ops.deform_conv2d(
        x[0].permute(0, 3, 1, 2), offsets, layer.weight, layer.bias, padding=1, mask=mask_logits.sigmoid()
    )
    torch.testing.assert_close(layer(x, offset_features)[0].permute(0, 3, 1, 2), expected)


@pytest.mark.parametrize("norm", [None, "BN", "IN"])
def test_every_step_equals_single_steps_in_training_mode(norm):
    torch.manual_seed(0)
    model = ESR(ESRModelConfig(basech=1, norm=norm, activation="tanh")).double()
    windows = torch.rand(2, 6, 2, 17, 20)
    single_step_model = copy.deepcopy(model)
    outputs, _ = model(windows, every_step=True, clipped=False)
    state = None
    for step in range(4):
        output, state = single_step_model(windows[:, step : step + 3], state, clipped=False)
        torch.testing.assert_close(output, outputs[:, step])


def test_pause_and_noise_augmentations():
    no_flips = {"augment": {"horizontal": 0, "vertical": 0, "polarity": 0}}
    config = DataConfig(level="down4", window=512).apply_overrides(no_flips)
    recording = WindowedRecording(RECORDED / "zoom.h5", "", config)
    inputs = recording.read_inputs(slice(0, 9))
    targets = recording.read_targets(slice(0, 9))
    dataset = SequenceDataset(
        [recording], config.apply_overrides({"augment": {"pause": 0.3, "stay_paused": 0.5}}), StepLayout(), ""
    )
    patterns = set()
    for seed in range(10):
        paused_inputs, paused_targets = dataset.load_sample(0, np.random.default_rng(seed))
        is_active = paused_inputs.any((1, 2, 3))
        np.testing.assert_array_equal(paused_inputs[is_active], inputs[: is_active.sum()])
        np.testing.assert_array_equal(paused_targets, targets[is_active.cumsum()[1:-1] - 1])
        patterns.add(tuple(is_active))
    assert len(patterns) > 5
    assert all(pattern[0] for pattern in patterns)

    dataset = SequenceDataset([recording], config.apply_overrides({"augment.noise": 0.1}), StepLayout(), "")
    noise = dataset.load_sample(0, np.random.default_rng(0))[0] - inputs
    assert noise.sum((1, 2, 3)).tolist() == [51] * 9
    assert (noise[0] != noise[1]).any()


def test_published_schedule_stops_after_crossing_its_floor():
    schedule = RECIPES["esr"].schedule.create_schedule(1e-3, 2, 100)
    rates = [schedule(step, 0) for step in (0, 4000, 4001, 10**9)]
    assert rates == pytest.approx([1e-3, 1e-3, 0.95e-3, 1e-3 * 0.95**45])


def test_torch_scheduler_steps_once_per_epoch():
    schedule = ScheduleConfig(name="StepLR", args={"step_size": 2, "gamma": "1e-1"}).create_schedule(1, 2, 6)
    assert [schedule(step, 0) for step in (5, 6, 12, 0)] == pytest.approx([1, 0.1, 0.01, 1])


@pytest.mark.parametrize(
    ("settings", "final_rate"),
    [
        ({"name": "cosine"}, 0),
        ({"name": "one_cycle"}, 0),
        ({"name": "constant"}, 1),
        ({"name": "StepLR", "args": {"step_size": 1, "gamma": 0.5}, "every": 50}, 0.5),
    ],
)
def test_every_schedule_supports_warmup(settings, final_rate):
    schedule = ScheduleConfig(warmup=0.2, **settings).create_schedule(1, 2, 6)
    rates = [schedule(step, 100) for step in range(100)]
    assert rates[0] < 0.06
    assert (np.diff(rates[:20]) > 0).all()
    assert rates[19] == pytest.approx(1, abs=0.02)
    assert rates[-1] == pytest.approx(final_rate, abs=1e-3)


def test_optimizer_is_selected_by_name_with_its_arguments():
    model = ESR(ESRModelConfig(basech=1))
    config = RECIPES["esr"].optimizer
    with pytest.raises(UserError, match=r"SGD.*amsgrad"):
        create_optimizer(model, config.apply_overrides({"name": "SGD"}))
    sgd_config = config.apply_overrides({"name": "SGD", "args": {"amsgrad": None, "momentum": 0.5}})
    assert create_optimizer(model, sgd_config).defaults["momentum"] == 0.5
    for name in ("AdamW", "adamw"):
        assert type(create_optimizer(model, config.apply_overrides({"name": name}))) is torch.optim.AdamW


def test_chamfer_distance_matches_brute_force():
    rng = np.random.default_rng(0)
    prediction = rng.random((30, 4)) * (20, 10, 1, 1)
    target = rng.random((50, 3)) * (20, 10, 1)
    squared_distances = np.square((prediction[:, None, :3] - target) / (20, 10, 1)).sum(2)
    expected = [squared_distances.min(0).mean() + squared_distances.min(1).mean(), np.nan]
    np.testing.assert_allclose(compute_chamfer_distances([prediction, prediction[:0]], target, (10, 20)), expected)


def test_psnr_excludes_empty_channels():
    target = torch.zeros(2, 2, 2, 2)
    target[0, 0, 0, 0] = 10
    np.testing.assert_allclose(compute_psnr(target + 1, target), [20, np.nan])


def test_stochastic_rounding_preserves_the_sum():
    counts = np.full((2, 100, 100), 0.2, np.float32)
    assert round_counts(counts, np.random.default_rng(0)).sum() == pytest.approx(4000, rel=0.05)


def test_constant_offset_is_subtracted_only_above_the_total():
    counts = np.full((2, 100, 100), 0.01, np.float32)
    counts[:, 0, :2] += [[3, 5], [1, 1]]
    actual = subtract_count_offset(counts, np.array([6, 1000]))
    np.testing.assert_allclose(actual[0].ravel(), [2, 4, *[0] * 9998], atol=1e-5)
    np.testing.assert_array_equal(actual[1], counts[1])


def test_white_style_shows_the_stronger_polarity():
    counts = np.array([[[0, 2, 1, 2, 0]], [[0, 0, 2, 2, 1]]], np.float32).repeat(100, 1)
    expected = [[255, 255, 255], [0, 0, 255], [255, 0, 0], [0, 0, 255], [255, 127, 127]]
    assert colorize_counts(counts, "blue_on_white")[0].tolist() == expected
