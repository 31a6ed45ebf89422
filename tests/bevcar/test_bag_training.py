"""From bags to a fine-tuned model, compared with the same scenes in the plain layout."""

import sys

import pytest

from support.commands import invoke_cli, run_evaluate_command, run_process

pytest.importorskip("rosbags")
from support.bags import convert_rig


def train_model(recipe, run_directory, *arguments):
    """Return the path of the last weights."""
    settings = ("train.eval_every=0", "train.workers=0", "train.batch_size=2")
    run_process(sys.executable, "train/bevcar.py", recipe, "--out", run_directory, *settings, *arguments)
    return run_directory / "last.safetensors"


def compute_vehicle_iou(weights_path, root):
    return run_evaluate_command("bevcar", weights_path, root)["scores"]["vehicle_iou"]


@pytest.mark.exhaustive
def test_finetuning_on_bags_matches_the_plain_layout(tmp_path):
    plain_root = tmp_path / "plain"
    prepared_root = tmp_path / "prepared"
    invoke_cli("demo-data", "bevcar", plain_root, "--seed", 1, "rig=fisheye", "scenes=42")
    convert_rig(plain_root, tmp_path / "bags")
    assert len(list(tmp_path.glob("bags/*/*/*.mcap"))) == 42
    invoke_cli("prepare", "bevcar", tmp_path / "bags", prepared_root)
    assert "No data errors" in invoke_cli("check", "bevcar", prepared_root, "--out", tmp_path / "checked")

    demo_settings = ("train.steps=80", "data.generated_scenes=24", "model.task=object")
    initial_path = train_model("demo", tmp_path / "demo", *demo_settings)
    settings = (f"train.init={initial_path}", "train.steps=50", "model.recompute=false")
    plain_path = train_model("finetune", tmp_path / "plain_run", "--data", plain_root, *settings)
    prepared_path = train_model("finetune", tmp_path / "prepared_run", "--data", prepared_root, *settings)

    plain_iou = compute_vehicle_iou(plain_path, plain_root)
    assert plain_iou > compute_vehicle_iou(initial_path, plain_root) + 5
    assert compute_vehicle_iou(prepared_path, prepared_root) == pytest.approx(plain_iou, abs=3)
    assert compute_vehicle_iou(plain_path, prepared_root) == pytest.approx(plain_iou, abs=1)
