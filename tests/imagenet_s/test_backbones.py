"""Backbones by timm name, and pretrained files in the formats of their publishers."""

import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import timm
import torch

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.errors import UserError
from segwright.models import get_model_config, load, read_checkpoint, restore_model
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.initialization import create_pretrained_model
from segwright.models.imagenet_s.parameter_groups import ParameterGroupConfig
from support.masks import create_upstream_state_dict

# Replacements that convert timm's ConvNeXt keys to Meta's, in order
META_KEY_REPLACEMENTS = {
    "^stem": "downsample_layers.0",
    r"^stages.(\d).downsample": r"downsample_layers.\1",
    r"blocks\.": "",
    "conv_dw": "dwconv",
    "mlp.fc": "pwconv",
    "^head.norm": "norm",
}


def create_model(backbone, source=None, **settings):
    config = SegmenterConfig(backbone=backbone, pretrained=False if source is None else str(source), **settings)
    return create_pretrained_model(config, num_classes=3)


def write_pretrained_file(contents, directory):
    path = directory / "pretrained.pth"
    torch.save(contents, path)
    return path


@pytest.mark.parametrize(
    ("backbone", "logit_size"),
    [
        ("vit_small_patch14_dinov2.lvd142m", (5, 7)),
        ("vit_small_patch14_reg4_dinov2", (5, 7)),
        ("vit_small_patch16_dinov3", (4, 6)),
        ("deit_tiny_distilled_patch16_224", (4, 6)),
        ("vit_xsmall_patch16_clip_224", (4, 6)),
        ("test_vit3", (4, 6)),
        ("resnet18", (6, 8)),
        ("resnetblur18", (6, 8)),
        ("seresnext26d_32x4d", (6, 8)),
        ("convnextv2_atto", (8, 12)),
        ("convnext_atto_ols", (8, 12)),
    ],
)
def test_backbone_trains_all_parameters_and_reloads(backbone, logit_size):
    model = create_model(backbone)
    groups = model.get_parameter_groups(ParameterGroupConfig(layer_decay=0.5))
    logits = model(torch.randint(256, (2, 3, 70, 100), dtype=torch.uint8))
    assert logits.shape == (2, 3, *logit_size)
    logits.sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    assert len({group["lr_scale"] for group in groups}) == len(model.get_backbone_layers()) + 2
    checkpoint = Checkpoint(ModelMetadata("imagenet_s", model.config.model_dump()), model.state_dict())
    restored_model = restore_model(checkpoint, get_model_config(checkpoint, {}))
    image = torch.randn(1, 3, 64, 64)
    assert torch.equal(restored_model(image), model.eval()(image))


@pytest.mark.parametrize("image_size", [(70, 98), (14, 560)])
def test_backbone_with_registers_gives_timms_features(image_size):
    torch.manual_seed(0)
    settings = {"head": "decoder", "global_features": True, "global_class_token": True}
    model = create_model("vit_small_patch14_reg4_dinov2", **settings).eval()
    images = torch.randn(1, 3, *image_size)
    with torch.no_grad():
        model.backbone.pos_embed.normal_()
        model.backbone.reg_token.normal_()
        expected = model.backbone.forward_features(images)[0]  # the class token, four registers, and the patches
        last_level, global_level = model.compute_features(images).flatten(0, 2).chunk(5, 1)[3:]
    torch.testing.assert_close(last_level, expected[5:], atol=1e-4, rtol=0)
    torch.testing.assert_close(global_level, expected[:1].expand_as(last_level), atol=1e-4, rtol=0)


def test_stored_decoder_without_global_class_token_uses_the_mean_of_a_register_backbone():
    stored_config = {"backbone": "vit_small_patch14_reg4_dinov2", "head": "decoder", "global_features": True}
    model = create_model(**stored_config).eval()
    with torch.no_grad():
        last_level, global_level = model.compute_features(torch.randn(1, 3, 28, 42)).flatten(0, 2).chunk(5, 1)[3:]
    torch.testing.assert_close(global_level, last_level.mean(0).expand_as(last_level))


def test_pretrained_registers_require_a_backbone_with_registers(tmp_path):
    state_dict = create_model("test_vit").backbone.state_dict() | {"reg_token": torch.zeros(1, 4, 64)}
    with pytest.raises(UserError, match=r"has register tokens.*Set model\.backbone"):
        create_model("test_vit", write_pretrained_file(state_dict, tmp_path))


