"""The architectures for event super-resolution, by `model.architecture`."""

from dataclasses import replace

from segwright.common.checkpoint import Checkpoint
from segwright.models.esr import convert as esr_convert
from segwright.models.esr.base import EventModel, EventModelConfig
from segwright.models.esr.bmcnet import convert as bmcnet_convert
from segwright.models.esr.bmcnet.config import BMCNetConfig
from segwright.models.esr.bmcnet.network import BMCNet
from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.network import ESR
from segwright.models.esr.residual import ResidualConfig, ResidualNetwork
from segwright.models.spec import ModelIO, ModelSpec, ModelTable, get_default_model_io

DEFAULT_SCALE = 2  # of a file that stores no `data.scale`


def build_esr(config: ESRModelConfig, _model_io: ModelIO) -> ESR:
    """Return the network. `config.inch` determines its input and output channels."""
    return ESR(config)


def build_bmcnet(config: BMCNetConfig, model_io: ModelIO) -> BMCNet:
    """Return the network for `model_io.scale`."""
    return BMCNet(config, model_io.scale)


def build_residual(config: ResidualConfig, model_io: ModelIO) -> ResidualNetwork:
    """Return the network for `model_io.scale`."""
    return ResidualNetwork(config, model_io.scale)


def infer_model_io(config: EventModelConfig, checkpoint: Checkpoint) -> ModelIO:
    """Return the `ModelIO` of `checkpoint`, with the scale that it was trained for."""
    scale = checkpoint.metadata.preprocessing.get("scale", DEFAULT_SCALE)
    return replace(get_default_model_io(config, checkpoint), scale=scale)


MODELS: ModelTable = {
    "esr": ModelSpec(ESRModelConfig, build_esr, infer_model_io, esr_convert.convert_upstream_checkpoint),
    "bmcnet": ModelSpec(BMCNetConfig, build_bmcnet, infer_model_io, bmcnet_convert.convert_upstream_checkpoint),
    "residual": ModelSpec(ResidualConfig, build_residual, infer_model_io),
}


def create_model(config: EventModelConfig, scale: int) -> EventModel:
    """Return the model of `config.architecture` for `scale`, with random weights."""
    model_io = ModelIO(config.channel_count, config.channel_count, scale=scale)
    model = MODELS[config.architecture].build_model(config, model_io)
    assert isinstance(model, EventModel)
    return model
