"""Fixtures that BEVCar's tests share."""

import pytest
import torch

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.models.bevcar.registry import create_model
from segwright.train.recipes.bevcar import RECIPES
from support.rig import write_test_rig


@pytest.fixture(scope="session")
def weights_path(tmp_path_factory):
    """The demo's model with random weights, none of which is zero."""
    config = RECIPES["demo"]
    torch.manual_seed(0)
    model = create_model(config.model)
    state_dict = model.state_dict()
    for name, parameter in model.named_parameters():
        state_dict[name] = parameter.detach() + 0.05 * torch.randn_like(parameter)
    metadata = ModelMetadata("bevcar", config.model.model_dump(), config.data.get_preprocessing(), model.classes)
    path = tmp_path_factory.mktemp("weights") / "demo.safetensors"
    write_checkpoint(Checkpoint(metadata, state_dict), path)
    return path


@pytest.fixture
def rig_root(tmp_path):
    root = tmp_path / "my rig é"
    write_test_rig(root)
    return root
