"""Which slow imports each command may make. `benchmarks/startup.py` measures the time."""

import json
import sys

import pytest

from support.commands import ROOT, start_unforked_process, wait_for_exit
from support.released import extract_archive

SCIPY_MODULES = {"scipy.sparse", "scipy.spatial", "scipy.special"}
TIMM_MODULES = {"timm", "torchvision", "torch._dynamo", "sympy", "triton", "huggingface_hub.file_download"}
SLOW_MODULES = SCIPY_MODULES | TIMM_MODULES | {"faery", "laspy", "onnx", "rosbags", "tensorboardX"}
ALLOWED_MODULES_BY_TASK = {"imagenet_s": TIMM_MODULES}
# Splits and reports need sparse matrices, and SMNet's recordings have quaternions.
COMMANDS_WITH_SCIPY = {"evaluate", "check", "predict smnet"}


def assert_only_allowed_imports(task_name, command_names, directory):
    released = extract_archive(task_name, directory)
    weights = str(released.weights)
    commands = {
        "predict": ["predict", task_name, weights, *released.get_arguments("predict"), "--out", "new predictions"],
        "evaluate": ["evaluate", task_name, weights, "data", *released.get_arguments("evaluate")],
        "check": ["check", task_name, "data", "--config", "run/config.yaml"],
        "export": ["export", weights, "exported.safetensors"],
        "load_predictor": ["load_predictor", weights],
    }
    selected_commands = json.dumps({name: commands[name] for name in command_names})
    arguments = sys.executable, "-P", ROOT / "tests/support/import_probe.py", directory, selected_commands
    wait_for_exit(start_unforked_process(*arguments, cwd=released.directory, HF_HUB_OFFLINE=1))
    for name in command_names:
        modules = set(json.loads((directory / f"{name}.json").read_text()))
        assert f"segwright.models.{task_name}" in modules
        allowed_modules = ALLOWED_MODULES_BY_TASK.get(task_name, set())
        if {name, f"{name} {task_name}"} & COMMANDS_WITH_SCIPY:
            allowed_modules = allowed_modules | SCIPY_MODULES
        assert modules & SLOW_MODULES <= allowed_modules, name


@pytest.mark.slow
@pytest.mark.parametrize("task_name", ["bevcar", "esr", "minkowski", "smnet"])
def test_predict_imports_only_allowed_modules(task_name, tmp_path):
    assert_only_allowed_imports(task_name, ["predict", "load_predictor"], tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task_name", ["bevcar", "esr", "imagenet_s", "minkowski", "smnet"])
def test_other_commands_import_only_allowed_modules(task_name, tmp_path):
    extra_names = ["predict", "load_predictor"] if task_name == "imagenet_s" else []
    assert_only_allowed_imports(task_name, ["evaluate", "check", "export", *extra_names], tmp_path)
