import pytest
import torch

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.data.smnet.synthetic import CLASS_NAMES
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.registry import build_semantic_mapnet
from segwright.models.spec import ModelIO


@pytest.fixture(scope="session")
def color_weights(tmp_path_factory):
    """The weights file of an untrained model with the color encoder and cells of 8 cm."""
    torch.manual_seed(0)
    config = SemanticMapNetConfig().apply_overrides({"encoder.name": "colour", "cell": 0.08, "memory_size": 8})
    model = build_semantic_mapnet(config, ModelIO(4, len(CLASS_NAMES)))
    for parameter in model.rnn.parameters():
        torch.nn.init.normal_(parameter)
    path = tmp_path_factory.mktemp("weights") / "color.safetensors"
    metadata = ModelMetadata("smnet", config.get_stored_settings(), class_names=CLASS_NAMES)
    write_checkpoint(Checkpoint(metadata, model.state_dict()), path)
    return path
