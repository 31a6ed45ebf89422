"""What a task provides to the `segwright` commands, and the table of tasks. Importing it does not import PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segwright.common.errors import UserError, format_suggestion

if TYPE_CHECKING:
    from accelerate import Accelerator

    from segwright.common.checkpoint import Checkpoint
    from segwright.common.config import Config
    from segwright.common.loader import Dataset
    from segwright.common.output_directory import OutputDirectory
    from segwright.data.splits import SplitContext
    from segwright.evaluate.batch_predict import BatchPredictionRunner
    from segwright.evaluate.check import DatasetCheck
    from segwright.evaluate.evaluator import Metric
    from segwright.evaluate.export.spec import OnnxExportSpec
    from segwright.evaluate.export.task_card import TaskCard
    from segwright.evaluate.predictor import LoadedModel, Predictor
    from segwright.evaluate.result import EvaluationResult

# Each module defines `TASK`, a `TaskSpec`. It is imported only when that task runs.
TASKS = {
    "bevcar": "segwright.evaluate.bevcar.task",
    "esr": "segwright.evaluate.esr.task",
    "imagenet_s": "segwright.evaluate.imagenet_s.task",
    "minkowski": "segwright.evaluate.minkowski.task",
    "smnet": "segwright.evaluate.smnet.task",
}

type Overrides = dict[str, Any]  # the user's settings, by dotted name
IMAGE_SETTINGS_PREFIX = "image."  # of the settings that go to the image model of an `ImageModelAdapter`


@dataclass(frozen=True)
class EvaluationRequest:
    """The arguments of `segwright evaluate`."""

    data_root: Path
    split: str | None  # None: the task's validation split
    # With `--out`, the metric records each sample for the report, and may write the task's `result_entries` here.
    # The files move into `--out` when scoring has succeeded.
    output_directory: Path | None
    scratch_directory: Path  # deleted when the command ends
    accelerator: Accelerator

    def get_split_context(self, predictor: Predictor[Any, Any]) -> SplitContext:
        """Return what `select_evaluation_subset` needs to know about this command."""
        from segwright.data.splits import SplitContext  # it imports PyTorch

        return SplitContext(self.accelerator, predictor.loaded.metadata)


@dataclass(frozen=True)
class ImageModelAdapter[P: Predictor[Any, Any]]:
    """Lets a task run on the weights of an image segmentation task, without importing that task.

    Attributes:
        image_task: The name of that task. Its `predict` takes an (H, W, 3) uint8 array, and returns (H, W) `labels`.
        create_predictor: Returns this task's predictor, given that task's and all of the user's settings.
    """

    image_task: str
    create_predictor: Callable[[Predictor[Any, Any], Overrides], P]


@dataclass(frozen=True)
class TaskSpec[P: Predictor[Any, Any], D: Dataset[Any]]:
    """The first four fields give a task `load_predictor`, `evaluate` and `export`. The others are optional.

    Attributes:
        config_class: The settings of `load_predictor` and `export`, with the sections `model` and `data`.
        create_predictor: Returns the predictor for a loaded model.
        open_dataset: Returns the labeled samples to score.
        create_metric: Returns a new metric for them.
        evaluation_config_class: The settings of `evaluate`, with a section `eval`; default: `config_class`.
        prediction_config_class: The settings of `predict`; default: `config_class`.
        read_checkpoint: Reads WEIGHTS in place of `models.read_checkpoint`. Returns the remaining overrides too.
        image_model_adapter: Lets WEIGHTS be an image model in `evaluate`, `predict` and `load_predictor`.
        complete_metadata: Adds class names and preprocessing to a checkpoint that has no class names.
        evaluate_predictions: Scores WEIGHTS if it holds stored predictions instead, and otherwise returns None.
        result_entries: The names of the files and subdirectories that the task adds to `evaluate --out`.
        check_result_directory: Raises `UserError` if `evaluate --out` must never write to a directory.
        write_predictions: Runs `predict` on files and directories.
        check_dataset: Describes the splits for `check`, given the settings and a scratch directory.
        prepare_dataset: Runs `prepare` from a source to an output directory, and returns a summary.
        synthetic_data_config_class: The settings of `demo-data`; default: none.
        write_synthetic_data: Runs `demo-data`, given a directory, a seed and those settings.
        get_onnx_specs: Returns the graphs to export, given the `onnx.*` settings; default: the model's `forward`.
        create_card: Returns the title, tags and example of the model card; default: the task's name alone.
    """

    config_class: type[Config]
    create_predictor: Callable[[LoadedModel[Any, Any]], P]
    open_dataset: Callable[[P, EvaluationRequest], D]
    create_metric: Callable[[P, D, EvaluationRequest], Metric[Any, Any]]

    evaluation_config_class: type[Config] | None = None
    prediction_config_class: type[Config] | None = None
    read_checkpoint: Callable[[Path, Overrides], tuple[Checkpoint, Overrides]] | None = None
    image_model_adapter: ImageModelAdapter[P] | None = None
    complete_metadata: Callable[[Checkpoint], Checkpoint] | None = None
    evaluate_predictions: Callable[[Path, Overrides, EvaluationRequest], EvaluationResult | None] | None = None
    result_entries: tuple[str, ...] = ()
    check_result_directory: Callable[[Path], None] | None = None
    write_predictions: Callable[[P, Sequence[Path], BatchPredictionRunner], None] | None = None
    check_dataset: Callable[[Overrides, Path, Accelerator], DatasetCheck] | None = None
    prepare_dataset: Callable[[Path, OutputDirectory, Overrides, Accelerator], str] | None = None
    synthetic_data_config_class: type[Config] | None = None
    write_synthetic_data: Callable[[Path, int, Any], None] | None = None
    get_onnx_specs: Callable[[LoadedModel[Any, Any], Mapping[str, Any]], list[OnnxExportSpec]] | None = None
    create_card: Callable[[LoadedModel[Any, Any]], TaskCard] | None = None


def get_task(name: str) -> TaskSpec[Any, Any]:
    """Import the task `name`, and return its `TaskSpec`."""
    if name not in TASKS:
        raise UserError(f"There is no task {name}. {format_suggestion(name, TASKS)}")
    task: TaskSpec[Any, Any] = import_module(TASKS[name]).TASK
    return task