def test_unknown_backbone_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean resnet18"):
        create_model("resnt18")


def test_keep_final_norm_controls_whether_the_vit_norm_is_loaded(tmp_path):
    state_dict = {name: torch.randn_like(tensor) for name, tensor in timm.create_model("test_vit").state_dict().items()}
    path = write_pretrained_file({"model": state_dict}, tmp_path)
    assert torch.equal(create_model("test_vit", path).backbone.norm.weight, state_dict["norm.weight"])
    backbone = create_model("test_vit", path, keep_final_norm=False).backbone
    assert torch.equal(backbone.norm.weight, torch.ones(64))
    assert torch.equal(backbone.pos_embed, state_dict["pos_embed"])

    pooled_state_dict = {name.replace("norm.", "fc_norm."): tensor for name, tensor in state_dict.items()}
    path = write_pretrained_file(pooled_state_dict, tmp_path)
    backbone = create_model("test_vit", path, keep_final_norm=False).backbone
    assert torch.equal(backbone.norm.weight, state_dict["norm.weight"])


def test_position_embedding_of_another_size_is_resized(tmp_path):
    state_dict = timm.create_model("test_vit", img_size=64).state_dict()
    grid = state_dict["pos_embed"][:, 1:].mT.unflatten(2, (4, 4))
    expected = torch.nn.functional.interpolate(grid, (10, 10), mode="bicubic").flatten(2).mT
    model = create_model("test_vit", write_pretrained_file(state_dict, tmp_path))
    torch.testing.assert_close(model.backbone.pos_embed[:, 1:], expected)


def test_resnet_loads_from_a_nested_training_state(tmp_path):
    state_dict = timm.create_model("resnet18").state_dict()
    nested_state = {
        f"module.backbone.{name}": tensor for name, tensor in state_dict.items() if "num_batches" not in name
    }
    nested_state["module.prototypes"] = torch.ones(3)
    path = write_pretrained_file({"state_dict": nested_state, "lr": np.float64(0.1)}, tmp_path)
    backbone = create_model("resnet18", path).backbone
    assert torch.equal(backbone.layer4[1].conv2.weight, state_dict["layer4.1.conv2.weight"])
    with pytest.raises(UserError, match=r"pretrained\.pth.*Missing keys: stem"):
        create_model("convnext_atto", path)


def test_convnext_with_meta_keys_loads_from_a_url_and_is_cached(tmp_path):
    state_dict = timm.create_model("test_convnext").state_dict()
    meta_state_dict = state_dict
    for pattern, replacement in META_KEY_REPLACEMENTS.items():
        meta_state_dict = {re.sub(pattern, replacement, name): tensor for name, tensor in meta_state_dict.items()}
    write_pretrained_file({"model": meta_state_dict}, tmp_path)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        create_model("test_convnext", f"{url}/pretrained.pth")
        with pytest.raises(UserError, match=r"absent\.pth.*cannot be fetched"):
            create_model("test_convnext", f"{url}/absent.pth")
        server.shutdown()
    actual = create_model("test_convnext", f"{url}/pretrained.pth").backbone.state_dict()
    expected = {name: tensor for name, tensor in state_dict.items() if not name.startswith("head")}
    torch.testing.assert_close(actual, expected)


def test_upstream_file_without_arguments_reports_assumed_settings(tmp_path):
    path = write_pretrained_file({"model": create_upstream_state_dict("resnet50")}, tmp_path)
    assert read_checkpoint(path).metadata.assumed_settings == {"model.output_stride": 32}
    assert load(path, output_stride=16)(torch.zeros(1, 3, 64, 64)).shape == (1, 920, 8, 8)


@pytest.mark.slow
def test_dinov2_is_equal_in_timm_and_transformers_formats():
    name = "vit_small_patch14_dinov2.lvd142m"
    timm_backbone = create_pretrained_model(SegmenterConfig(backbone=name), num_classes=3).backbone
    transformers_backbone = create_model(name, "facebook/dinov2-small").backbone
    torch.testing.assert_close(timm_backbone.state_dict(), transformers_backbone.state_dict())
