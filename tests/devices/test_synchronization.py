"""Each task on a fake accelerator: no operator mixes devices, and the host synchronizes only where expected."""

import json
import sys

import pytest
import torch

from support.commands import ROOT, read_metrics, run_process
from support.tasks import TASK_CASES, get_train_arguments

FAKE_DEVICE_SCRIPT = ROOT / "tests/support/fake_device.py"
# For a step of one micro-batch. The update synchronizes once more, to read the losses and whether they are finite.
EXPECTED_SYNC_COUNTS = {
    "bevcar": {"geometry.find_camera_views": 1},
    "esr": {},
    "imagenet_s": {},
    "minkowski": {"search.compute_bounds": 1, "voxels._build_levels_together": 1},
    "smnet": {},
}
UPDATE_SYNC_COUNTS = {"update._reduce_step_values": 1}
MAX_FLOAT32_UPLOAD_BYTES = {"bevcar": 100_000, "minkowski": 300_000}  # radar and calibration; point features
MODEL_OVERRIDES = {"minkowski": ["model.crf=false"], "smnet": ["model.memory=gru", "model.encoder.name=colour"]}
TRAIN_OVERRIDES = [
    "train.steps=3",
    "train.batch_size=2",
    "train.micro_batch=2",
    "train.eval_every=0",
    "train.save_every=0",
    "train.log_every=9",
]
MAPPING_SCRIPT = """
import sys
from torch.utils._python_dispatch import _get_current_dispatch_mode
sys.path.append(sys.argv[2])
from segwright import load_predictor
from support.rooms import INTRINSICS, render_frames

mapper = load_predictor(sys.argv[1], device="fake").model
sync_counts = _get_current_dispatch_mode().sync_counts
sync_counts.clear()
assert all(mapper.add_frame(*frame, INTRINSICS) for frame in render_frames(3)[1])
assert not sync_counts, sync_counts
assert mapper.map().observed.any()
"""


def run_commands(device_type, task, tmp_path, **variables):
    """Train, evaluate and predict on the fake accelerator, and return the report of each training step."""
    name, data_root = task
    run_directory = tmp_path / "run"
    report_path = tmp_path / "steps.json"
    train_arguments = get_train_arguments(task, run_directory, *TRAIN_OVERRIDES, *MODEL_OVERRIDES.get(name, ()))
    evaluate_arguments = ["-m", "evaluate", name, run_directory, data_root, "--out", tmp_path / "evaluation"]
    evaluate_arguments += ["eval.workers=0", *TASK_CASES[name].evaluate_settings]
    inputs = (
        [data_root, "split=val_rain"] if name == "bevcar" else [min(data_root.glob(TASK_CASES[name].input_pattern))]
    )
    predict_arguments = ["-m", "predict", name, run_directory, *inputs, "--out", tmp_path / "predictions"]
    predict_arguments.append("data.window=9000" if name == "esr" else "eval.workers=0")
    commands = json.dumps([train_arguments, evaluate_arguments, predict_arguments], default=str)
    run_process(sys.executable, FAKE_DEVICE_SCRIPT, device_type, report_path, commands, **variables)
    assert f"1 {device_type} ×" in (run_directory / "train.log").read_text()
    return json.loads(report_path.read_text())


@pytest.mark.exhaustive
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_commands_run_under_cuda_autocast(task, tmp_path):
    run_commands("cuda", task, tmp_path, ACCELERATE_MIXED_PRECISION="bf16")
    assert read_metrics(tmp_path / "run")[0]["train/skipped_steps"] == 0
    assert json.loads((tmp_path / "evaluation/result.json").read_text())["protocol"]["precision"] == "bf16"


@pytest.mark.slow
def test_training_step_has_only_expected_synchronizations(task, tmp_path):
    name, _ = task
    _, *step_reports = run_commands("fake", task, tmp_path)  # the first step also moves the model
    assert len(step_reports) == 2
    for report in step_reports:
        assert report["sync_counts"] == EXPECTED_SYNC_COUNTS[name] | UPDATE_SYNC_COUNTS
        assert report["uploaded_bytes"].get("torch.float32", 0) <= MAX_FLOAT32_UPLOAD_BYTES.get(name, 0)


def test_mapper_adds_frames_without_synchronizing(demo_artifacts, tmp_path):
    script_path = tmp_path / "map_frames.py"
    script_path.write_text(MAPPING_SCRIPT)
    commands = json.dumps([[script_path, demo_artifacts.get_run_directory("smnet"), ROOT / "tests"]], default=str)
    run_process(sys.executable, FAKE_DEVICE_SCRIPT, "fake", tmp_path / "steps.json", commands)


@pytest.mark.exhaustive
def test_gpu_benchmark_runs_on_cpu():
    arguments = ["esr-forward", "smnet-train", "--modes", "eager", "--dry-run"]
    output = run_process(sys.executable, "benchmarks/gpu.py", *arguments).stdout
    assert output.count(" ms ") == 2
    assert "failed" not in output
