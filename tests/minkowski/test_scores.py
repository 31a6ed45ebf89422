"""The scores and the learning-rate schedules, against recorded outputs of the upstream code."""

import numpy as np
import pytest
import torch

from segwright.metrics import average_precision
from segwright.metrics.minkowski import SegmentationScores
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.unet import MinkowskiUNet
from segwright.train.engine.optim import create_optimizer, create_schedule
from segwright.train.recipes.minkowski import MinkowskiOptimizerConfig
from support.clouds import load_arrays

RECORDING = load_arrays("pipeline")
SCENE_IDS = np.unique(RECORDING["metric.scene"])
CLASS_NAMES = list("abcdef")


def compute_scores(scene_ids):
    scores = SegmentationScores(len(CLASS_NAMES), torch.device("cpu"))
    labels = torch.from_numpy(RECORDING["metric.labels"]).long()
    labels = labels.masked_fill(labels == 255, -1)
    probabilities = torch.from_numpy(RECORDING["metric.logits"]).softmax(1)
    for scene_id in scene_ids:
        indices = torch.from_numpy(np.flatnonzero(RECORDING["metric.scene"] == scene_id))
        scores.update(probabilities, labels[indices], indices)
    return scores.compute(CLASS_NAMES)


def test_scores_match_recording():
    scores, raw_counts = compute_scores(SCENE_IDS)
    assert raw_counts["confusion"] == RECORDING["metric.confusion"].tolist()
    assert scores["precision_at_1"] == pytest.approx(RECORDING["metric.precision_at_1"], abs=1e-5)
    for suffix in ("iou", "ap"):
        actual = [scores.get(f"{name}_{suffix}", np.nan) / 100 for name in CLASS_NAMES]
        np.testing.assert_allclose(actual, RECORDING[f"metric.{suffix}"], atol=1e-5, rtol=0)


def test_merged_histogram_is_independent_of_scene_order(monkeypatch):
    exact_map = compute_scores(SCENE_IDS)[0]["map"]
    monkeypatch.setattr(average_precision, "MAX_HISTOGRAM_BINS", 3000)
    assert compute_scores(SCENE_IDS) == compute_scores(SCENE_IDS[::-1])
    assert 0 < abs(compute_scores(SCENE_IDS)[0]["map"] - exact_map) < 0.5


@pytest.mark.parametrize("name", ["Step", "Poly", "Squared", "Exp"])
def test_schedule_matches_recording(name):
    schedule = create_schedule(MinkowskiOptimizerConfig(schedule=name.lower(), step_size=30), 1, 1)
    actual = [schedule(step, 100) for step in range(100)]
    np.testing.assert_allclose(actual, RECORDING[f"lr.{name}LR"], atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["cosine", "one_cycle", "poly"])
def test_schedule_warms_up_and_decays(name):
    schedule = create_schedule(MinkowskiOptimizerConfig(schedule=name, warmup=0.1), 1, 1)
    assert schedule(0, 100) < schedule(5, 100) < schedule(10, 100) > schedule(50, 100) > schedule(99, 100)


def test_adamw_scales_learning_rate_of_crf():
    model = MinkowskiUNet(MinkowskiUNetConfig(name="Res16UNet14A", width=0.125, crf=True), 3, 5)
    optimizer = create_optimizer(model, MinkowskiOptimizerConfig(name="adamw", crf_scale=3))
    unet_group, crf_group = optimizer.param_groups
    assert isinstance(optimizer, torch.optim.AdamW)
    assert len(unet_group["params"]) == len(list(model.parameters())) - 1
    assert crf_group["params"][0] is model.filter.conv.kernel
    assert crf_group["lr_scale"] == 3
