"""The models, losses and counts against recorded outputs of the upstream code."""

import numpy as np
import pytest
import torch

from segwright.common.geometry import Grid
from segwright.metrics.bevcar import BevSegmentationMetric
from segwright.models import load
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.convert import convert_state_dict_key
from segwright.models.bevcar.geometry import find_camera_views, project_voxels
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.train.recipes.bevcar import RECIPES
from support.recorded import (
    create_model_inputs,
    get_external_test_file,
    load_recording,
    load_targets,
    write_upstream_checkpoint,
)

# The settings that cannot be inferred from a checkpoint
EXPLICIT_SETTINGS = {"variant_res50": {"learned_queries": False, "learned_fusion_queries": False}}
BASELINE_RECIPES = {"simple_lift_fuse": "simple_lift_fuse", "simplebev_map": "simple_bev"}
PARAMETER_COUNTS = {  # total and trainable
    "bevcar": (136_775_754, 50_196_042),
    "bevcar_resnet": (68_484_282, 68_484_282),
    "cam_only": (123_892_786, 37_313_074),
}


def load_recorded_model(name, directory, **settings):
    path = write_upstream_checkpoint(name, directory)
    model = load(path, **EXPLICIT_SETTINGS.get(name, {}), **settings)
    path.unlink()
    return model


def compute_weighted_losses(model, logits):
    losses = compute_unweighted_losses(
        logits, *load_targets(load_recording("inputs"), model.config.task), model.classes
    )
    return {name: weight * losses[name] for name, weight in model.loss_weights().items()}


@pytest.mark.parametrize(
    "name",
    [
        "bevcar",
        "simplebev_map",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("bevcar_resnet", "cam_only", "variant_vits", "variant_res50", "simple_lift_fuse")
        ),
    ],
)
@torch.no_grad()
def test_logits_and_losses_match_upstream(name, tmp_path):
    model = load_recorded_model(name, tmp_path)
    expected = load_recording(name)
    logits = model(**create_model_inputs(load_recording("inputs")))
    stride = 1 if expected["logits"].shape[-1] == 200 else 3
    np.testing.assert_allclose(logits[..., ::stride, ::stride], expected["logits"], atol=2e-3, rtol=0)
    losses = compute_weighted_losses(model, logits)
    for loss_name, loss in {**losses, "total": sum(losses.values())}.items():
        assert float(loss) == pytest.approx(expected[f"loss/{loss_name}"], rel=1e-4)
    if name in BASELINE_RECIPES:
        assert model.config.architecture == RECIPES[BASELINE_RECIPES[name]].model.architecture
    if name in PARAMETER_COUNTS:
        assert model.config == RECIPES[name].model.apply_overrides({"pretrained": None})
        total_count = sum(parameter.numel() for parameter in model.parameters())
        trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        assert (total_count, trainable_count) == PARAMETER_COUNTS[name]


@pytest.mark.exhaustive
@torch.no_grad()
def test_logits_match_upstream_at_the_published_size(tmp_path):
    inputs = create_model_inputs(np.load(get_external_test_file("reference/bevcar/inputs_448x896.npz")))
    expected = np.load(get_external_test_file("reference/bevcar/bevcar_448x896.npz"))["logits"]
    np.testing.assert_allclose(load_recorded_model("bevcar", tmp_path)(**inputs), expected, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_gradients_and_running_statistics_match_upstream(recompute, tmp_path):
    model = load_recorded_model("variant_vits", tmp_path, dropout=0, flips=False, recompute=recompute).train()
    expected = load_recording("variant_vits_train")
    logits = model(**create_model_inputs(load_recording("inputs")))
    loss = compute_weighted_losses(model, logits)["vehicle"]
    loss.backward()
    np.testing.assert_allclose(logits.detach(), expected["logits"], atol=2e-3, rtol=0)
    assert loss.item() == pytest.approx(expected["loss/total"], rel=1e-4)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    expected_norms = dict(zip(map(convert_state_dict_key, expected["grad_names"]), expected["grad_norms"], strict=True))
    assert parameters.keys() == expected_norms.keys()
    for name, expected_norm in expected_norms.items():
        assert abs(parameters[name].grad.norm().item() - expected_norm) <= 0.02 * expected_norm + 1e-4, name
    statistic_keys = [key for key in expected if key.startswith("after/")]
    assert statistic_keys
    for key in statistic_keys:
        actual = model.get_buffer(convert_state_dict_key(key.removeprefix("after/")))
        np.testing.assert_allclose(actual, expected[key], atol=1e-4, rtol=0, err_msg=key)


def test_counts_match_upstream():
    expected = load_recording("bevcar")
    metric = BevSegmentationMetric(BevModelConfig().classes, ["day", "night"], Grid(), torch.device("cpu"))
    metric.update(
        torch.from_numpy(expected["logits"]), *load_targets(load_recording("inputs"), "both"), torch.tensor([1])
    )
    scores, counts = metric.compute()
    for name in ("vehicle_intersection", "vehicle_union", "map_intersection", "map_union"):
        assert counts[name] == counts[f"night/{name}"] == expected[f"count/{name}"].tolist()
    ious = 100 * expected["count/map_intersection"] / expected["count/map_union"]
    assert scores["map_miou"] == pytest.approx(ious[:, 3].mean())
    assert scores["map_miou_best"] == pytest.approx(ious.max(1).mean())
    prediction = expected["logits"][0, 7] > 0
    target = load_recording("inputs")["target_vehicle"][0, 0] > 0
    expected_iou = 100 * (prediction & target).sum() / (prediction | target).sum()
    assert scores["vehicle_iou_unfiltered"] == pytest.approx(expected_iou)
    assert not any(name.startswith("day/") for name in scores)


def test_mean_iou_includes_a_missed_class_but_not_an_absent_one():
    labels = torch.zeros(1, 3, 8, 8, dtype=torch.bool)
    labels[0, :2, 0] = True
    logits = torch.full(labels.shape, -9.0)
    logits[0, 0, 0] = 9
    metric = BevSegmentationMetric(["detected", "missed", "absent"], ["day"], Grid(cells=8), torch.device("cpu"))
    metric.update(logits, labels, labels[:, 0], torch.tensor([0]))
    assert metric.compute()[0]["map_miou"] == 50


def test_visible_columns_match_upstream():
    inputs = create_model_inputs(load_recording("inputs"))
    views = find_camera_views(project_voxels(Grid(), inputs["intrinsics"], inputs["ref_from_cam"], 224, 448))
    expected = load_recording("bevcar")["visible"].reshape(6, -1).nonzero()
    assert np.array_equal((views.image_indices, views.column_indices), expected)
