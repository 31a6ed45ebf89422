"""The network, inputs and length of a new run on a user's own point clouds."""

import math

from segwright.data.minkowski.config import DatasetInfo
from segwright.data.minkowski.fields import AUTO, INFERRED_FIELD_LIMIT
from segwright.evaluate.minkowski.defaults import defaults_to_point_mlp, get_point_mlp_split_settings
from segwright.models.minkowski.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.minkowski import POINT_MLP_SETTINGS, MinkowskiConfig

# The length of a point MLP's run grows with the square root of the labeled points. Longer runs overfit a small survey.
STEPS_PER_ROOT_POINT = 3
MIN_STEPS = 400
MAX_STEPS = 2500


def select_network(config: MinkowskiConfig, setup: RunSetup) -> MinkowskiConfig:
    """Return the settings of a new run, with the network and the inputs of `finetune` if the command names none."""
    if setup.is_resuming:
        return config
    is_finetune = setup.recipe_name == "finetune"
    if is_finetune and defaults_to_point_mlp(config.data, setup.explicit_settings):
        config = apply_overrides_with_architecture(config, {"model.architecture": "point_mlp"}, MODELS)
    architecture: str = config.model.architecture
    if architecture == "point_mlp":
        settings = POINT_MLP_SETTINGS | _infer_batch_size(config, setup) | get_point_mlp_split_settings(config.data)
        if "optimizer.name" in setup.explicit_settings and config.optimizer.name != "adamw":
            del settings["optimizer.weight_decay"]  # it is too large to be added to the gradient
        return setup.apply_inferred_settings(config, settings)
    if is_finetune and architecture == "minkowski_unet" and not config.train.init:
        return setup.apply_inferred_settings(config, {"data.fields": [AUTO]})
    return config


def _infer_batch_size(config: MinkowskiConfig, setup: RunSetup) -> dict[str, int]:
    """The recipe's batch gives the same steps on 1, 2 and 4 processes. It grows to a multiple of any other count."""
    micro_batch = config.train.micro_batch if "train.micro_batch" in setup.explicit_settings else 1
    round_size = micro_batch * setup.accelerator.num_processes
    return {"train.micro_batch": 1, "train.batch_size": math.ceil(config.train.batch_size / round_size) * round_size}


def infer_field_limit(config: MinkowskiConfig, setup: RunSetup) -> MinkowskiConfig:
    """Return `config` with a lower `data.field_limit` if it is a new run that infers the scaling of its fields."""
    if setup.is_resuming or config.data.has_resolved_fields:
        return config
    return setup.apply_inferred_settings(config, {"data.field_limit": INFERRED_FIELD_LIMIT})


def store_inferred_inputs(config: MinkowskiConfig, setup: RunSetup, info: DatasetInfo) -> MinkowskiConfig:
    """Return `config` with the fields of `info`, so that a resumed run keeps them even after its files are repaired."""
    if setup.is_resuming or not config.data.fields:
        return config
    settings: dict[str, object] = {"data.features": list(info.features), "data.fields": list(info.fields)}
    settings |= {f"data.field_scaling.{name}": list(pair) for name, pair in info.fields.items()}
    return setup.apply_inferred_settings(config, settings)


def infer_point_mlp_length(config: MinkowskiConfig, setup: RunSetup, labeled_count: int) -> MinkowskiConfig:
    """Return `config` with the step count for `labeled_count` training points, unless the run has a length."""
    if setup.is_resuming:
        return config
    steps = round(STEPS_PER_ROOT_POINT * math.sqrt(labeled_count) / 50) * 50
    return setup.apply_inferred_settings(config, {"train.steps": min(max(steps, MIN_STEPS), MAX_STEPS)})
