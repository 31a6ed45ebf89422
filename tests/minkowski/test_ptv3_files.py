"""The layouts of the authors' Point Transformer V3 files, and ONNX export."""

import json
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.models import load, read_checkpoint
from segwright.models.minkowski.maps import neighbour_maps
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.network import PointTransformer
from support.commands import invoke_cli
from support.pointcept import write_encoder_files

SIZES = {"encoder_depths": (2, 1, 1), "decoder_depths": (1, 1)}
CHANNELS = {"encoder_channels": (16, 32, 48), "decoder_channels": (16, 32)}
UTONIA = {"variant": "utonia", "encoder_channels": (18, 36, 36), "decoder": False}


def create_model(class_count=20, **settings):
    torch.manual_seed(0)
    model = PointTransformer(PointTransformerConfig(**SIZES | CHANNELS | settings), 9, class_count)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


@torch.no_grad()
def check_same_outputs(actual_model, expected_model):
    inputs = expected_model.create_example_inputs(1)
    assert_close(actual_model(**inputs), expected_model(**inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
def test_training_checkpoint_loads_with_its_pickled_scheduler(prefix, tmp_path, monkeypatch):
    """Before PyTorch 2.3, the scheduler's state had a bound method, and through it the scheduler and the optimizer."""
    module = ModuleType("pointcept.utils.scheduler")
    module.OneCycleLR = type("OneCycleLR", (torch.optim.lr_scheduler.OneCycleLR,), {"__module__": module.__name__})
    for name in ("pointcept", "pointcept.utils", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    model = create_model(release="v1.5.1")
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = module.OneCycleLR(optimizer, 0.006, total_steps=10)
    contents = {
        "epoch": 100,
        "state_dict": add_prefix(prefix, model.state_dict()),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict() | {"anneal_func": scheduler.get_lr},
        "scaler": {"scale": 65536.0},
        "best_metric_value": np.float64(0.76),
    }
    torch.save(contents, tmp_path / "model_best.pth")
    check_same_outputs(load(tmp_path / "model_best.pth"), model)


@pytest.mark.parametrize("release", ["v1.5.2", "v1.6.0"])
@torch.no_grad()
def test_release_is_assumed_until_it_is_given_and_export_stores_it(release, tmp_path):
    model = create_model(release=release)
    path = tmp_path / "model_last.pth"
    torch.save({"state_dict": model.state_dict()}, path)
    assert read_checkpoint(path).metadata.assumed_settings == {"model.release": "v1.5.1", "model.patch_size": 1024}
    with pytest.raises(AssertionError):
        check_same_outputs(load(path), model)
    invoke_cli("export", path, tmp_path / "model.safetensors", f"model.release={release}")
    check_same_outputs(load(tmp_path / "model.safetensors"), model)


def test_the_curves_of_v1_6_0_are_deeper_if_a_cloud_fills_its_bits():
    releases = ("v1.5.1", "v1.5.2", "v1.6.0")
    assert [PointTransformerConfig(release=release).compute_curve_depth(255, 1) for release in releases] == [7, 7, 8]


def test_patch_size_and_head_width_follow_from_the_position_bias(tmp_path):
    model = create_model(release="v1.5.1", position_bias=True, patch_size=64, head_channels=8)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    check_same_outputs(load(tmp_path / "model.pth"), model)


def test_encoder_returns_features_and_its_head_file_joins_them(tmp_path):
    curves = ("hilbert", "z")
    model = create_model(variant="sonata", decoder=False, patch_size=48, head_channels=8, curves=curves)
    state_dict = model.state_dict() | {"backbone.embedding.mask_token": torch.zeros(1, 16)}
    config = {"enc_channels": (16, 32, 48), "enc_num_head": (2, 4, 6), "enc_patch_size": [48] * 3, "order": curves}
    encoder_path, head_path = write_encoder_files(state_dict, tmp_path, **config)
    assert read_checkpoint(head_path).metadata.assumed_settings == {}
    check_same_outputs(load(head_path), model)
    inputs = model.create_example_inputs(1)
    assert_close(model.seg_head(load(encoder_path)(**inputs)), model(**inputs), rtol=1e-4, atol=1e-4)


def test_pretraining_file_gives_the_student_and_lists_the_rest(tmp_path, caplog):
    model = create_model(0, **UTONIA)
    teacher_state = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    state_dict = add_prefix("module.teacher.", teacher_state) | add_prefix("module.student.", model.state_dict())
    state_dict["module.student.mask_head.prototype.weight"] = torch.zeros(4, 4)
    torch.save({"state_dict": state_dict}, tmp_path / "pretrain.pth")
    with caplog.at_level("INFO", "segwright"):
        check_same_outputs(load(tmp_path / "pretrain.pth"), model)
    assert "student.mask_head" in caplog.text
    assert "teacher.backbone" in caplog.text


def test_bare_backbone_loads_from_safetensors(tmp_path):
    model = create_model(0, variant="sonata", decoder=False)
    save_file(model.backbone.state_dict(), tmp_path / "model.safetensors")
    check_same_outputs(load(tmp_path / "model.safetensors"), model)


def test_head_without_its_encoder_is_explained(tmp_path):
    encoder_path, head_path = write_encoder_files(create_model(variant="sonata", decoder=False).state_dict(), tmp_path)
    write_encoder_files(create_model(**UTONIA).state_dict(), tmp_path, "utonia")[0].replace(encoder_path)
    with pytest.raises(UserError, match=r"Shape mismatch for seg_head\.weight"):
        load(head_path)
    encoder_path.unlink()
    with pytest.raises(UserError, match=r"Put its encoder, sonata\.pth, beside it"):
        load(head_path)
    with pytest.raises(UserError, match="Name it ENCODER_linear_prob_head"):
        load(head_path.rename(tmp_path / "head.pth"))


@pytest.mark.parametrize("config", [{"stride": (4, 2)}, {"pre_norm": False}, {"enc_patch_size": (48, 48, 96)}])
def test_unsupported_encoder_settings_are_refused(config, tmp_path):
    path, _ = write_encoder_files(create_model(variant="sonata", decoder=False).state_dict(), tmp_path, **config)
    with pytest.raises(UserError, match=f"has {next(iter(config))}="):
        load(path)


def test_point_prompt_training_is_refused(tmp_path):
    state_dict = create_model().state_dict() | {"backbone.embedding.stem.norm.norm.0.weight": torch.ones(16)}
    torch.save({"state_dict": state_dict}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="Point Prompt Training"):
        load(tmp_path / "model.pth")


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{"position_bias": True, "patch_size": 128, "release": "v1.5.1"}, UTONIA])
@torch.no_grad()
def test_exported_graph_takes_any_cloud(settings, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = create_model(**settings)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    invoke_cli("export", tmp_path / "model.pth", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    model_config = json.loads(session.get_modelmeta().custom_metadata_map["model"])
    for voxel_count in (1, 50, 3000):
        coords = torch.nn.functional.pad(torch.randint(-20, 20, (voxel_count, 3)), (1, 0))
        feats = torch.randn(voxel_count, 9)
        (logits,) = session.run(None, {"feats": feats.numpy(), **neighbour_maps(coords.numpy(), model_config)})
        assert_close(torch.from_numpy(logits), model(coords, feats), rtol=1e-3, atol=1e-3)
