"""`segwright export`, and the snippets of docs/export.md on the files that it writes."""

import ast
import json

import numpy as np
import onnx
import pytest
import torch
from safetensors import safe_open

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.sequences import open_sequence
from segwright.models import load, read_checkpoint
from segwright.models.spec import ModelIO
from support import clouds
from support.commands import ROOT, invoke_cli
from support.pages import extract_code_blocks


def list_imported_modules(code):
    modules = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module)
    return modules


def run_onnx_snippet(task_name):
    """Run the documented snippet and return its variables. Of segwright it may import only the kernel map builder."""
    (code,) = [block for block in extract_code_blocks(ROOT / "docs/export.md", "python") if f'"{task_name}' in block]
    allowed_modules = {"json", "numpy", "onnxruntime"}
    if task_name == "minkowski":
        allowed_modules.add("segwright.models.minkowski.maps")
    assert set(list_imported_modules(code)) <= allowed_modules
    variables = {}
    exec(code, variables)
    return variables


def assert_portable_onnx(path, expected_class_names):
    """Assert that the file has only standard operators, no local path, and the class names."""
    onnx_model = onnx.load(path)
    onnx.checker.check_model(onnx_model)
    assert {node.domain for node in onnx_model.graph.node} == {""}
    assert not onnx_model.functions
    assert str(ROOT).encode() not in path.read_bytes()
    properties = {entry.key: entry.value for entry in onnx_model.metadata_props}
    assert json.loads(properties["classes"]) == list(expected_class_names)


def assert_same_map(build_map, mapper, sequence):
    """Assert that the snippet's function `build_map` gives the logits of `mapper`."""
    frames = [sequence.read_frame(index) for index in range(len(sequence))]
    origin = (-4.0, -4.0)
    shape = (110, 100)
    mapper.reset(origin, shape)
    for frame in frames:
        mapper.add_frame(*frame)
    expected_logits = np.zeros((mapper.num_classes, *shape), np.float32)
    expected_map = mapper.map(expected_logits)
    logits, observed = build_map(frames, origin, shape)
    assert observed.any()
    np.testing.assert_array_equal(observed, expected_map.observed)
    assert expected_logits[:, observed].std(1).min() > 1e-3  # the logits vary by far more than the tolerance
    np.testing.assert_allclose(logits[:, observed], expected_logits[:, observed], atol=1e-4, rtol=0)


def test_export_drops_training_state(task, trained_run_directory, tmp_path):
    checkpoint_path = max((trained_run_directory / "checkpoints").iterdir())
    invoke_cli("export", checkpoint_path, tmp_path / "model.safetensors")
    actual = read_checkpoint(tmp_path / "model.safetensors")
    expected = read_checkpoint(trained_run_directory / "last.safetensors")
    assert read_checkpoint(checkpoint_path).training_state is not None
    assert actual.training_state is None
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert set(file.keys()) == set(expected.state_dict)
    assert actual.metadata.preprocessing == expected.metadata.preprocessing
    assert actual.metadata.class_names == expected.metadata.class_names
    assert actual.metadata.step == expected.metadata.step
    ignored_settings = {"pretrained": None}
    assert actual.metadata.model_config | ignored_settings == expected.metadata.model_config | ignored_settings
    torch.testing.assert_close(actual.state_dict, expected.state_dict, rtol=0, atol=0)


def test_export_adds_classes_and_overrides_to_upstream_checkpoint(tmp_path):
    source = clouds.write_checkpoint("res16unet14a_synthia", tmp_path)
    destination = tmp_path / "a.safetensors"
    assert "Assumed" in invoke_cli("export", source, destination, "model.stride_order=legacy", "data.voxel=20")
    metadata = read_checkpoint(destination).metadata
    assert metadata.model_config["stride_order"] == "legacy"
    assert metadata.preprocessing["voxel"] == 20
    assert metadata.class_names[0] == "building"
    assert "exists" in invoke_cli("export", source, destination, status=2)
    assert "is the file to be exported" in invoke_cli("export", destination, destination, "--force", status=2)
    assert "must end in" in invoke_cli("export", source, tmp_path / "a.pt", status=2)


@pytest.mark.slow
@torch.no_grad()
def test_onnx_snippet_matches_model(task, trained_run_directory, tmp_path, monkeypatch):
    name, root = task
    monkeypatch.chdir(tmp_path)
    settings = []
    if name == "smnet":
        sequence = open_sequence(root / "tours/room000_0.h5", DataConfig())
        settings.append(f"onnx.frame_size={list(sequence.read_frame(0).depth.shape)}")
    invoke_cli("export", trained_run_directory, f"{name}.onnx", *settings)
    for path in tmp_path.glob("*.onnx"):
        assert_portable_onnx(path, read_checkpoint(trained_run_directory).metadata.class_names)

    variables = run_onnx_snippet(name)
    model = load(trained_run_directory)
    if name == "smnet":
        assert_same_map(variables["build_map"], model, sequence)
        return
    if name == "esr":
        actual = variables["counts"]
        expected = model(torch.from_numpy(variables["windows"]), every_step=True)[0][:, -1]
    elif name == "minkowski":
        actual = variables["logits"]
        expected = model(*(torch.from_numpy(variables[key]) for key in ("coords", "feats", "colors")))
    else:
        actual = variables["logits"]
        expected = model(**{key: torch.from_numpy(array) for key, array in variables["inputs"].items()})
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_onnx_vit_accepts_any_size_and_incorrect_graph_is_not_written(tmp_path, monkeypatch):
    import onnxruntime

    from segwright.models.imagenet_s import position_embedding
    from segwright.models.imagenet_s.config import SegmenterConfig
    from segwright.models.imagenet_s.registry import MODELS

    torch.manual_seed(0)
    config = SegmenterConfig(backbone="test_vit")
    model = MODELS[config.architecture].build_model(config, ModelIO(in_channels=3, num_classes=3)).eval()
    for parameter in (model.head.weight, model.backbone.pos_embed):
        torch.nn.init.normal_(parameter)
    weights = tmp_path / "vit.safetensors"
    write_checkpoint(Checkpoint(ModelMetadata("imagenet_s", config.model_dump()), model.state_dict()), weights)
    invoke_cli("export", weights, tmp_path / "vit.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "vit.onnx")
    for size in [(160, 160), (160, 170), (16, 500), (333, 47)]:  # the first is the size of the position embedding
        images = torch.randint(256, (1, 3, *size), dtype=torch.uint8)
        (logits,) = session.run(None, {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model(images).detach(), atol=1e-3, rtol=0)

    resize = position_embedding._resize_with_symbolic_size
    monkeypatch.setattr(position_embedding, "_resize_with_symbolic_size", lambda *args: 1.1 * resize(*args))
    assert "differs from PyTorch" in invoke_cli("export", weights, tmp_path / "incorrect.onnx", status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["vit.onnx", "vit.safetensors"]
