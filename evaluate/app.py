"""The arguments of the `segwright` command. PyTorch is imported only once a command runs, so that help is fast."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segwright.common.command_line import CommandLine, freeze_imported_objects
from segwright.common.errors import UserError
from segwright.evaluate.tasks import TASKS, Overrides, get_task

if TYPE_CHECKING:
    from accelerate import Accelerator

app = CommandLine(
    help="Score and run perception models. To train: accelerate launch -m segwright.train.TASK",
    no_args_is_help=True,
)

TaskName = Annotated[str, typer.Argument(metavar="TASK", help=", ".join(TASKS))]
WeightsPath = Annotated[
    Path, typer.Argument(help="A run directory, a .safetensors file, the authors' file or hf://NAMESPACE/NAME.")
]
DataPath = Annotated[Path, typer.Argument(help="The data set's directory.")]
Assignments = Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Settings to change.")]
OutputDirectory = Annotated[Path, typer.Option(help="The directory to write to.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace edited and foreign files that are in the way of an output.")
]


class OutputFormat(StrEnum):
    table = "table"
    markdown = "markdown"
    json = "json"


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


@contextmanager
def _start_command(task: str | None, assignments: list[str] | None) -> Iterator[tuple[Overrides, "Accelerator"]]:
    """Import the task and set up this rank. Garbage collection would take a third of the time of the imports."""
    gc.disable()
    try:
        with _exit_on_user_error():
            if task is not None:
                get_task(task)
        from segwright.common.config import parse_assignments
        from segwright.common.distributed import run_distributed_command
    finally:
        freeze_imported_objects()
        gc.enable()
    with run_distributed_command() as accelerator:
        yield parse_assignments(assignments or []), accelerator


@app.command()
def evaluate(
    task: TaskName,
    weights: WeightsPath,
    data: DataPath,
    settings: Assignments = None,
    split: Annotated[str | None, typer.Option(help="Default: the validation split.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write scores, counts and protocol to this file.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a report, and the counts for `compare`, here.")] = None,
    force: Force = False,
) -> None:
    """Score weights on labeled data. For several devices: accelerate launch -m segwright evaluate ..."""
    with _start_command(task, settings) as (overrides, accelerator):
        from segwright.evaluate.commands import run_evaluate

        run_evaluate(task, weights, data, split, json, out, overrides, accelerator, force=force)


@app.command()
def predict(
    task: TaskName,
    weights: WeightsPath,
    arguments: Annotated[list[str], typer.Argument(metavar="INPUT... [key=value]...", help="Files or directories.")],
    out: OutputDirectory,
    force: Force = False,
) -> None:
    """Run weights on inputs that need no labels. When run again, it does only what is left."""
    settings = [text for text in arguments if re.match(r"[\w.]+=", text) and not os.path.lexists(text)]
    inputs = [Path(text) for text in arguments if text not in settings]
    with _start_command(task, settings) as (overrides, accelerator):
        from segwright.evaluate.commands import run_predict

        run_predict(task, weights, inputs, out, overrides, accelerator, force=force)


@app.command()
def prepare(
    task: TaskName,
    source: Annotated[Path, typer.Argument(help="The data as it was downloaded.")],
    out: Annotated[Path, typer.Argument(help="The directory to write to.")],
    settings: Assignments = None,
    force: Force = False,
) -> None:
    """Convert a raw download into what training reads."""
    with _start_command(task, settings) as (overrides, accelerator):
        from segwright.evaluate.commands import run_prepare

        run_prepare(task, source, out, overrides, accelerator, force=force)


@app.command()
def check(
    task: TaskName,
    data: DataPath,
    settings: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The directory to write to. Default: checked.")] = None,
    config: Annotated[Path | None, typer.Option(help="Take the data's settings from a run's config.yaml.")] = None,
    force: Force = False,
) -> None:
    """Read all that training would: list every error, count the classes and draw some samples."""
    with _start_command(task, settings) as (overrides, accelerator):
        from segwright.evaluate.commands import run_check

        run_check(task, data, config, out, overrides, accelerator, force=force)


@app.command()
def compare(
    directories: Annotated[list[Path], typer.Argument(metavar="A B...", help="Directories of `evaluate --out`.")],
    output_format: Annotated[OutputFormat, typer.Option("--format")] = OutputFormat.table,
    vary: Annotated[list[str] | None, typer.Option(help="A setting of the protocol that may differ.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Show each result's differences from the first, with 95 % intervals."""
    from segwright.evaluate.report.comparison import compare_results, format_comparison

    with _exit_on_user_error():
        typer.echo(format_comparison(compare_results(directories, vary or (), seed), output_format))


@app.command()
def export(
    weights: WeightsPath,
    out: Annotated[str, typer.Argument(help="A .safetensors file, an .onnx file, or DIRECTORY/ for `hf upload`.")],
    settings: Assignments = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that exists.")] = False,
) -> None:
    """Write weights with their metadata, weights with a model card, or ONNX that has been checked against PyTorch."""
    with _start_command(None, settings) as (overrides, accelerator):
        from segwright.evaluate.export.command import export_weights

        if accelerator.is_main_process:
            export_weights(weights, out, overrides, force=force)


@app.command()
def demo_data(
    task: TaskName,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory, or that of an earlier call.")
    ],
    settings: Assignments = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    force: Force = False,
) -> None:
    """Write generated data in the task's real file format."""
    with _start_command(task, settings) as (overrides, accelerator):
        from segwright.evaluate.commands import run_demo_data

        run_demo_data(task, directory, seed, overrides, accelerator, force=force)
