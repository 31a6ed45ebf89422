"""Resolve a run's settings from its recipe or checkpoint, `train.init`, a YAML file and the command line."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.config import flatten_dict
from segwright.common.state_dict import has_module_prefix
from segwright.models.spec import ModelTable, apply_overrides_with_architecture
from segwright.train.engine.config import RunConfig, clear_other_length

type Layer = tuple[dict[str, Any], str]  # overrides, and their source


def list_implied_layers[C: RunConfig](
    base: C,
    defaults: C,
    recipe_name: str | None,
    layers: list[Layer],
    table: ModelTable,
    read_initial_weights: Callable[[Path], Checkpoint],
) -> list[Layer]:
    """Return what a new run applies before `layers`: inherited settings, or the architecture that their keys imply.

    Args:
        base: The recipe, or `defaults` without one.
        defaults: The defaults of the task's settings class.
        recipe_name: The name of `base`, if any.
        layers: The user's overrides.
        table: The task's architectures.
        read_initial_weights: Reads `train.init`.
    """
    # The other settings may be valid only for the model and the preprocessing that `train.init` has.
    config = apply_layers(base, _select_settings(layers, ["train.init"]), table)
    if recipe_name in config.inheriting_recipes and config.train.init:
        inherited = _get_inherited_settings(defaults, read_initial_weights(config.train.init).metadata)
        return [(inherited, str(config.train.init))]
    if "model.architecture" not in list_setting_names(layers) and _has_settings_only_of(defaults, config, layers):
        return [({"model.architecture": next(iter(table))}, "settings")]
    return []


def list_setting_names(layers: list[Layer]) -> set[str]:
    """Return the dotted names that `layers` set."""
    return {name for overrides, _ in layers for name in flatten_dict(overrides)}


def apply_layers[C: RunConfig](config: C, layers: list[Layer], table: ModelTable) -> C:
    """Apply pairs of overrides and their source in order."""
    for overrides, source in layers:
        config = apply_overrides_with_architecture(config, clear_other_length(overrides), table, source)
    return config


def _get_inherited_settings(config: RunConfig, metadata: ModelMetadata) -> dict[str, Any]:
    """Return the settings that the recipe `finetune` takes from `metadata`, which is that of `train.init`.

    `config` has the defaults of the task's settings class, since a recipe may select another architecture.
    """
    stored = {"model": metadata.model_config, "data": metadata.preprocessing}
    # Weights that are older than a model setting were trained with its default, which the recipe may not have.
    defaults = {name: value for name, value in config.flatten().items() if name.startswith("model.")}
    return {name: defaults[name] for name in config.inherited_settings if name in defaults} | {
        name: value
        for name, value in flatten_dict(stored).items()
        if has_module_prefix(name, config.inherited_settings)
        and not has_module_prefix(name, config.non_inherited_settings)
    }


def _has_settings_only_of(defaults: RunConfig, config: RunConfig, layers: list[Layer]) -> bool:
    """Return whether `layers` set a key of the architecture in `defaults` that the one in `config` lacks."""
    return bool(list_setting_names(layers) & (defaults.flatten().keys() - config.flatten().keys()))


def _select_settings(layers: list[Layer], prefixes: Collection[str]) -> list[Layer]:
    return [
        ({name: value for name, value in flatten_dict(overrides).items() if has_module_prefix(name, prefixes)}, source)
        for overrides, source in layers
    ]
