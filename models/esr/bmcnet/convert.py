"""Convert weights of the upstream BMCNet code: a bare state dict that repeats each tied tensor under several keys."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.esr.bmcnet.config import BMCNetConfig

# The file stores no settings. On real recordings, the published weights are best with a quarter of the events that
# they were trained with, and overlap gains nothing. In dense regions, they are less accurate than interpolation.
DATA_SETTINGS = {"density": 0.14, "overlap": 0, "fallback_density": 2}
_ROUND_PATTERN = re.compile(r"^neuro\.para_reschunk\.(\d+)\.")
_TIED_PREFIXES = {"conv_f2.": "conv_f1.", "block.conv2.": "block.conv1.", "block.convf2.": "block.convf1."}


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint in `contents` if it is an upstream state dict, and otherwise None."""
    if "neuro.conv_o.weight" not in contents:
        return None
    if "neuro.conv_f1.weight" not in contents:
        raise UserError(
            f"{path}: has no neuro.conv_f1.weight, so it is not BMCNet-plain. The full BMCNet is not supported."
            " Use BMCNet_plain_nfs_x4.pth."
        )
    with wrap_read_errors(path, "BMCNet's weights", AttributeError, TypeError, ValueError):
        state_dict = _merge_tied_tensors(contents)
        sub_pixel_channels, branch_channels = state_dict["conv_o.weight"].shape[:2]
    round_indices = {match[1] for key in contents if (match := _ROUND_PATTERN.match(key))}
    settings = {"channels": branch_channels // 2, "rounds": len(round_indices), "flip_rows": True}
    config = BMCNetConfig().apply_overrides(settings, path)
    preprocessing = {"scale": math.isqrt(sub_pixel_channels // 2)} | DATA_SETTINGS
    return Checkpoint(ModelMetadata("esr", config.model_dump(), preprocessing), state_dict, path=path)


def convert_key(upstream_key: str) -> str:
    """Return the state-dict key of an upstream key. The keys of a tied tensor have the same result."""
    key = _ROUND_PATTERN.sub("block.", upstream_key).removeprefix("neuro.")
    for alias, prefix in _TIED_PREFIXES.items():
        if key.startswith(alias):
            return prefix + key.removeprefix(alias)
    return key


def _merge_tied_tensors(contents: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state_dict: dict[str, Tensor] = {}
    for key, tensor in contents.items():
        first_tensor = state_dict.setdefault(convert_key(key), tensor)
        if not first_tensor.nan_to_num().equal(tensor.nan_to_num()):
            raise ValueError(f"{key} differs from the tensor that BMCNet-plain ties it to")
    return state_dict
