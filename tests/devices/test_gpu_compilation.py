"""Compiled models and CUDA graphs on a real GPU, compared with eager execution."""

import copy
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from segwright import load_predictor
from segwright.data.bevcar.preprocess import BevInputs
from segwright.evaluate.esr.predictor import WindowBatch
from segwright.evaluate.precision import disable_tf32
from support.commands import assert_same_run, run_process
from support.events import write_bmcnet_checkpoint
from support.recorded import create_model_inputs, load_recording, write_upstream_checkpoint
from support.rooms import INTRINSICS, render_frames
from support.tasks import get_train_arguments
from support.workloads import create_workload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def load_eager_and_compiled(weights):
    return [load_predictor(weights, dtype="float32", compile=should_compile) for should_compile in (False, True)]


def count_graph_replays(monkeypatch):
    """Return a list that gets an element for each replay of a CUDA graph."""
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    return replays


def test_bevcar_graphs_follow_rigs_radar_and_weights(demo_artifacts, monkeypatch):
    eager, compiled = load_eager_and_compiled(demo_artifacts.get_run_directory("bevcar"))
    replays = count_graph_replays(monkeypatch)
    results = []
    with ThreadPoolExecutor(1) as pool:  # an application's thread
        for index, seed in enumerate((0, 1, 2, 1, 1)):
            if index == 4:
                state_dict = eager.model.state_dict() | {"queries": torch.randn_like(eager.model.queries)}
                eager.model.load_state_dict(state_dict)
                compiled.model.load_state_dict(state_dict)
            batch = BevInputs(eager.model.create_example_inputs(seed), [None])
            actual = pool.submit(compiled.predict_batch, batch).result()
            results.append((actual[0].logits, eager.predict_batch(batch)[0].logits))
    assert_close(*zip(*results, strict=True), atol=2e-3, rtol=0)  # also, no replay has overwritten an earlier result
    assert len(replays) == 5


def test_esr_graphs_carry_the_state(demo_artifacts, monkeypatch):
    predictors = load_eager_and_compiled(demo_artifacts.get_run_directory("esr"))
    replays = count_graph_replays(monkeypatch)
    for window_count in (11, 17):
        batch = WindowBatch(torch.poisson(torch.full((window_count, 2, 20, 28), 0.5)))
        expected, actual = (predictor.predict_batch(batch)[0].counts for predictor in predictors)
        assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert len(replays) == 5


def test_bmcnet_graph_carries_the_state(tmp_path, monkeypatch):
    predictors = load_eager_and_compiled(write_bmcnet_checkpoint("bmcnet", tmp_path))
    replays = count_graph_replays(monkeypatch)
    for window_count in (3, 2):
        batch = WindowBatch(torch.poisson(torch.full((window_count, 2, 10, 14), 0.5)))
        expected, actual = (predictor.predict_batch(batch)[0].counts for predictor in predictors)
        assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert len(replays) == 4


@pytest.mark.parametrize("task_name", ["esr", "imagenet_s"])
def test_training_graphs_accumulate_gradients(task_name, monkeypatch):
    model, batch, forward, compute_loss = create_workload(task_name).to("cuda")
    compiled = copy.deepcopy(model)
    compiled.compile_static(fullgraph=True)
    replays = count_graph_replays(monkeypatch)
    for step in range(3):
        gradients = []
        for network in (model, compiled):
            network.train().zero_grad()
            for shift in range(3):
                micro_batch = (batch[0].roll(step + 5 * shift, -1), batch[1])
                with disable_tf32():
                    compute_loss(forward(network, micro_batch), micro_batch).backward()
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))
        assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()
    assert replays


def test_compiled_run_resumes_exactly(demo_artifacts, tmp_path):
    task = ("imagenet_s", demo_artifacts.get_data_root("imagenet_s"))
    variables = {"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_DYNAMO_BACKEND": "inductor"}
    variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/stop").touch()
    for name in ("run", "run", "reference"):
        overrides = "train.workers=0", "train.micro_batch=2", "train.deterministic=true", "model.backbone=test_vit"
        run_process(sys.executable, *get_train_arguments(task, tmp_path / name, *overrides), **variables)
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_float32_gives_the_recorded_logits(tmp_path):
    predictor = load_predictor(write_upstream_checkpoint("bevcar", tmp_path), dtype="float32")
    (prediction,) = predictor.predict_batch(BevInputs(create_model_inputs(load_recording("inputs")), [None]))
    assert_close(prediction.logits.cpu(), torch.from_numpy(load_recording("bevcar")["logits"][0]), atol=2e-3, rtol=0)
    assert torch.backends.cudnn.allow_tf32  # PyTorch's default is restored


def test_mapper_adds_frames_without_synchronizing(demo_artifacts):
    predictor = load_predictor(demo_artifacts.get_run_directory("smnet"))
    _, frames = render_frames()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with predictor.autocast():
            assert all(predictor.model.add_frame(*frame, INTRINSICS) for frame in frames)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert predictor.describe_precision() in ("bf16", "fp16")
    assert predictor.get_map().observed.any()
