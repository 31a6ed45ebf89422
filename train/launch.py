"""The command line that every training script shares."""

import shlex
import sys
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from accelerate import Accelerator

from segwright import models
from segwright.common.command_line import CommandLine, freeze_imported_objects
from segwright.common.config import flatten_dict, parse_assignments, read_yaml
from segwright.common.distributed import run_distributed_command
from segwright.common.errors import UserError, format_suggestion
from segwright.common.launcher import find_launcher
from segwright.common.logging import log, show_result
from segwright.common.watchdog import StopRequest, StopRequested
from segwright.data.partial_inputs import allow_partial_inputs
from segwright.evaluate.model_loading import read_task_checkpoint
from segwright.evaluate.report.result_directory import write_run_overview
from segwright.evaluate.result import EvaluationResult
from segwright.train.engine.config import RunConfig
from segwright.train.engine.config_layers import apply_layers, list_implied_layers, list_setting_names
from segwright.train.engine.resume import check_recipe, check_settings, restore_config
from segwright.train.engine.setup import RunSetup, open_run

DEFAULT_RECIPE = "demo"

# Takes a YAML file's flattened contents and its path. Returns the equivalent overrides if it is in the authors' format,
# and otherwise the same contents.
type UpstreamConverter = Callable[[dict[str, Any], Path], dict[str, Any]]


class _Command(NamedTuple):
    task: str
    recipe: str | None  # a recipe's name or the path of a YAML file
    assignments: list[str]
    data_root: Path | None
    output_directory: Path


def launch[C: RunConfig](
    task: str,
    recipes: Mapping[str, C],
    train: Callable[[C, RunSetup], EvaluationResult],
    convert_upstream_config: UpstreamConverter | None = None,
) -> None:
    """Parse the command line, call `train` on every rank, and show the result that it returns.

    Args:
        task: The task's name.
        recipes: The named configurations. "demo" is the default, and "finetune" inherits from `train.init`.
        train: The script's training function.
        convert_upstream_config: Lets the script take the authors' YAML files.
    """
    app = CommandLine()

    @app.command(help=f"Train {task}. The same command resumes. Recipes: {', '.join(recipes)}.")
    def main(
        arguments: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE|FILE.yaml] [key=value]...")] = None,
        data: Annotated[Path | None, typer.Option(help="The data set's directory.")] = None,
        out: Annotated[Path | None, typer.Option(help=f"Default: runs/{task}/RECIPE.")] = None,
    ) -> None:
        command = _parse_command(task, list(arguments or []), data, out)
        stop_request = StopRequest()
        freeze_imported_objects()
        with run_distributed_command(stop_request) as accelerator:
            config, setup = _set_up_run(command, recipes, convert_upstream_config, accelerator, stop_request)
            try:
                with allow_partial_inputs(is_enabled=setup.is_resuming):
                    result = train(config, setup)
            except StopRequested:
                log.info(_format_command_line())
                return
            if accelerator.is_main_process:
                show_result(result.to_text())
                if result.images:
                    write_run_overview(result, command.output_directory)

    app()


def _parse_command(task: str, arguments: list[str], data_root: Path | None, output_directory: Path | None) -> _Command:
    has_recipe = arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    recipe = arguments[0] if has_recipe else None
    assignments = arguments[1:] if has_recipe else arguments
    default_directory = Path("runs", task, Path(recipe or DEFAULT_RECIPE).stem)
    return _Command(task, recipe, assignments, data_root, output_directory or default_directory)


def _set_up_run[C: RunConfig](
    command: _Command,
    recipes: Mapping[str, C],
    convert_upstream_config: UpstreamConverter | None,
    accelerator: Accelerator,
    stop_request: StopRequest,
) -> tuple[C, RunSetup]:
    """Return the run's settings and its setup. Nothing else refers to the initial weights, so `Run` can free them."""
    recipe_name, file_overrides = _read_recipe(command.recipe or DEFAULT_RECIPE, recipes, convert_upstream_config)
    overrides = parse_assignments(command.assignments)
    if command.data_root:
        overrides["data.root"] = command.data_root.absolute()
    layers = [(file_overrides, str(command.recipe)), (overrides, "settings")]
    table = models.get_model_table(command.task) if command.task in models.TASK_NAMES else {}
    config_class = type(recipes[DEFAULT_RECIPE])
    read_initial_weights = lru_cache(1)(partial(read_task_checkpoint, task_name=command.task))
    directory = command.output_directory
    start = open_run(command.task, directory, accelerator, stop_request)
    if start.checkpoint:
        check_recipe(start.checkpoint, recipe_name if command.recipe else None, directory)
        stored_config = restore_config(config_class, table, start.checkpoint, directory)
        config = apply_layers(stored_config, layers, table)
        check_settings(stored_config, config, start.checkpoint.metadata, directory)
    else:
        base = recipes[recipe_name] if recipe_name else config_class()
        layers = list_implied_layers(base, config_class(), recipe_name, layers, table, read_initial_weights) + layers
        config = apply_layers(base, layers, table)
    return config, RunSetup(config, recipe_name, start, accelerator, read_initial_weights, list_setting_names(layers))


def _read_recipe(
    name: str, recipe_names: Collection[str], convert_upstream_config: UpstreamConverter | None
) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the recipe to build on, if any, and the overrides of the YAML file if `name` is one."""
    if Path(name).suffix.lower() not in (".yaml", ".yml"):
        if name not in recipe_names:
            raise UserError(f"There is no recipe {name}. {format_suggestion(name, recipe_names)}")
        return name, {}
    overrides = flatten_dict(read_yaml(Path(name)))
    if convert_upstream_config:
        overrides = convert_upstream_config(overrides, Path(name))
    base_name = overrides.pop("recipe", None)
    if base_name is not None and str(base_name) not in recipe_names:
        raise UserError(f"{name}: there is no recipe {base_name}. {format_suggestion(str(base_name), recipe_names)}")
    return base_name, overrides


def _format_command_line() -> str:
    launcher = find_launcher()
    arguments = launcher.cmdline() if launcher else sys.orig_argv
    is_accelerate = len(arguments) > 1 and Path(arguments[1]).name == "accelerate"
    return shlex.join(["accelerate", *arguments[2:]] if is_accelerate else arguments)
