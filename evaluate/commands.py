"""What the commands that take a task do, on each rank. `app.py` parses their arguments."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from accelerate import Accelerator

from segwright.common.allocator import reuse_freed_memory
from segwright.common.config import Config, flatten_dict, read_yaml
from segwright.common.errors import UserError, format_list
from segwright.common.logging import show_result
from segwright.common.output_directory import Origin, open_output_directory, stage_on_all_ranks
from segwright.data.partial_inputs import allow_partial_inputs
from segwright.data.splits.version1 import has_version1_split
from segwright.evaluate.batch_predict import BatchPredictionRunner
from segwright.evaluate.check import check_dataset
from segwright.evaluate.evaluator import run_evaluation
from segwright.evaluate.model_loading import load_command_predictor
from segwright.evaluate.report.result_directory import (
    check_json_path,
    check_result_directory,
    write_json_result,
    write_result_directory,
)
from segwright.evaluate.result import EvaluationResult
from segwright.evaluate.tasks import EvaluationRequest, Overrides, get_task

DEFAULT_CHECK_DIRECTORY = Path("checked")


def run_evaluate(
    task_name: str,
    weights: Path,
    data_root: Path,
    split: str | None,
    json_path: Path | None,
    output_directory: Path | None,
    overrides: Overrides,
    accelerator: Accelerator,
    *,
    force: bool = False,
) -> None:
    """Score `weights` on a split of `data_root`, show the result, and write the files that were asked for."""
    task = get_task(task_name)
    if output_directory and task.check_result_directory:
        task.check_result_directory(output_directory)
    if json_path and accelerator.is_main_process:
        check_json_path(json_path, force=force)
    reuse_freed_memory(accelerator.device)
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(TemporaryDirectory(prefix="segwright-")))
        staging = None
        if output_directory:
            outputs = stack.enter_context(open_output_directory(output_directory, accelerator, force=force))
            if accelerator.is_main_process:
                check_result_directory(outputs, data_root, task.result_entries)
            staging = stack.enter_context(stage_on_all_ranks(outputs, accelerator))
        staging_directory = staging.directory if staging else None
        request = EvaluationRequest(data_root, split, staging_directory, scratch_directory, accelerator)
        result = _evaluate_weights(task_name, weights, {"data.root": data_root} | overrides, request)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            show_result(result.to_text())
            if staging:
                write_result_directory(result, task_name, data_root, outputs, staging, task.result_entries)
            if json_path:
                write_json_result(result, json_path, force=force)


def _evaluate_weights(
    task_name: str, weights: Path, overrides: Overrides, request: EvaluationRequest
) -> EvaluationResult:
    task = get_task(task_name)
    if task.evaluate_predictions and (result := task.evaluate_predictions(weights, overrides, request)):
        return result
    config_class = task.evaluation_config_class or task.config_class
    predictor = load_command_predictor(task_name, weights, config_class, overrides, request.accelerator)
    with allow_partial_inputs(is_enabled=has_version1_split(predictor.loaded.metadata)) as partial_paths:
        dataset = task.open_dataset(predictor, request)
        metric = task.create_metric(predictor, dataset, request)
        result = run_evaluation(predictor, dataset, metric, predictor.config.eval, request.accelerator)
    protocol = result.protocol | dict(dataset.overlap)
    if partial_paths:
        protocol["skipped_or_read_in_part"] = format_list(sorted(partial_paths), 20)
    return replace(result, protocol=protocol).add_checkpoint_info(predictor.loaded)


def run_predict(
    task_name: str,
    weights: Path,
    inputs: Sequence[Path],
    output_directory: Path,
    overrides: Overrides,
    accelerator: Accelerator,
    *,
    force: bool = False,
) -> None:
    """Write the predictions of `weights` for the files and directories `inputs`."""
    task = get_task(task_name)
    write_predictions = _require_command(task.write_predictions, task_name, "predict")
    if not inputs:
        raise UserError("Name at least one file or directory to predict.")
    reuse_freed_memory(accelerator.device)
    config_class = task.prediction_config_class or task.config_class
    predictor = load_command_predictor(task_name, weights, config_class, overrides, accelerator)
    with open_output_directory(output_directory, accelerator, force=force) as outputs:
        write_predictions(predictor, inputs, BatchPredictionRunner(predictor, outputs, accelerator))


def run_prepare(
    task_name: str,
    source: Path,
    output_directory: Path,
    overrides: Overrides,
    accelerator: Accelerator,
    *,
    force: bool = False,
) -> None:
    """Convert the download `source` into what training reads."""
    prepare_dataset = _require_command(get_task(task_name).prepare_dataset, task_name, "prepare")
    with open_output_directory(output_directory, accelerator, force=force) as outputs:
        show_result(prepare_dataset(source.expanduser(), outputs, overrides, accelerator))


def run_check(
    task_name: str,
    data_root: Path,
    config_path: Path | None,
    output_directory: Path | None,
    overrides: Overrides,
    accelerator: Accelerator,
    *,
    force: bool = False,
) -> None:
    """Read all samples of `data_root`, with the data settings of a run's `config_path` if that is given."""
    describe_dataset = _require_command(get_task(task_name).check_dataset, task_name, "check")
    stored = flatten_dict(read_yaml(config_path)) if config_path else {}
    settings = {name: value for name, value in stored.items() if name.startswith(("data.", "model.", "stream."))}
    settings |= {"data.root": data_root} | overrides
    # The default directory holds the latest check, of any data.
    origin = Origin("check", data_root if output_directory else None)
    with (
        TemporaryDirectory(prefix="segwright-") as scratch_directory,
        open_output_directory(output_directory or DEFAULT_CHECK_DIRECTORY, accelerator, force=force) as outputs,
    ):
        open_splits = partial(describe_dataset, settings, Path(scratch_directory), accelerator)
        check_dataset(open_splits, outputs, origin, accelerator)


def run_demo_data(
    task_name: str, directory: Path, seed: int, overrides: Overrides, accelerator: Accelerator, *, force: bool = False
) -> None:
    """Write generated data into `directory`, in place of what an earlier call generated there."""
    task = get_task(task_name)
    write_synthetic_data = _require_command(task.write_synthetic_data, task_name, "demo-data")
    config = (task.synthetic_data_config_class or Config)().apply_overrides(overrides)
    origin = Origin(f"demo-data {task_name}")
    with open_output_directory(directory, accelerator, force=force) as outputs:
        if accelerator.is_main_process:
            outputs.check_dedicated(origin)
            with outputs.write(origin, outputs.list_outputs(origin)) as staging:
                write_synthetic_data(staging.directory, seed, config)
            show_result(f"Wrote {directory}")


def _require_command[F](function: F | None, task_name: str, command_name: str) -> F:
    if function is None:
        raise UserError(f"{task_name} has no command {command_name}.")
    return function
