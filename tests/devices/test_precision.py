"""The settings `dtype` and `compile` of the predictor and the commands."""

import json
import sys

import pytest
import torch
import yaml

from segwright import load_predictor
from segwright.data.bevcar.preprocess import BevInputs
from segwright.evaluate.precision import disable_tf32, resolve_dtype
from segwright.models.spec import TaskModel
from support.commands import ACCELERATE_CONFIG_DIRECTORY, invoke_cli, run_evaluate_command, run_process
from support.tasks import TASK_CASES, get_train_arguments


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((9, 0), torch.bfloat16)], ids=str
)
def test_default_is_the_half_precision_that_a_gpu_accelerates(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert resolve_dtype("auto", torch.device("cuda")) == expected
    assert resolve_dtype("auto", torch.device("cpu")) == torch.float32
    assert resolve_dtype("float32", torch.device("cuda")) == torch.float32


def test_only_the_gpu_configs_select_half_precision():
    paths = ACCELERATE_CONFIG_DIRECTORY.glob("*.yaml")
    names = {path.stem for path in paths if yaml.safe_load(path.read_text())["mixed_precision"] == "bf16"}
    assert names == {"one_gpu", "several_gpus", "several_nodes"}


def read_tf32_settings():
    """Return the settings of both of PyTorch's interfaces. Reading an older one fails if it contradicts the newer."""
    backends = torch.backends
    settings = [backend.fp32_precision for backend in (backends.cuda.matmul, backends.cudnn.conv)]
    for read_setting in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            settings.append(read_setting())
        except RuntimeError:
            settings.append(None)
    return settings


@pytest.mark.parametrize("application_setting", ["default", "high", "medium", "tf32"])
def test_tf32_is_disabled_and_then_restored(application_setting, monkeypatch):
    if application_setting == "tf32":
        monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    elif application_setting != "default":
        torch.set_float32_matmul_precision(application_setting)
    try:
        expected = read_tf32_settings()
        with disable_tf32():
            assert read_tf32_settings() == ["ieee", "ieee", "highest", False]
        assert read_tf32_settings() == expected
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_evaluate_and_predict_record_the_dtype(demo_artifacts, tmp_path):
    weights = demo_artifacts.get_run_directory("imagenet_s")
    data_root = demo_artifacts.get_data_root("imagenet_s")
    image_path = min(data_root.glob("validation/*/*"))
    for settings, expected in [((), "float32"), (("dtype=bfloat16",), "bf16")]:
        assert run_evaluate_command("imagenet_s", weights, data_root, *settings)["protocol"]["precision"] == expected
        invoke_cli("predict", "imagenet_s", weights, image_path, "--out", tmp_path, *settings)
        assert json.loads((tmp_path / "prediction.json").read_text())["precision"] == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [("dtype=bf16", "bfloat16"), ("dtype=float16", "needs a GPU"), ("compile=fast", "Choose true or false")],
)
def test_invalid_setting_is_an_error(setting, message, demo_artifacts):
    arguments = demo_artifacts.get_run_directory("imagenet_s"), demo_artifacts.get_data_root("imagenet_s")
    assert message in invoke_cli("evaluate", "imagenet_s", *arguments, setting, status=2)


def test_compile_setting_compiles_the_model(demo_artifacts, monkeypatch):
    calls = []
    monkeypatch.setattr(TaskModel, "compile_static", lambda _, **options: calls.append(options))
    arguments = demo_artifacts.get_run_directory("imagenet_s"), demo_artifacts.get_data_root("imagenet_s")
    for setting in ("compile=false", "compile=true"):
        invoke_cli("evaluate", "imagenet_s", *arguments, setting)
    assert calls == [{}]


@pytest.mark.exhaustive
def test_every_task_scores_in_bfloat16(task, trained_run_directory):
    name, data_root = task
    settings = ("dtype=bfloat16", *TASK_CASES[name].evaluate_settings)
    assert run_evaluate_command(name, trained_run_directory, data_root, *settings)["protocol"]["precision"] == "bf16"


@pytest.mark.exhaustive
def test_training_and_validation_compile_one_graph_each(demo_artifacts, tmp_path):
    arguments = get_train_arguments(("bevcar", demo_artifacts.get_data_root("bevcar")), tmp_path, "train.steps=2")
    variables = {"ACCELERATE_DYNAMO_BACKEND": "eager", "ACCELERATE_DYNAMO_USE_FULLGRAPH": "true"}
    log = run_process(sys.executable, *arguments, TORCH_LOGS="recompiles", **variables).stderr
    assert log.count("Recompiling function") == log.count("Recompiling function forward_static") == 1


def test_camera_geometry_is_computed_once_for_each_calibration(demo_artifacts, monkeypatch):
    predictor = load_predictor(demo_artifacts.get_run_directory("bevcar"), device="cpu")
    model = predictor.model
    frames = [model.create_example_inputs(seed) for seed in (0, 1, 2)]
    frames[1] |= {name: frames[0][name].clone() for name in ("intrinsics", "ref_from_cam")}
    with torch.no_grad():
        expected = [model(**frame)[0] for frame in frames]
    calls = []
    compute_geometry = model.compute_camera_geometry
    monkeypatch.setattr(model, "compute_camera_geometry", lambda *args: calls.append(args) or compute_geometry(*args))
    for frame, logits in zip(frames, expected, strict=True):
        assert torch.equal(predictor.predict_batch(BevInputs(frame, [None]))[0].logits, logits)
    assert len(calls) == 2
