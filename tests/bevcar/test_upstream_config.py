"""Upstream YAML files, and resuming upstream runs."""

import sys

import pytest
import torch
import yaml

from segwright import models
from segwright.common.errors import UserError
from segwright.train.engine.optim import create_schedule
from segwright.train.recipes.bevcar import RECIPES
from segwright.train.upstream.bevcar import convert_training_config
from support.commands import invoke_cli, read_metrics, run_process
from support.recorded import generate_state_dict

RESTORE_KEYS = {"load_step": True, "load_optimizer": True, "load_scheduler": True}
PUBLISHED_KEYS = RESTORE_KEYS | {
    "use_radar": True,
    "use_radar_encoder": True,
    "use_shallow_metadata": True,
    "init_query_with_image_feats": True,
    "use_multi_scale_img_feats": True,
    "use_obj_layer_only_on_map": True,
    "exp_name": "a",
    "batch_size": 1,
    "device_ids": list(range(8)),
}
VARIANT_RES50_KEYS = {
    "encoder_type": "res50",
    "train_task": "map",
    "num_layers": 1,
    "final_dim": [32, 64],
    "nworkers": 0,
    "nsweeps": 1,
    "batch_size": 1,
    "use_radar": True,
    "use_shallow_metadata": True,
    "init_query_with_image_feats": True,
    "do_feat_enc_dec": False,
    "combine_feat_init_w_learned_q": False,
    "learnable_fuse_query": False,
}


def convert_published_config(**overrides):
    settings = convert_training_config(PUBLISHED_KEYS | overrides, "a.yaml")
    return RECIPES[settings.pop("recipe")].apply_overrides(settings)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("bevcar", {}),
        ("bevcar_resnet", {"encoder_type": "res101"}),
        ("cam_only", {"use_radar": False, "use_radar_encoder": False, "radar_encoder_type": None}),
        ("simple_lift_fuse", {"model_type": "simple_lift_fuse"}),
        ("simple_bev", {"model_type": "SimpleBEV_map", "encoder_type": "res101"}),
    ],
)
def test_published_configs_convert_to_the_recipes(recipe, overrides):
    actual = convert_published_config(**overrides).flatten(exclude_resume_mutable=True)
    assert actual == RECIPES[recipe].flatten(exclude_resume_mutable=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"use_rpn_radar": True}, "use_rpn_radar"),
        ({"use_multi_scale_img_feats": False}, "DINOv2 needs multi_scale"),
        ({"ncams": 5}, "ncams must be 6"),
        ({"shuffle": False}, "always shuffled"),
        ({"num_layer": 3}, "Did you mean num_layers"),
        ({"init_dir": "absent"}, r"absent has no model-\*\.pth"),
    ],
)
def test_unsupported_values_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        convert_published_config(**overrides)


@pytest.fixture(scope="module")
def upstream_run(tmp_path_factory):
    """A directory with a checkpoint of step 7, and its parameter names. Second moments encode the parameter index."""
    directory = tmp_path_factory.mktemp("checkpoints")
    state_dict = generate_state_dict("variant_res50")
    alias_suffixes = ("first_conv_block.0.0.weight", "skip_conv1_1.0.weight")
    buffer_suffixes = ("running_mean", "running_var", "num_batches_tracked")
    parameter_names = [name for name in state_dict if not name.endswith(alias_suffixes + buffer_suffixes)]
    state = {}
    for index, name in enumerate(parameter_names):
        zeros = torch.zeros_like(state_dict[name])
        state[index] = {"step": 7, "exp_avg": zeros, "exp_avg_sq": zeros + 1e6 * (index + 1)}
    contents = {
        "model_state_dict": state_dict,
        "optimizer_state_dict": {"state": state, "param_groups": [{"params": list(state)}]},
        "scheduler_state_dict": {"last_epoch": 7},
    }
    torch.save(contents, directory / "model-000000007.pth")
    return directory, parameter_names


def test_evaluation_config_gives_the_weights_and_the_settings(upstream_run, synthetic_nuscenes_root, tmp_path):
    directory, _ = upstream_run
    config_path = tmp_path / "eval.yaml"
    evaluation_keys = {"init_dir": str(directory), "load_step": 7, "log_dir": "logs"}
    config_path.write_text(yaml.safe_dump(VARIANT_RES50_KEYS | evaluation_keys))
    rig_root = tmp_path / "rig"
    invoke_cli("prepare", "bevcar", synthetic_nuscenes_root, rig_root, "splits=val_rain", "data.sweeps=1")
    for path in sorted(rig_root.glob("*/*/CAM_FRONT/*"))[1:]:
        path.unlink()
    output = invoke_cli("evaluate", "bevcar", config_path, rig_root / "val_rain", "data.only_complete=true")
    assert "32×64 images" in output
    assert "step 7" in output
    assert output.count("log_dir") == 1
    assert "learned_queries" not in output  # no longer assumed


@pytest.mark.exhaustive
def test_upstream_run_resumes_with_its_optimizer_and_step(upstream_run, synthetic_nuscenes_root, tmp_path):
    directory, parameter_names = upstream_run
    config_path = tmp_path / "train.yaml"
    run_keys = {
        "init_dir": str(directory),
        "max_iters": 8,
        "grad_acc": 1,
        "data_dir": str(synthetic_nuscenes_root),
        "log_freq": 1,
    }
    config_path.write_text(yaml.safe_dump(VARIANT_RES50_KEYS | run_keys | RESTORE_KEYS))
    run_process(sys.executable, "train/bevcar.py", config_path, "--out", tmp_path / "run", "data.val_split=val_rain")
    first_row = read_metrics(tmp_path / "run")[0]
    schedule = create_schedule(RECIPES["bevcar"].optimizer, batch_size=1, sample_count=15)
    assert first_row["step"] == 8
    assert first_row["train/lr"] == pytest.approx(schedule(7, 8))
    optimizer_state = models.read_checkpoint(max(tmp_path.glob("run/checkpoints/*"))).training_state.optimizer_state
    assert optimizer_state["head.6.bias/step"] == 8
    index = parameter_names.index("map_decoder.segmentation_head.6.bias")
    torch.testing.assert_close(optimizer_state["head.6.bias/exp_avg_sq"], torch.full((7,), 0.999e6 * (index + 1)))
