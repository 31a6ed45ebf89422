"""The settings of Point Transformer V3 that depend on the recipe and on `train.init`."""

from segwright.common.errors import UserError
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.minkowski import MinkowskiConfig
from segwright.train.recipes.minkowski_ptv3 import (
    DECODER_RECIPES,
    ENCODER_OPTIMIZER,
    ENCODER_RECIPES,
    FINETUNE_RECIPES,
    Overrides,
    create_optimizer_settings,
)

_CUSTOM_DATA_RECIPES = ("demo", "finetune", *FINETUNE_RECIPES)
# The published networks take hours on a CPU, and have too many parameters for a few clouds.
_SMALL_NETWORK = {
    "model.encoder_depths": (1, 1, 1, 2, 1),
    "model.decoder_depths": (1, 1, 1, 1),
    "model.patch_size": 128,
    "model.drop_path": 0,
}
_SCRATCH_SETTINGS = create_optimizer_settings(0.006, 0.05) | {
    "optimizer.block_scale": 0.5,
    "optimizer.clip": 3,
}
_SCRATCH_INPUTS = {"data.sampling": "point", "data.fields": "auto", "data.geometry": True}
# The feature `xyz` is relative to the center of a crop or a tile, so both must have similar sizes.
_XYZ_SETTINGS = {"data.augment.least_share": 0.25, "data.tile": 40_000}


def adapt_ptv3_settings(config: MinkowskiConfig, setup: RunSetup) -> MinkowskiConfig:
    """Return the settings of a new run of Point Transformer V3, and `config` itself for any other run."""
    if setup.is_resuming:
        return config
    model_config: object = config.model
    checkpoint = setup.initial_checkpoint
    stored_model = checkpoint.metadata.model_config if checkpoint else {}
    if setup.recipe_name in ENCODER_RECIPES and stored_model.get("architecture") != "ptv3":
        raise UserError(
            f"The recipe {setup.recipe_name} needs a pretrained Point Transformer V3, as in train.init=sonata.pth."
        )
    if not isinstance(model_config, PointTransformerConfig):
        return config
    settings: Overrides = {}
    if checkpoint and setup.recipe_name in config.inheriting_recipes:
        is_encoder = not checkpoint.state_dict.keys() & {"seg_head.weight"}
        needs_decoder = setup.recipe_name in DECODER_RECIPES or (setup.recipe_name == "finetune" and is_encoder)
        settings["model.decoder"] = needs_decoder or stored_model.get("decoder", True)
    if setup.recipe_name in _CUSTOM_DATA_RECIPES:
        settings |= ENCODER_OPTIMIZER if checkpoint else _get_scratch_settings(config, model_config, setup)
        if "xyz" in config.data.features or model_config.family == "utonia":
            settings |= _XYZ_SETTINGS
    return setup.apply_inferred_settings(config, settings)


def _get_scratch_settings(config: MinkowskiConfig, model_config: PointTransformerConfig, setup: RunSetup) -> Overrides:
    settings = dict(_SCRATCH_SETTINGS)
    if "data.sampling" not in setup.explicit_settings or config.data.sampling == "point":
        settings |= _SCRATCH_INPUTS
    if {"model.variant", "model.encoder_channels"}.isdisjoint(setup.explicit_settings):
        settings |= _SMALL_NETWORK
    if model_config.family == "utonia":  # its rotary embedding reads the first three channels
        settings |= {"data.features": "xyz,colour", "data.xyz_per_voxel": 0.01}
    return settings
