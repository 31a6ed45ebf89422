"""Rebuild a run's settings from its checkpoint, and refuse to resume with anything that would alter the run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.config import Config, format_config_diff, read_yaml
from segwright.common.errors import UserError, format_list
from segwright.common.logging import log
from segwright.models.spec import ModelTable, apply_overrides_with_architecture
from segwright.train.engine.config import RunConfig

# These describe one start rather than the run, so a resumed run does not inherit them.
PER_START_SETTINGS = ("train.max_minutes", "train.accept_changed_data")


def restore_config[C: RunConfig](
    config_class: type[C], models: ModelTable, checkpoint: Checkpoint, run_directory: Path
) -> C:
    """Return the settings with which a run wrote `checkpoint`.

    No recipe takes part, so that a release may retune one. A setting that is newer than the checkpoint gets the default
    of `config_class`, which must therefore be the value that gives the behavior from before the setting existed.
    """
    assert checkpoint.training_state
    progress = checkpoint.training_state.progress
    stored = dict(progress["settings"])
    architecture = {name: value for name, value in stored.items() if name == "model.architecture"}
    defaults = apply_overrides_with_architecture(config_class(), architecture, models, checkpoint.path)
    if unknown_names := sorted(stored.keys() - defaults.flatten().keys()):
        raise UserError(
            f"{checkpoint.path}: has the settings {format_list(unknown_names)}, which this release does not know. "
            "Upgrade segwright to resume it."
        )
    mutable_settings = progress.get("mutable_settings") or _read_mutable_settings(defaults, progress, run_directory)
    inherited_names = defaults.get_resume_mutable_settings().keys() - PER_START_SETTINGS
    stored |= {name: value for name, value in mutable_settings.items() if name in inherited_names}
    return defaults.replace_values(stored, checkpoint.path)


def check_recipe(checkpoint: Checkpoint, recipe_name: str | None, run_directory: Path) -> None:
    """Raise `UserError` if the command names another recipe than the one that started the run."""
    assert checkpoint.training_state
    stored_name = checkpoint.training_state.progress.get("recipe")
    if recipe_name and stored_name and recipe_name != stored_name:
        refuse_resuming(run_directory, f"its recipe was {stored_name} and is now {recipe_name}")


def check_settings(stored: RunConfig, current: RunConfig, metadata: ModelMetadata, run_directory: Path) -> None:
    """Raise `UserError` if a setting that alters the run has changed.

    A setting that the run left to be inferred may be given the value that was inferred, which `metadata` has.
    A run of release 0.1.0 may be given a setting that a later guard requires.
    """
    stored_values = stored.flatten(exclude_resume_mutable=True)
    current_values = current.flatten(exclude_resume_mutable=True)
    for name, inferred_value in _get_metadata_values(metadata).items():
        if name in current_values and not stored_values.get(name) and current_values[name] == inferred_value:
            stored_values[name] = inferred_value
    for name in current.list_guard_settings(metadata, stored_values, current_values):
        log.warning(f"the run continues with {name}={current_values[name]}, which its earlier steps did not have.")
        del current_values[name]
    if diff := format_config_diff(stored_values, current_values):
        refuse_resuming(run_directory, diff)


def check_inferred_values(
    stored: ModelMetadata, current: ModelMetadata, config: RunConfig, run_directory: Path
) -> None:
    """Raise `UserError` if the data now gives other classes, or another value of an inferred setting."""
    if stored.class_names != current.class_names:
        cause = f"the class list was {list(stored.class_names)} and is now {list(current.class_names)}"
        refuse_resuming(run_directory, cause)
    stored_values = _get_metadata_values(stored)
    current_values = _get_metadata_values(current)
    for name in config.get_resume_mutable_settings():
        current_values.pop(name, None)
    for name in config.list_guard_settings(stored, stored_values, config.flatten()):
        current_values.pop(name, None)
    if diff := format_config_diff(stored_values, current_values):
        remedy = "Give the data that it started with, or state the earlier value"
        for name in config.list_guard_settings(stored, stored_values, current_values):
            remedy = config.guard_remedies.get(name, remedy)
        refuse_resuming(run_directory, f"{diff}, as inferred from the data", remedy)


def refuse_resuming(run_directory: Path, cause: str, remedy: str = "Revert that change") -> NoReturn:
    """Raise the `UserError` for a run that cannot continue."""
    raise UserError(
        f"{run_directory}: this run cannot continue, because {cause}. {remedy}, or start a new "
        "run in another --out (train.init loads these weights)."
    )


def _get_metadata_values(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the effective settings in `metadata` under their dotted names, as they are after being stored."""
    values = {f"model.{name}": value for name, value in metadata.model_config.items()}
    values["data.classes"] = metadata.class_names
    values |= {f"data.{name}": value for name, value in metadata.preprocessing.items()}
    return dict(json.loads(json.dumps(values)))


def _read_mutable_settings(defaults: Config, progress: Mapping[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return the settings that a checkpoint of release 0.1.0 does not hold, from the run's config.yaml."""
    config_path = run_directory / "config.yaml"
    if not config_path.exists():
        return {"train.steps": progress["total_steps"], "train.epochs": None}
    nested_values = read_yaml(config_path)
    values = {}
    for name in defaults.get_resume_mutable_settings():
        *section_names, key = name.split(".")
        section = nested_values
        for section_name in section_names:
            section = section.get(section_name) or {}
        if key in section:
            values[name] = section[key]
    return values
