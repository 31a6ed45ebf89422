"""Initialization of the image backbone from a pretrained DINOv2 or ResNet."""

from torch import nn

from segwright.common.errors import UserError
from segwright.common.state_dict import has_module_prefix, load_state_dict_checked
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.pretrained import get_batch_counters, read_backbone

PRETRAINED_BACKBONES = {
    "dinov2_base": "timm/vit_base_patch14_dinov2.lvd142m",
    "dinov2_small": "timm/vit_small_patch14_dinov2.lvd142m",
    "resnet101": "timm/resnet101.tv_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
}
_UNUSED_MODULES = ("mask_token", "layer4", "fc", "head")


def initialize_backbone(backbone: nn.Module, config: BevModelConfig) -> None:
    """Load `config.pretrained` if it is set. Raise `UserError` if a frozen ViT would keep its random weights."""
    if config.pretrained:
        load_pretrained_backbone(backbone, config.pretrained)
    elif config.is_dinov2 and config.freeze_vit:
        raise UserError(
            "model.freeze_vit=true would freeze the ViT at random weights. Set model.pretrained, for example to "
            f"facebook/{config.encoder.replace('_', '-')}, or set model.freeze_vit=false."
        )


def load_pretrained_backbone(backbone: nn.Module, source: str) -> None:
    """Load a file, a directory or a model on the Hugging Face hub, without the layers that BEVCar lacks."""
    path, state_dict = read_backbone(source)
    state_dict = {name: tensor for name, tensor in state_dict.items() if not has_module_prefix(name, _UNUSED_MODULES)}
    load_state_dict_checked(backbone, get_batch_counters(backbone.state_dict()) | state_dict, path)
