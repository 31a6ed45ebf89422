"""The architectures that `model.architecture` selects for top-down mapping."""

from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.convert import convert_upstream_checkpoint, get_in_channels
from segwright.models.smnet.encoders import (
    FrameEncoder,
    extract_encoder_state_dict,
    load_pretrained_encoder,
    replace_encoder_state_dict,
)
from segwright.models.smnet.semantic_mapnet import SemanticMapNet
from segwright.models.spec import ModelIO, ModelSpec, ModelTable


def build_semantic_mapnet(config: SemanticMapNetConfig, model_io: ModelIO) -> SemanticMapNet:
    """Return a model with random weights.

    The frame encoder is frozen, so the model gets one only if it needs no weights or `model_io.state_dict` has them.
    """
    encoder_state_dict = extract_encoder_state_dict(model_io.state_dict, config.encoder)
    encoder = None if encoder_state_dict is None else FrameEncoder(config.encoder, encoder_state_dict)
    if encoder is not None and encoder.out_channels != model_io.in_channels:
        raise UserError(
            f"model.encoder.name={config.encoder.name} gives {encoder.out_channels} features per pixel, and the "
            f"model takes {model_io.in_channels}. Check the weights and the model.encoder.* settings."
        )
    return SemanticMapNet(config, model_io.in_channels, model_io.num_classes, encoder)


def infer_model_io(config: SemanticMapNetConfig, checkpoint: Checkpoint) -> ModelIO:
    """Return the sizes that `checkpoint` was trained with. The file `config.encoder.weights` replaces its encoder."""
    state_dict = checkpoint.state_dict
    if config.encoder.weights:
        state_dict = replace_encoder_state_dict(state_dict, load_pretrained_encoder(config.encoder))
    with wrap_read_errors(checkpoint.path, "a Semantic MapNet", KeyError, IndexError):
        return ModelIO(get_in_channels(state_dict), len(state_dict["decoder.obj_layer.3.bias"]), state_dict)


MODELS: ModelTable = {
    "smnet": ModelSpec(SemanticMapNetConfig, build_semantic_mapnet, infer_model_io, convert_upstream_checkpoint),
}
