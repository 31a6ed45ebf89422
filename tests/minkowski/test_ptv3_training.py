"""Point Transformer V3's recipes, through the training script."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from segwright.models import read_checkpoint
from support import ptv3_data
from support.clouds import evaluate_weights
from support.commands import (
    assert_same_run,
    build_launch_command,
    read_metrics,
    run_expecting_error,
    run_process,
)
from support.point_files import generate_tile, write_las

TRAIN_COMMAND = (sys.executable, "train/minkowski.py")
SHORT_RUN = ("train.steps=2", "train.batch_size=2", "train.micro_batch=2", "train.workers=0")
TINY_NETWORK = ("model.width=0.0625", "model.encoder_depths=1,1,1,1,1", "model.decoder_depths=1,1,1,1")
EXHAUSTIVE = pytest.mark.exhaustive
pytestmark = pytest.mark.slow


def write_survey(root):
    points, _, labels = generate_tile()
    return write_las(root / "survey.las", points, labels)


def write_pointcept_scannet(root):
    return ptv3_data.write_pointcept_scenes(root, ["train/scene0000_00", "val/scene0011_00"], (0, 1))


def write_pointcept_s3dis(root):
    return ptv3_data.write_pointcept_scenes(root, ["Area_1/office_1", "Area_5/office_1"], (1, 12))


@pytest.mark.parametrize(
    ("recipe", "write_data"),
    [
        ("finetune", write_survey),
        pytest.param("ptv3_nuscenes", ptv3_data.write_nuscenes, marks=EXHAUSTIVE),
        pytest.param("ptv3_scannet", ptv3_data.write_raw_scannet, marks=EXHAUSTIVE),
        pytest.param("ptv3_scannet", write_pointcept_scannet, marks=EXHAUSTIVE),
        pytest.param("ptv3_s3dis", ptv3_data.write_raw_s3dis, marks=EXHAUSTIVE),
        pytest.param("ptv3_s3dis", write_pointcept_s3dis, marks=EXHAUSTIVE),
    ],
)
def test_weights_store_the_preprocessing_of_validation(recipe, write_data, tmp_path):
    root = write_data(tmp_path / "data")
    arguments = ("--data", root, "--out", tmp_path / "run", "model.architecture=ptv3", *SHORT_RUN, *TINY_NETWORK)
    run_process(*TRAIN_COMMAND, recipe, *arguments)
    assert evaluate_weights(tmp_path / "run", root)["scores"]["loss"] == read_metrics(tmp_path / "run")[-1]["val/loss"]


@pytest.mark.parametrize(
    ("recipe", "variant", "has_decoder", "trains_encoder"),
    [
        ("finetune_linear", "sonata", False, False),
        ("finetune", "utonia", True, True),
        pytest.param("finetune_decoder", "sonata", True, False, marks=EXHAUSTIVE),
        pytest.param("scannet_linear", "utonia", False, False, marks=EXHAUSTIVE),
        pytest.param("scannet_decoder", "sonata", True, False, marks=EXHAUSTIVE),
        pytest.param("scannet_full", "sonata", True, True, marks=EXHAUSTIVE),
        pytest.param("scannet_full_utonia", "utonia", True, True, marks=EXHAUSTIVE),
    ],
)
def test_run_starts_from_an_encoder(recipe, variant, has_decoder, trains_encoder, tmp_path):
    root = (write_survey if recipe.startswith("finetune") else ptv3_data.write_raw_scannet)(tmp_path / "data")
    encoder_path, _ = ptv3_data.write_tiny_encoder(tmp_path, variant)
    arguments = ("--data", root, "--out", tmp_path / "run", f"train.init={encoder_path}", *SHORT_RUN)
    run_process(*TRAIN_COMMAND, recipe, *arguments, "model.decoder_channels=144,144,144,144")
    log_text = (tmp_path / "run/train.log").read_text()
    assert f"initialized at random: {'backbone.dec, ' if has_decoder else ''}seg_head." in log_text
    assert "encoder_depths was" not in log_text
    checkpoint = read_checkpoint(tmp_path / "run")
    assert checkpoint.metadata.model_config["decoder"] == has_decoder
    assert checkpoint.metadata.preprocessing["xyz_per_voxel"] == {"sonata": 0.02, "utonia": 0.01}[variant]
    assert checkpoint.metadata.preprocessing["colour_range"] == [0, 1]
    encoder_state = read_checkpoint(encoder_path).state_dict
    changes = [(checkpoint.state_dict[key] - tensor).abs().max() for key, tensor in encoder_state.items()]
    assert max(changes) < 0.01
    assert (max(changes) > 0) == trains_encoder


@EXHAUSTIVE
def test_normals_and_point_augmentations_need_no_explicit_sampling(tmp_path):
    settings = ("data.features=ones,normal", "data.augment.jitter=0.01", *SHORT_RUN)
    command = (*TRAIN_COMMAND, "finetune", "--data", write_survey(tmp_path), *settings)
    assert "normal needs data.sampling=point" in run_expecting_error(*command, "--out", tmp_path / "default")
    run_process(*command, "--out", tmp_path / "run", "model.architecture=ptv3", *TINY_NETWORK)
    preprocessing = read_checkpoint(tmp_path / "run").metadata.preprocessing
    assert (preprocessing["sampling"], preprocessing["features"]) == ("point", ["ones", "normal"])


@EXHAUSTIVE
def test_optimizer_gets_the_scheduled_momentum_and_block_rate(tmp_path):
    _, head_path = ptv3_data.write_tiny_encoder(tmp_path)
    arguments = ("--data", write_survey(tmp_path), "--out", tmp_path / "run", f"train.init={head_path}", *SHORT_RUN)
    run_process(*TRAIN_COMMAND, "finetune", *arguments, "train.steps=1")
    checkpoint = read_checkpoint(next((tmp_path / "run/checkpoints").glob("*.safetensors")))
    slots = checkpoint.training_state.optimizer_state
    gradient = (slots["seg_head.bias/exp_avg_sq"] / 0.001).sqrt()
    torch.testing.assert_close(slots["seg_head.bias/exp_avg"].abs(), 0.15 * gradient)
    initial_state = read_checkpoint(head_path).state_dict
    for module, rate in (("embedding.stem.linear", 0.002), ("enc.enc0.block0.cpe.1", 0.0002)):
        key = f"backbone.{module}.weight"
        assert (checkpoint.state_dict[key] - initial_state[key]).abs().max() == pytest.approx(rate, rel=0.01)


@EXHAUSTIVE
def test_encoder_recipe_needs_an_encoder(tmp_path):
    message = run_expecting_error(*TRAIN_COMMAND, "finetune_linear", "--data", tmp_path, "--out", tmp_path / "run")
    assert "train.init=sonata.pth" in message


@EXHAUSTIVE
def test_classifier_of_shared_classes_is_kept(tmp_path):
    _, head_path = ptv3_data.write_tiny_encoder(tmp_path)
    arguments = ("--data", write_survey(tmp_path), "--out", tmp_path / "run", f"train.init={head_path}", *SHORT_RUN)
    run_process(
        *TRAIN_COMMAND, "finetune_linear", *arguments, "data.classes={2: floor, 6: roof}", "optimizer.lr=1.0e-9"
    )
    floor_weights = load_file(tmp_path / "run/last.safetensors")["seg_head.weight"][0]
    torch.testing.assert_close(floor_weights, read_checkpoint(head_path).state_dict["seg_head.weight"][1])


@EXHAUSTIVE
def test_run_resumes_exactly(tmp_path):
    root = ptv3_data.write_raw_scannet(tmp_path / "data")
    command = (*TRAIN_COMMAND, "ptv3_scannet", "--data", root, *SHORT_RUN, *TINY_NETWORK, "train.steps=40")
    run_process(*command, "--out", tmp_path / "whole", "train.eval_every_epochs=0")
    run_process(*command, "--out", tmp_path / "resumed", "train.eval_every_epochs=0", "train.max_minutes=0.0001")
    assert read_checkpoint(tmp_path / "resumed/last.safetensors").metadata.step < 40
    run_process(*command, "--out", tmp_path / "resumed", "train.max_minutes=null", "train.workers=1")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@EXHAUSTIVE
def test_protocol_is_exact_on_two_processes(tmp_path):
    root = ptv3_data.write_raw_scannet(tmp_path / "data")
    weights = ptv3_data.write_tiny_model(tmp_path / "model.pth")
    expected = evaluate_weights(weights, root, "eval.protocol=scannet")
    arguments = ("evaluate", "minkowski", weights, root, "--json", tmp_path / "two.json", "eval.protocol=scannet")
    run_process(*build_launch_command(2), "-m", "segwright", *arguments)
    actual = json.loads((tmp_path / "two.json").read_text())
    assert actual["counts"] == expected["counts"]
    assert actual["scores"] == expected["scores"]
