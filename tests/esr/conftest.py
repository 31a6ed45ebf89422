import pytest
import torch

from segwright.common import checkpoint
from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.initialization import init_identity_weights
from segwright.models.esr.network import ESR
from support.events import write_checkpoint


@pytest.fixture(scope="session")
def upstream_checkpoint(tmp_path_factory):
    """An upstream checkpoint of the published size."""
    return write_checkpoint("esr", tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="session")
def blur_weights(tmp_path_factory):
    """Untrained weights whose output is the blurred input, multiplied by four."""
    torch.manual_seed(0)
    model = ESR(ESRModelConfig(basech=2))
    init_identity_weights(model, 2)
    model.tail.conv2d.weight.data[:, 2:] = 0
    path = tmp_path_factory.mktemp("weights") / "blur.safetensors"
    metadata = checkpoint.ModelMetadata("esr", model.config.model_dump(), {"density": 0.5})
    checkpoint.write_checkpoint(checkpoint.Checkpoint(metadata, model.state_dict()), path)
    return path
