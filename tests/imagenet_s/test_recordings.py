"""Models, losses, learning rates, preprocessing and scores against recorded outputs of the authors' code."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from segwright.data.imagenet_s.preprocess import preprocess_image, stack_images
from segwright.data.io.images import read_image
from segwright.metrics.imagenet_s import MaskCounts, compute_boundary_mask
from segwright.models import load, read_checkpoint
from segwright.models.imagenet_s.initialization import create_pretrained_model
from segwright.models.imagenet_s.labels import full_size_labels
from segwright.models.imagenet_s.losses import compute_pixel_loss
from segwright.models.imagenet_s.receptive_field import RFConv2d, get_rf_layers
from segwright.models.ops.images import normalize_images
from segwright.train.engine.optim import create_schedule
from segwright.train.recipes.imagenet_s import RECIPES
from support.masks import (
    RECORDING_DIRECTORY,
    create_upstream_state_dict,
    read_recorded_arrays,
    read_recorded_json,
    write_upstream_checkpoint,
)
from support.recorded import get_external_test_file

RECIPE_BY_CASE = {
    "vit_small": "vit_small_sere",
    "resnet50": "resnet50_d32",
    "resnet50_d16": "resnet50_d16",
    "convnext_tiny": "convnext_tiny",
    "rfconvnext_tiny_rfsingle": "rfsingle",
    "rfconvnext_tiny_rfmultiple": "rfmultiple",
    "rfconvnext_tiny_rfmerge": "rfmerge",
}
UPSTREAM_MODULE_NAMES = {"fc_norm": "backbone.norm", "seg_norm": "norm", "seg_head.fc": "head", "head": "head"}
UPSTREAM_SCORE_NAMES = {
    "Acc": "accuracy",
    "FMeasure": "f_measure",
    "mIoU": "miou_all_classes",
    "mBIoU": "boundary_miou_all_classes",
}
UPSTREAM_SIZE_GROUPS = {"S": "small", "MS": "medium_small", "ML": "medium_large", "L": "large"}


def convert_to_labels(mask):
    return np.where(mask == 1000, -1, mask)


def convert_parameter_name(name):
    for upstream_prefix, prefix in UPSTREAM_MODULE_NAMES.items():
        if name.startswith(f"{upstream_prefix}."):
            return name.replace(upstream_prefix, prefix)
    return f"backbone.{name}"


@pytest.mark.parametrize("case", RECIPE_BY_CASE)
def test_upstream_checkpoint_matches_recorded_outputs_and_gradients(case, tmp_path):
    path = write_upstream_checkpoint(case, tmp_path)
    model = load(path)
    path.unlink()
    inputs = read_recorded_arrays("inputs")
    expected_outputs = read_recorded_arrays(case)
    with torch.no_grad():
        logits = model(torch.from_numpy(inputs["eval_image"]))
    np.testing.assert_allclose(logits[:, ::8], expected_outputs["logits"], atol=1e-4, rtol=0)
    for name, max_res in {"labels_123x187": 1000, "labels_123x187_max_res_100": 100}.items():
        assert (full_size_labels(logits[0], (123, 187), max_res).numpy() == expected_outputs[name]).mean() >= 0.999

    expected_step = read_recorded_json(f"{case}.training")
    groups = model.train().get_parameter_groups(RECIPES[RECIPE_BY_CASE[case]].optimizer)
    labels = torch.from_numpy(convert_to_labels(inputs["train_targets"]))
    loss = compute_pixel_loss(model(torch.from_numpy(inputs["train_images"])), labels)
    assert loss.item() == pytest.approx(expected_step["loss"], abs=1e-4)
    loss.backward()
    parameter_names = {parameter: name for name, parameter in model.named_parameters()}
    groups_by_name = {}
    for group in groups:
        groups_by_name |= {parameter_names[parameter]: group for parameter in group["params"]}
    expected_parameters = {
        convert_parameter_name(name): entry
        for name, entry in expected_step["parameters"].items()
        if entry["grad_norm"] is not None
    }
    assert groups_by_name.keys() == expected_parameters.keys()
    tolerance = 1e-2 if "resnet" in case else 1e-3
    for name, expected in expected_parameters.items():
        for key in ("lr_scale", "weight_decay"):
            assert groups_by_name[name][key] == pytest.approx(expected[key], rel=1e-8), name
        grad_norm = model.get_parameter(name).grad.double().norm().item()
        assert grad_norm == pytest.approx(expected["grad_norm"], rel=tolerance), name


@pytest.mark.parametrize("recipe", ["rfsingle", "rfmultiple", "rfmerge"])
@pytest.mark.slow
def test_rf_stage_initializes_from_the_previous_stage(recipe, tmp_path):
    previous_recipe = "rfmultiple" if recipe == "rfmerge" else "rfsearch"
    source_path = write_upstream_checkpoint(f"rfconvnext_tiny_{previous_recipe}", tmp_path)
    config = RECIPES[recipe].model.apply_overrides({"pretrained": False, "rf_source": source_path})
    model = create_pretrained_model(config, num_classes=920).eval()
    expected_state = create_upstream_state_dict(f"rfconvnext_tiny_{recipe}")
    layers = {name: layer for name, layer in model.backbone.named_modules() if isinstance(layer, RFConv2d)}
    assert len(layers) == 18
    for name, layer in layers.items():
        branch_count = int(expected_state[f"{name}.num_rates"])
        assert np.array_equal(layer.dilations, expected_state[f"{name}.rates"][:branch_count])
        assert layer.weight.shape == expected_state[f"{name}.weight"].shape
    source_state = read_checkpoint(source_path, "imagenet_s").state_dict
    assert not torch.equal(model.head.weight, source_state["head.weight"])
    assert torch.equal(model.backbone.stem[0].weight, source_state["backbone.stem.0.weight"]) == (recipe == "rfmerge")
    if recipe == "rfmerge":
        kernel = layers["stages.0.blocks.2.conv_dw"].weight.detach()
        expected_kernel = read_recorded_arrays("rfconvnext_tiny_rfmerge")["merged_kernel_first_4_channels"]
        np.testing.assert_allclose(kernel[:4], expected_kernel, atol=1e-6, rtol=0)
        image = torch.from_numpy(read_recorded_arrays("inputs")["eval_image"])
        expected_features = load(source_path).backbone.forward_features(image)
        torch.testing.assert_close(model.backbone.forward_features(image), expected_features, atol=1e-4, rtol=0)


def test_rf_search_matches_recorded_dilations():
    recipe = RECIPES["rfsearch"]
    config = recipe.model.apply_overrides({"pretrained": False, "backbone": "test_convnext"})
    layer = get_rf_layers(create_pretrained_model(config, num_classes=2))[0]
    for search_step in read_recorded_json("schedule_and_search")["rf_search"][: len(recipe.optimizer.search_epochs)]:
        assert np.array_equal(layer.dilations, search_step["rates_before"])
        layer.sample_weights.data = torch.tensor(search_step["sample_weights"])
        layer.expand_branches()
        assert np.array_equal(layer.dilations, search_step["rates_after"])
        assert layer.sample_weights.tolist() == pytest.approx(search_step["sample_weights_after"])


def test_schedule_matches_recorded_learning_rates():
    config = RECIPES["vit_small_sere"].optimizer
    schedule = create_schedule(config, batch_size=256, sample_count=9190)
    for epoch, expected_rate in read_recorded_json("schedule_and_search")["schedule"]["epoch_to_lr"]:
        assert schedule(round(36 * epoch), 3600) == pytest.approx(expected_rate, rel=1e-9)
    assert create_schedule(config, batch_size=64, sample_count=9190)(180, 3600) == pytest.approx(5e-4 / 4)


def test_preprocessing_matches_recorded_transform():
    pixels = preprocess_image(read_image(RECORDING_DIRECTORY / "transform_input.png", False), short_side=256)
    model = create_pretrained_model(RECIPES["demo"].model, num_classes=2)
    actual = normalize_images(stack_images([pixels]), model.mean, model.std)[0]
    expected = read_recorded_arrays("transform_output")["every_4th_pixel"]
    np.testing.assert_allclose(actual[:, ::4, ::4], expected, atol=1e-6, rtol=0)


def test_scores_match_the_official_evaluator():
    masks = read_recorded_arrays("metrics")
    expected = read_recorded_json("metrics")
    counts = MaskCounts(920)
    for index in range(7):
        target = convert_to_labels(masks[f"target_{index}"])
        assert np.array_equal(compute_boundary_mask(target), masks[f"target_band_{index}"])
        counts.update(target, masks[f"prediction_{index}"])
    scores = counts.compute_scores()
    score_names = dict(UPSTREAM_SCORE_NAMES)
    for abbreviation, group in UPSTREAM_SIZE_GROUPS.items():
        score_names[abbreviation] = f"miou_{group}"
        score_names[f"B{abbreviation}"] = f"boundary_miou_{group}"
    for upstream_name, name in score_names.items():
        assert scores[name] == pytest.approx(expected["official_evaluator"][upstream_name], abs=1e-4), name
    assert scores["miou"] == pytest.approx(expected["mIoU_over_classes_with_nonzero_union"], abs=1e-4)
    raw_counts = counts.get_raw_counts()
    for name in ("intersection", "predicted", "target"):
        expected_counts = [expected["counts"].get(str(class_id), {name: 0})[name] for class_id in range(920)]
        assert raw_counts[name] == expected_counts


def test_labels_match_recording_on_a_real_image():
    recording = load_file(get_external_test_file("reference/imagenet_s/photo_logits.safetensors"))
    assert (full_size_labels(recording["logits"], (375, 500)) == recording["labels_375x500"]).float().mean() >= 0.9999
