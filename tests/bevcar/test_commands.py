"""Training and evaluating BEVCar from the command line."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from segwright.evaluate.bevcar.datasets import open_split
from segwright.models import load
from segwright.train.engine.optim import create_schedule
from segwright.train.recipes.bevcar import RECIPES
from support.commands import (
    BIN_DIRECTORY,
    assert_same_run,
    build_launch_command,
    read_metrics,
    run_expecting_error,
    run_process,
    start_process,
    wait_for_exit,
)
from support.recorded import get_external_test_file, write_upstream_checkpoint

TRAIN_COMMAND = (sys.executable, "train/bevcar.py")
EVALUATE_COMMAND = (BIN_DIRECTORY / "segwright", "evaluate", "bevcar")


@pytest.fixture(scope="module")
def training_run(synthetic_nuscenes_root, tmp_path_factory):
    """The run directory and the completed process."""
    directory = tmp_path_factory.mktemp("run")
    settings = ("train.steps=4", "train.log_every=2", "train.keep_steps=3", "model.learn_loss_weights=true")
    return directory, run_process(*TRAIN_COMMAND, "--data", synthetic_nuscenes_root, "--out", directory, *settings)


@pytest.fixture
def run_directory(training_run):
    return training_run[0]


def read_tensor_types(directory):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in load_file(directory / "last.safetensors").items()}


def test_training_writes_logs_weights_and_images(training_run):
    directory, process = training_run
    assert "drivable_area" in process.stdout
    assert process.stdout.splitlines()[-1] == f"Picture: {directory / 'overview.png'}"
    assert all(text in (directory / "train.log").read_text() for text in ("parameters", "step 4/4", "drivable_area"))
    assert all((directory / f"{name}.safetensors").exists() for name in ("best", "last", "step-3"))
    tags = EventAccumulator(str(directory / "tensorboard")).Reload().Tags()
    train_names = ("vehicle_loss", "map_loss", "vehicle_weight", "map_weight", "lr", "vehicle_iou", "walkway_iou")
    expected_scalars = {f"train/{name}" for name in train_names} | {"val/walkway_iou", "speed/data_wait_share"}
    assert expected_scalars <= set(tags["scalars"])
    assert set(tags["images"]) == {f"val/{name}" for name in ("overview", *load(directory).classes)}
    assert read_metrics(directory)[1]["train/vehicle_weight"] < read_metrics(directory)[0]["train/vehicle_weight"] < 10


def test_stored_config_reproduces_the_run(run_directory, tmp_path):
    run_process(*TRAIN_COMMAND, run_directory / "config.yaml", "--out", tmp_path)
    assert_same_run(tmp_path, run_directory)


def test_evaluate_reproduces_the_validation_scores(run_directory, synthetic_nuscenes_root, tmp_path):
    json_path = tmp_path / "new" / "scores.json"
    process = run_process(
        *EVALUATE_COMMAND, run_directory, synthetic_nuscenes_root, "--json", json_path, "--out", tmp_path
    )
    result = json.loads(json_path.read_text())
    assert {"step": 4} | {f"val/{name}": value for name, value in result["scores"].items()} == read_metrics(
        run_directory
    )[-1]
    counts = result["counts"]
    assert result["samples"] == 6
    assert counts["samples_by_condition"] == {"day": 3, "rain": 3, "night": 0}
    assert counts["vehicle_union"][0] == counts["day/vehicle_union"][0] + counts["rain/vehicle_union"][0]
    assert "chosen on the scored data" in process.stdout
    assert (tmp_path / "overview.png").exists()


def test_evaluate_reports_skipped_samples(run_directory, synthetic_nuscenes_root, tmp_path):
    root = shutil.copytree(synthetic_nuscenes_root, tmp_path / "partial")
    min((root / "samples/CAM_BACK").iterdir()).unlink()
    assert "data.only_complete=true" in run_expecting_error(*EVALUATE_COMMAND, run_directory, root)
    process = run_process(*EVALUATE_COMMAND, run_directory, root, "data.only_complete=true")
    assert "5 samples" in process.stdout
    assert "1 incomplete samples left out" in process.stdout


def test_result_never_overwrites_another_file(run_directory, synthetic_nuscenes_root):
    message = run_expecting_error(
        *EVALUATE_COMMAND, run_directory, synthetic_nuscenes_root, "--json", run_directory / "best.safetensors"
    )
    assert "is not an earlier result" in message


def test_unwritable_output_is_rejected_before_evaluation(run_directory):
    message = run_expecting_error(*EVALUATE_COMMAND, run_directory, "no data", "--out", run_directory / "train.log")
    assert "cannot be written" in message


def test_frozen_random_backbone_is_rejected(synthetic_nuscenes_root, tmp_path):
    settings = ("model.encoder=dinov2_small", "data.image_size=224,224")
    assert "Set model.pretrained" in run_expecting_error(
        *TRAIN_COMMAND, "--data", synthetic_nuscenes_root, "--out", tmp_path, *settings
    )


def test_init_skip_reinitializes_the_head(run_directory, synthetic_nuscenes_root, tmp_path):
    command = (
        *TRAIN_COMMAND,
        "--data",
        synthetic_nuscenes_root,
        "--out",
        tmp_path,
        f"train.init={run_directory}",
        "model.task=object",
    )
    assert "fc1.weight" in run_expecting_error(*command, "model.feed_forward_width=8")
    run_process(*command, "train.init_skip=head,loss_weights", "train.steps=1", "optimizer.lr=1e-9")
    initial_weights = load_file(run_directory / "best.safetensors")
    trained_weights = load_file(tmp_path / "best.safetensors")
    torch.testing.assert_close(trained_weights["queries"], initial_weights["queries"])
    assert not torch.allclose(trained_weights["head.0.weight"], initial_weights["head.0.weight"], atol=1e-3)
    assert read_metrics(tmp_path)[0]["train/vehicle_weight"] == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bevcar_resnt"], "Did you mean bevcar_resnet?"),
        (["bevcar"], "Add --data"),
        (["bevcar", "data.image_size=450,900"], "data.image_size=448,896"),
    ],
)
def test_invalid_arguments_give_one_error_message(arguments, message, tmp_path):
    assert message in run_expecting_error(*TRAIN_COMMAND, *arguments, "--out", tmp_path)


def test_published_schedule_matches_pytorch():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    reference = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, 75_100, pct_start=0.05, anneal_strategy="linear")
    reference._get_lr_called_within_step = True
    schedule = create_schedule(RECIPES["bevcar"].optimizer, batch_size=40, sample_count=28_130)
    for step in (0, 1, 3753, 3754, 3755, 49_999, 74_999):
        reference.last_epoch = step
        assert schedule(step, 75_000) == pytest.approx(reference.get_lr()[0], rel=1e-9)


@pytest.mark.exhaustive
def test_demo_learns_from_both_sensors(tmp_path):
    wait_for_exit(
        start_process(BIN_DIRECTORY / "accelerate", "launch", "train/bevcar.py", "--out", tmp_path), timeout=1500
    )
    assert read_metrics(tmp_path)[-1]["val/vehicle_iou"] >= 40
    assert read_metrics(tmp_path)[-1]["val/drivable_area_iou"] >= 75
    scores = json.loads(run_process(sys.executable, "benchmarks/fusion.py", tmp_path, tmp_path / "data").stdout)
    assert scores["images shuffled"]["drivable_area_iou"] < scores["unchanged"]["drivable_area_iou"] - 30
    assert scores["images shuffled"]["vehicle_iou"] < scores["unchanged"]["vehicle_iou"] - 10
    assert scores["no radar"]["vehicle_iou"] < scores["unchanged"]["vehicle_iou"] - 5


@pytest.mark.exhaustive
def test_small_model_overfits_a_real_sample(tmp_path):
    settings = ["data.val_split=train", "data.random_reference=false", "train.batch_size=1", "train.steps=150"]
    settings += ["model.grid.reach=32", "model.grid.cells=64", "model.grid.top=-4", "model.grid.bottom=6"]
    run_process(*TRAIN_COMMAND, "--data", get_external_test_file("samples/nuscenes"), "--out", tmp_path, *settings)
    assert min(read_metrics(tmp_path)[-1][f"val/{name}_iou"] for name in ("vehicle", "drivable_area", "walkway")) > 90


@pytest.mark.exhaustive
def test_upstream_checkpoint_is_evaluated_on_real_samples(tmp_path):
    root = get_external_test_file("samples/nuscenes")
    path = write_upstream_checkpoint("bevcar_resnet", tmp_path)
    process = run_process(*EVALUATE_COMMAND, path, root, "data.image_size=224,448", "--json", tmp_path / "scores.json")
    result = json.loads((tmp_path / "scores.json").read_text())
    assert "model.transposed_attention=true" in process.stdout
    assert "data.image_size" not in result["assumed"]
    model = load(path)
    data_config = RECIPES["bevcar"].data.apply_overrides({"root": root, "image_size": [224, 448]})
    dataset = open_split(data_config, "val", model.config)
    expected_union = 0
    for index in range(2):
        batch = dataset.collate([dataset.load_sample(index)])
        with torch.no_grad():
            prediction = model(**batch.inputs)[:, 7].sigmoid() > 0.5
        expected_union += int(((prediction | batch.labels[:, 7]) & batch.valid).sum())
    assert result["samples"] == 2
    assert result["counts"]["vehicle_union"][0] == expected_union


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [("--mixed_precision", "bf16"), ("--dynamo_backend", "aot_eager")], ids=str)
def test_mixed_precision_and_compilation_train_and_evaluate(options, run_directory, synthetic_nuscenes_root, tmp_path):
    run_process(*build_launch_command(1, *options), "train/bevcar.py", run_directory / "config.yaml", "--out", tmp_path)
    assert read_metrics(tmp_path)[0]["train/loss"] == pytest.approx(
        read_metrics(run_directory)[0]["train/loss"], rel=0.03
    )
    assert read_tensor_types(tmp_path) == read_tensor_types(run_directory)
    json_path = tmp_path / "scores.json"
    run_process(
        *build_launch_command(1, *options),
        "-m",
        "segwright",
        "evaluate",
        "bevcar",
        run_directory,
        synthetic_nuscenes_root,
        "--json",
        json_path,
    )
    scores = json.loads(json_path.read_text())["scores"]
    assert scores["drivable_area_iou"] == pytest.approx(read_metrics(run_directory)[-1]["val/drivable_area_iou"], abs=1)


def test_an_architecture_is_validated_together_with_its_settings(tmp_path):
    settings = ("model.architecture=simple_bev", "model.radar=grid", "model.multi_scale=false")
    arguments = ("--data", tmp_path / "missing-data", "--out", tmp_path / "run", *settings)
    assert "missing-data" in run_expecting_error(*TRAIN_COMMAND, *arguments)
