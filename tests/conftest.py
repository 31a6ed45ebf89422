import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from segwright.common.allocator import reuse_freed_memory
from segwright.data.bevcar.synthetic.writer import write_synthetic_dataset
from segwright.evaluate.tasks import TASKS
from support.commands import TOY_SCRIPT, ForkedRanks, invoke_cli, run_process
from support.tasks import TASK_CASES, get_train_arguments

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

reuse_freed_memory(torch.device("cpu"))  # as the commands do

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


class DemoArtifacts(NamedTuple):
    """Each function takes a task's name. Its directory is created once, and must not be changed."""

    get_data_root: Callable[[str], Path]
    get_run_directory: Callable[[str], Path]


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def synthetic_nuscenes_root(tmp_path_factory):
    """Generated nuScenes: 15 training samples, and 6 for validation (3 by day, 3 in rain)."""
    root = tmp_path_factory.mktemp("data") / "streets é"
    write_synthetic_dataset(root, scene_count=7)
    return root


@pytest.fixture(scope="session")
def get_reference_run(tmp_path_factory):
    """A function that takes a rank count, and returns the directory of an uninterrupted run of the toy task."""

    @cache
    def get_run_directory(rank_count):
        run_directory = tmp_path_factory.mktemp("reference")
        run_process(ForkedRanks(rank_count), TOY_SCRIPT, "--out", run_directory)
        return run_directory

    return get_run_directory


@pytest.fixture(scope="session")
def demo_artifacts(tmp_path_factory):
    """Each task's demo data, and a run of a few steps on it."""

    @cache
    def get_data_root(task_name):
        data_root = tmp_path_factory.mktemp(task_name) / "dätä 1"
        invoke_cli("demo-data", task_name, data_root, *TASK_CASES[task_name].demo_data_settings)
        return data_root

    @cache
    def get_run_directory(task_name):
        data_root = get_data_root(task_name)
        run_directory = data_root.with_name("run")
        overrides = "train.steps=3", "train.eval_every=0", "train.workers=0"
        run_process(sys.executable, *get_train_arguments((task_name, data_root), run_directory, *overrides))
        return run_directory

    return DemoArtifacts(get_data_root, get_run_directory)


@pytest.fixture(params=TASKS)
def task(request, demo_artifacts):
    """A task's name, and the root of its demo data."""
    return request.param, demo_artifacts.get_data_root(request.param)


@pytest.fixture
def trained_run_directory(task, demo_artifacts):
    """The directory of a short run of `task`."""
    task_name, _ = task
    return demo_artifacts.get_run_directory(task_name)


@pytest.fixture(autouse=True)
def _disable_downloads(request, monkeypatch):
    """Scoring ESR would otherwise download the weights of LPIPS."""
    if "esr" in request.node.nodeid:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
