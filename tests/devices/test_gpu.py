"""Each task on a real GPU, compared with the CPU."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from segwright.evaluate.tasks import TASKS
from support.commands import assert_same_run, read_metrics, read_outcome, start_process, wait_for_exit
from support.tasks import TASK_CASES, get_train_arguments
from support.workloads import create_workload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CASES_WITH_KERNELS = [*((name, "torch") for name in TASKS), ("bevcar", "triton"), ("minkowski", "triton")]


def compute_outputs_and_gradients(name, device, dtype):
    """Return the outputs in evaluation mode, and all gradients of a training pass as one vector."""
    model, batch, forward, compute_loss = create_workload(name).to(device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32), torch.no_grad():
        outputs = forward(model.eval(), batch)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        loss = compute_loss(forward(model.train(), batch), batch)
    (256 * loss).backward()  # like the loss scale of fp16
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    return outputs.float().cpu(), gradients.cpu()


@pytest.mark.parametrize(("name", "kernels"), [*CASES_WITH_KERNELS, ("bmcnet", "torch")])
def test_outputs_and_gradients_match_cpu(name, kernels, monkeypatch):
    """The tolerance of half precision is derived from the error of bfloat16 on the CPU."""
    expected = compute_outputs_and_gradients(name, "cpu", torch.float32)

    def compute_relative_errors(device, dtype):
        pairs = zip(compute_outputs_and_gradients(name, device, dtype), expected, strict=True)
        return torch.stack([(actual - reference).norm() / reference.norm() for actual, reference in pairs])

    cpu_errors = compute_relative_errors("cpu", torch.bfloat16)
    tolerances = torch.stack([torch.tensor([1e-4, 1e-2]), cpu_errors, 1.5 * cpu_errors])
    monkeypatch.setenv("SEGWRIGHT_KERNELS", kernels)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        errors = [compute_relative_errors("cuda", torch.float32)]
    errors += [compute_relative_errors("cuda", dtype) for dtype in (torch.float16, torch.bfloat16)]
    assert (torch.stack(errors) < tolerances).all(), f"errors {errors}, tolerances {tolerances}"


@pytest.mark.parametrize(("name", "kernels"), CASES_WITH_KERNELS)
def test_deterministic_run_resumes_exactly_and_scores_like_cpu(name, kernels, demo_artifacts, tmp_path):
    data_root = demo_artifacts.get_data_root(name)
    run_directory = tmp_path / "run"
    reference_directory = tmp_path / "reference"
    gpu_environment = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"), "SEGWRIGHT_KERNELS": kernels}

    def start_training(directory):
        overrides = "train.workers=1", "train.steps=12", "train.batch_size=2", "train.deterministic=true"
        arguments = get_train_arguments((name, data_root), directory, *overrides)
        precision = "fp16" if kernels == "torch" else "bf16"
        return start_process(sys.executable, *arguments, ACCELERATE_MIXED_PRECISION=precision, **gpu_environment)

    run_directory.mkdir()
    (run_directory / "stop").touch()
    wait_for_exit(start_training(run_directory))
    assert read_outcome(run_directory)["outcome"] == "stopped"
    processes = [start_training(run_directory), start_training(reference_directory)]
    log, _ = (wait_for_exit(process).stderr for process in processes)
    print(log)  # shown on failure: PyTorch warns about each operator without a deterministic implementation
    assert "Resuming at step" in log
    assert "1 cuda ×" in log
    assert (read_outcome(run_directory)["outcome"], read_metrics(run_directory)[-1]["step"]) == ("finished", 12)
    assert all(tensor.isfinite().all() for tensor in load_file(run_directory / "last.safetensors").values())

    command = [sys.executable, "-m", "segwright", "evaluate", name, run_directory, data_root]
    command += ["dtype=float32", *TASK_CASES[name].evaluate_settings]
    processes = [
        start_process(*command, "--out", tmp_path / "gpu", **gpu_environment),
        start_process(*command, "--out", tmp_path / "cpu"),
    ]
    for process in processes:
        wait_for_exit(process)
    metric = {"bevcar": "map_miou", "esr": "mse"}.get(name, "miou")
    gpu_score, cpu_score = (
        json.loads((tmp_path / device / "result.json").read_text())["scores"][metric] for device in ("gpu", "cpu")
    )
    assert gpu_score == pytest.approx(cpu_score, rel=0.02)
    assert_same_run(run_directory, reference_directory)
