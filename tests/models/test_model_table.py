"""Every row of every task's `MODELS` table: forward, backward, saving and loading, and ONNX export."""

import pickle
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from segwright import load_predictor, models
from segwright.common.checkpoint import write_checkpoint
from segwright.common.errors import UserError
from segwright.evaluate.tasks import TASKS
from segwright.models.spec import apply_overrides_with_architecture
from support.commands import invoke_cli

ROWS = [(task_name, architecture) for task_name in TASKS for architecture in models.get_model_table(task_name)]
# What an architecture needs besides the settings of its task's demo
OVERRIDES = {"simple_bev": {"model.radar": "grid", "model.multi_scale": False}}


@pytest.fixture(params=ROWS, ids="-".join)
def model_and_weights(request, demo_artifacts, tmp_path):
    """A model with random weights at the size of its task's demo, and the file that holds them."""
    task_name, architecture = request.param
    table = models.get_model_table(task_name)
    checkpoint = models.read_checkpoint(demo_artifacts.get_run_directory(task_name))
    recipe = import_module(f"segwright.train.recipes.{task_name}").RECIPES["demo"]
    overrides = {"model.architecture": architecture} | OVERRIDES.get(architecture, {})
    recipe = recipe.apply_overrides({"model": checkpoint.metadata.model_config})
    config = apply_overrides_with_architecture(recipe, overrides, table).model
    spec = table[architecture]
    assert isinstance(config, spec.config_class)

    torch.manual_seed(0)
    # A point cloud model reads its sizes from its own tensors, and the demo's are a U-Net's.
    stored_spec = table["minkowski_unet"] if task_name == "minkowski" else spec
    model = spec.build_model(config, stored_spec.infer_model_io(config, checkpoint))
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # a layer that starts at 0 would hide those before it
    checkpoint = checkpoint.replace_metadata(model_config=config.model_dump(mode="json"))
    write_checkpoint(replace(checkpoint, state_dict=model.state_dict()), tmp_path / "model.safetensors")
    return model.eval(), tmp_path / "model.safetensors"


def compute_output(model, seed):
    output = model(**model.create_example_inputs(seed))
    return output if isinstance(output, torch.Tensor) else output[0]  # a recurrent model also returns its state


@torch.no_grad()
def test_a_loaded_model_gives_the_outputs_of_the_saved_one(model_and_weights):
    model, path = model_and_weights
    expected = compute_output(model, seed=0)
    assert expected.isfinite().all()
    assert not torch.equal(compute_output(model, seed=1), expected)

    predictor = pickle.loads(pickle.dumps(load_predictor(path, device="cpu")))  # as when sent to another process
    for loaded_model in (models.load(path), predictor.model):
        assert type(loaded_model) is type(model)
        torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(compute_output(loaded_model, seed=0), expected, rtol=1e-4, atol=1e-4)


def test_every_trained_parameter_gets_a_gradient(model_and_weights):
    model, _ = model_and_weights
    compute_output(model.train(), seed=0).square().mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert gradients
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    assert model.get_class_axes().keys() <= model.state_dict().keys()


@pytest.mark.exhaustive
def test_onnx_export_passes_its_verification(model_and_weights, tmp_path):
    _, path = model_and_weights
    assert "of PyTorch" in invoke_cli("export", path, tmp_path / "model.onnx")
    assert list(tmp_path.glob("model*.onnx"))


@pytest.mark.parametrize("task_name", TASKS)
def test_an_unknown_architecture_is_named_with_the_valid_ones(task_name, demo_artifacts):
    with pytest.raises(UserError, match=f"model.architecture=zzz .* {next(iter(models.get_model_table(task_name)))}"):
        load_predictor(demo_artifacts.get_run_directory(task_name), model={"architecture": "zzz"})


@pytest.mark.parametrize("task_name", ["imagenet_s", "smnet"])
def test_export_invents_no_class_names(task_name, demo_artifacts, tmp_path):
    checkpoint = models.read_checkpoint(demo_artifacts.get_run_directory(task_name))
    preprocessing = {key: value for key, value in checkpoint.metadata.preprocessing.items() if key != "classes"}
    write_checkpoint(
        checkpoint.replace_metadata(class_names=(), preprocessing=preprocessing), tmp_path / "a.safetensors"
    )
    invoke_cli("export", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert models.read_checkpoint(tmp_path / "b.safetensors").metadata.class_names == ()
