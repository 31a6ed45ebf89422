"""The choices of the recipe `finetune` that `segwright check` repeats."""

from collections.abc import Iterable

from segwright.common.state_dict import has_module_prefix
from segwright.data.minkowski.config import DataConfig

STRIP_FRACTION = 0.1  # of a single file; the strip selects no checkpoint, and a wider one takes whole objects away

# A command with one of these settings expects the U-Net.
_UNET_SETTINGS = (
    *("model", "train.init", "train.freeze", "data.thin", "data.sampling"),
    *(f"data.augment.{name}" for name in ("elastic", "crop", "most_points", "least_share", "voxel_limit")),
)


def defaults_to_point_mlp(config: DataConfig, explicit_settings: Iterable[str]) -> bool:
    """Return whether `finetune` selects `point_mlp` for a command with the dotted names `explicit_settings`."""
    expects_unet = any(has_module_prefix(name, _UNET_SETTINGS) for name in explicit_settings)
    return not expects_unet and "position" not in config.features


def get_point_mlp_split_settings(config: DataConfig) -> dict[str, float]:
    """Return the split settings that a new `point_mlp` run has unless the command sets them."""
    return {"data.val_share": STRIP_FRACTION} if config.root and config.root.expanduser().is_file() else {}
