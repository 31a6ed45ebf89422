"""Select the trainable parameters of a `Segmenter`, and scale their learning rates by depth."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import nn

from segwright.common.config import Config
from segwright.common.state_dict import has_module_prefix
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.receptive_field import get_rf_layers

DecayFactor = Annotated[float, Field(gt=0, le=1)]
_HEAD_MODULES = ("head", "norm")
_EMBEDDING_NAMES = ("cls_token", "reg_token", "dist_token", "pos_embed")


class ParameterGroupConfig(Config):
    """The `optimizer.*` settings that differ between parameters."""

    weight_decay: NonNegativeFloat = 0.05
    """The weight decay of all parameters except biases, norms and embeddings."""
    layer_decay: DecayFactor = 1
    """The ratio of each layer's learning rate to that of the next layer."""
    backbone_scale: PositiveFloat = 1
    """An additional factor on the learning rate of the backbone."""
    trained_layers: NonNegativeInt | None = None
    """The number of final backbone layers to train. `null` means the whole backbone."""
    rf_layer_decay: DecayFactor = 0.9
    """Replaces `layer_decay` for RF branch weights, and for RF layers that were enlarged."""
    rf_scale: PositiveFloat = 10
    """Replaces `backbone_scale` for RF branch weights, and for RF layers that were enlarged."""


def create_parameter_groups(
    model: nn.Module, layers: Sequence[nn.Module], model_config: SegmenterConfig, config: ParameterGroupConfig
) -> list[dict[str, Any]]:
    """Group the parameters by learning rate and weight decay, and freeze those that are not trained.

    Args:
        model: A `Segmenter`.
        layers: Its backbone layers, at the depths from 1 up. The other backbone parameters have depth 0.
        model_config: With `rf_mode=merge`, only the head and the enlarged RF layers are trained.
        config: The scaling factors.

    Returns:
        Groups with the keys `params`, `lr_scale`, `weight_decay` and `is_hidden_matrix`, which is for Muon.
    """
    rf_mode = model_config.rf_mode
    depths = {}
    for depth, layer in enumerate(layers, 1):
        depths.update(dict.fromkeys(layer.parameters(), depth))
    head_depth = len(layers) + 1
    min_trained_depth = 0 if config.trained_layers is None else head_depth - config.trained_layers

    # A decoder trains the backbone's final norm only with its last layer, so that `trained_layers=0` freezes it all.
    trains_final_norm = model_config.head == "linear" or config.trained_layers != 0
    head_modules = (*_HEAD_MODULES, "backbone.norm") if trains_final_norm else _HEAD_MODULES
    hidden_matrices = {layer.weight for layer in model.get_submodule("head").modules() if isinstance(layer, nn.Conv2d)}

    rf_parameters: set[nn.Parameter] = set()
    for rf_layer in get_rf_layers(model):
        rf_layer.sample_weights.requires_grad_(len(rf_layer.dilations) > 1)
        rf_parameters.add(rf_layer.sample_weights)
        if rf_mode and rf_layer.has_enlarged_receptive_field(rf_mode):
            rf_parameters.update(rf_layer.parameters())

    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        lr_scale = 1.0
        if not has_module_prefix(name, head_modules):
            depth = depths.get(parameter, 0)
            if depth < min_trained_depth or (rf_mode == "merge" and parameter not in rf_parameters):
                parameter.requires_grad_(False)
            if parameter in rf_parameters:
                lr_scale = config.rf_scale * config.rf_layer_decay ** (head_depth - depth)
            else:
                lr_scale = config.backbone_scale * config.layer_decay ** (head_depth - depth)
        if parameter.requires_grad:
            has_weight_decay = parameter.ndim > 1 and not name.endswith(_EMBEDDING_NAMES)
            weight_decay = config.weight_decay if has_weight_decay else 0.0
            groups[lr_scale, weight_decay, parameter in hidden_matrices].append(parameter)
    return [
        {"params": parameters, "lr_scale": lr_scale, "weight_decay": weight_decay, "is_hidden_matrix": is_hidden}
        for (lr_scale, weight_decay, is_hidden), parameters in groups.items()
    ]
