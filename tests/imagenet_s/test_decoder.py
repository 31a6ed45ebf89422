"""The head `decoder` on each family of backbones: alignment, freezing, loading, compilation and export."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from segwright import models
from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.common.errors import UserError
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.initialization import create_pretrained_model
from segwright.models.imagenet_s.parameter_groups import ParameterGroupConfig
from segwright.models.ops.optimize import optimize_for_device
from segwright.train.engine.finetune import remap_classifier_weights
from segwright.train.engine.muon import orthogonalize_matrix
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.imagenet_s import RECIPES
from support.commands import invoke_cli

CLASS_NAMES = ("a", "b", "c")


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def create_model(backbone, **settings):
    torch.manual_seed(0)
    config = SegmenterConfig(backbone=backbone, pretrained=False, head="decoder", sub_pixels=2, **settings)
    return create_pretrained_model(config, len(CLASS_NAMES))


def create_checkpoint(model):
    metadata = ModelMetadata("imagenet_s", model.config.model_dump(mode="json"), {}, CLASS_NAMES)
    return Checkpoint(metadata, model.state_dict())


def create_images(height, width):
    return torch.randint(256, (2, 3, height, width), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("backbone", "settings", "grid_size"),
    [
        ("test_vit", {}, (5, 7)),
        ("test_vit3", {}, (5, 7)),
        ("test_vit", {"global_features": True}, (5, 7)),
        ("test_vit3", {"global_features": True}, (5, 7)),
        ("test_resnet", {"global_features": True}, (6, 8)),
        ("test_resnet", {}, (6, 8)),
        ("test_resnet", {"output_stride": 8}, (9, 13)),
        ("test_convnext", {}, (6, 8)),
        ("test_convnext", {"rf_mode": "search"}, (6, 8)),
        mark_exhaustive("vit_small_patch14_dinov2", {}, (5, 8)),
        mark_exhaustive("vit_small_patch14_reg4_dinov2", {}, (5, 8)),
        mark_exhaustive("vit_small_patch16_dinov3", {}, (5, 7)),
        mark_exhaustive("deit_tiny_distilled_patch16_224", {}, (5, 7)),
        mark_exhaustive("eva02_tiny_patch14_224", {}, (5, 8)),
        mark_exhaustive("vit_tiny_r_s16_p8_224", {}, (3, 4)),
        mark_exhaustive("resnetblur18", {"output_stride": 16}, (5, 7)),
        mark_exhaustive("seresnext26d_32x4d", {}, (6, 8)),
        mark_exhaustive("convnextv2_atto", {}, (6, 8)),
        mark_exhaustive("convnext_atto_ols", {}, (6, 8)),
    ],
)
def test_decoder_trains_all_parameters_and_reloads(backbone, settings, grid_size):
    model = create_model(backbone, **settings)
    model.get_parameter_groups(ParameterGroupConfig())
    images = create_images(70, 100)
    logits = model(images)
    assert logits.shape == (2, 3, 8 * grid_size[0], 8 * grid_size[1])
    logits.sum().backward()
    assert [name for name, value in model.named_parameters() if value.requires_grad and value.grad is None] == []

    checkpoint = create_checkpoint(model.eval())
    restored_model = models.restore_model(checkpoint, models.get_model_config(checkpoint, {}))
    assert_close(restored_model(images), model(images))
    features = model.compute_features(images)
    assert features.shape[1:] == model.get_feature_shape(70, 100)
    assert_close(model(images, features), model(images))

    model.get_parameter_groups(ParameterGroupConfig(trained_layers=0))
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())


def test_new_class_list_keeps_the_logits_of_shared_classes():
    model = create_model("test_resnet").eval()
    target = create_pretrained_model(model.config, 2).eval()
    checkpoint = remap_classifier_weights(replace(create_checkpoint(model), path="initial"), ("c", "a"), target)
    target.load_state_dict(checkpoint.state_dict)
    images = create_images(32, 32)
    assert_close(target(images), model(images)[:, [2, 0]])


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = left.T @ orthogonalize_matrix(left * torch.logspace(0, 2, 8) @ right) @ right.T
    assert_close(result, result.diag().diag(), atol=1e-3, rtol=0)
    assert result.diag().min() > 0.6
    assert result.diag().max() < 1.25


def test_orthogonalization_of_a_low_rank_matrix_adds_no_directions():
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(torch.randn(192, 3) @ torch.randn(3, 1536)))
    assert singular_values[2] > 0.6
    assert singular_values[3] < 1e-3


def test_muon_without_a_decoder_is_refused():
    model = create_pretrained_model(SegmenterConfig(backbone="test_resnet", pretrained=False), 2)
    with pytest.raises(UserError, match=r"optimizer\.name=adamw"):
        create_optimizer(model, RECIPES["finetune"].optimizer)


@pytest.mark.parametrize("backbone", [mark_exhaustive("test_vit"), mark_exhaustive("test_resnet")])
def test_decoder_compiles_into_one_graph_for_all_sizes(backbone):
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = optimize_for_device(create_model(backbone), torch.device("cpu")).eval()
    compiled = copy.deepcopy(model)
    compiled.compile_static(backend=record_graph, fullgraph=True)
    with torch.no_grad():
        for size in [(70, 100), (128, 96), (81, 75)]:
            images = create_images(*size)
            assert_close(compiled(images), model(images))
    assert len(graphs) == 1
    features = model.compute_features(images).detach().half()
    compiled.train()(images, features).sum().backward()
    assert compiled.head.classifier.weight.grad.any()
    torch.compiler.reset()


@pytest.mark.parametrize(
    "backbone",
    [
        mark_exhaustive("test_vit"),
        mark_exhaustive("vit_small_patch14_reg4_dinov2"),
        mark_exhaustive("test_resnet"),
        mark_exhaustive("test_convnext"),
    ],
)
def test_onnx_export_passes_its_verification(backbone, tmp_path):
    write_checkpoint(create_checkpoint(create_model(backbone)), tmp_path / "model.safetensors")
    assert "of PyTorch" in invoke_cli("export", tmp_path / "model.safetensors", tmp_path / "model.onnx")
