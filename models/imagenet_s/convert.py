"""Convert the fine-tuned checkpoints of the ImageNet-S authors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.errors import wrap_read_errors
from segwright.models.imagenet_s.config import RFMode, SegmenterConfig
from segwright.models.imagenet_s.receptive_field import MAX_BRANCHES
from segwright.models.pretrained import rename_keys

VIT_SMALL_WIDTH = 384
RESNET18_WIDTH = 512
CONVNEXT_KERNEL_SIZE = 7
DEFAULT_SUB_PIXELS = 4

_KEY_REPLACEMENTS = {
    r"^module\.": "",
    r"^(?!head\.|seg_)": "backbone.",
    r"^backbone\.fc_norm\.": "backbone.norm.",
    r"^seg_norm\.": "norm.",
    r"^seg_head\.fc\.": "head.",
}


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint for the `contents` of the file `path`, or None if it is not one of the authors'."""
    upstream_state = contents.get("model", contents)
    if not isinstance(upstream_state, Mapping):
        return None
    if not all(isinstance(tensor, Tensor) for tensor in upstream_state.values()):
        return None
    state_dict = rename_keys({str(name): tensor for name, tensor in upstream_state.items()}, _KEY_REPLACEMENTS)
    if "head.weight" not in state_dict or state_dict["head.weight"].ndim != 4:  # an image classifier's has two axes
        return None
    state_dict["head.weight"] = state_dict["head.weight"].flatten(1)
    num_features = state_dict["head.weight"].shape[1]
    arguments = getattr(contents.get("args"), "__dict__", {})  # the training script's command line, if it was saved

    settings: dict[str, Any] = {"pretrained": False}
    assumed_settings = {}
    if any(name.startswith("backbone.blocks.") for name in state_dict):
        settings["backbone"] = "vit_small_patch16_224" if num_features == VIT_SMALL_WIDTH else "vit_base_patch16_224"
    elif any(name.startswith("backbone.layer1.") for name in state_dict):
        settings["backbone"] = "resnet18" if num_features == RESNET18_WIDTH else "resnet50"
        settings["output_stride"] = 16 if "_d16" in str(arguments.get("model", path.name)) else 32
        if "model" not in arguments:
            assumed_settings["model.output_stride"] = settings["output_stride"]
    elif any(name.startswith("backbone.stages.") for name in state_dict):
        settings["backbone"] = "convnext_tiny"
        settings["sub_pixels"] = arguments.get("patch_size", DEFAULT_SUB_PIXELS)
        if "patch_size" not in arguments:
            assumed_settings["model.sub_pixels"] = DEFAULT_SUB_PIXELS
        with wrap_read_errors(path, "an RF-ConvNeXt", KeyError, RuntimeError):
            settings["rf_mode"] = _convert_rf_buffers(state_dict)
    else:
        return None
    model_config = SegmenterConfig().apply_overrides(settings, path).model_dump(mode="json")
    return Checkpoint(
        ModelMetadata("imagenet_s", model_config, assumed_settings=assumed_settings), state_dict, path=path
    )


def _convert_rf_buffers(state_dict: dict[str, Tensor]) -> RFMode | None:
    """Replace the four search buffers of each RF layer by its `_extra_state`, in place. Return the mode they imply."""
    mode: RFMode | None = None
    layer_names = [name.removesuffix(".rates") for name in state_dict if name.endswith(".conv_dw.rates")]
    for layer_name in layer_names:
        dilations = state_dict.pop(f"{layer_name}.rates").long()
        branch_count = int(state_dict.pop(f"{layer_name}.num_rates"))
        has_valid_size = dilations.shape == (MAX_BRANCHES, 2) and 1 <= branch_count <= MAX_BRANCHES
        if not has_valid_size or dilations[:branch_count].min() < 1:
            raise ValueError(f"{layer_name}.rates does not hold 1 to {MAX_BRANCHES} pairs of positive dilations")
        is_active = torch.arange(MAX_BRANCHES)[:, None] < branch_count
        state_dict[f"{layer_name}._extra_state"] = torch.where(is_active, dilations, 0)
        del state_dict[f"{layer_name}.counter"]
        if state_dict.pop(f"{layer_name}.current_search_step") > 0:
            mode = "search"
        elif branch_count > 1:
            mode = "multiple"
        elif state_dict[f"{layer_name}.weight"].shape[-1] > CONVNEXT_KERNEL_SIZE:
            mode = "merge"
        else:
            mode = "single"
    return mode
