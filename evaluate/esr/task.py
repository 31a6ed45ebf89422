"""ESR's `TaskSpec`."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator

from segwright.common.checkpoint import Checkpoint
from segwright.common.config import Config
from segwright.common.output_directory import OutputDirectory
from segwright.data.esr.config import InferredProperties
from segwright.data.esr.counts import POLARITIES
from segwright.data.esr.prepare import PrepareConfig, prepare_dataset
from segwright.data.esr.splits import RecordingSource, create_split
from segwright.data.esr.synthetic import DEFAULT_SCENE_COUNT, write_demo_data
from segwright.data.splits import select_evaluation_subset
from segwright.evaluate.esr.card import create_card
from segwright.evaluate.esr.check import check_dataset
from segwright.evaluate.esr.config import EvaluationConfig, PredictionConfig
from segwright.evaluate.esr.datasets import EvaluationDataset, SplitInfo, create_evaluation_dataset
from segwright.evaluate.esr.export import get_onnx_specs
from segwright.evaluate.esr.metric import prepare_metric
from segwright.evaluate.esr.predictor import EventPredictor, StepOutputs
from segwright.evaluate.esr.summary import FILES_DIRECTORY, SUMMARY_FILE
from segwright.evaluate.esr.writer import write_predictions
from segwright.evaluate.evaluator import Metric
from segwright.evaluate.tasks import EvaluationRequest, Overrides, TaskSpec


class SyntheticDataConfig(Config):
    """The settings of `segwright demo-data esr`."""

    scenes: int = DEFAULT_SCENE_COUNT
    """The number of scenes to simulate."""


def open_dataset(predictor: EventPredictor, request: EvaluationRequest) -> EvaluationDataset:
    """Return the requested split, as the dataset of `eval.protocol`."""
    config: EvaluationConfig = predictor.config
    source = RecordingSource(config.data, config.stream, request.scratch_directory)
    split = create_split(select_evaluation_subset(source, request.split, request.get_split_context(predictor)))
    recordings = split.open_recordings(config.data, config.stream, request.scratch_directory)
    downsampled = [recording for recording in recordings if recording.path.is_relative_to(request.scratch_directory)]
    split_info = SplitInfo(split.label, len(recordings), len(downsampled))
    dataset = create_evaluation_dataset(
        recordings,
        config.data,
        config.eval,
        predictor.layout,
        predictor.device,
        request.output_directory,
        split_info,
    )
    dataset.overlap = split.overlap
    return dataset


def create_metric(
    predictor: EventPredictor, dataset: EvaluationDataset, request: EvaluationRequest
) -> Metric[StepOutputs, Any]:
    """Return the metric for `dataset`."""
    directory = request.output_directory
    bicubic_gain = InferredProperties.from_config(predictor.config.data).bicubic_gain
    create = prepare_metric(predictor, dataset, bicubic_gain, request.accelerator, record_samples=directory is not None)
    return create()


def add_class_names(checkpoint: Checkpoint) -> Checkpoint:
    """Return an upstream checkpoint with the polarities as its class names."""
    return checkpoint.replace_metadata(class_names=POLARITIES)


def run_prepare(source: Path, outputs: OutputDirectory, overrides: Overrides, accelerator: Accelerator) -> str:
    """Run `segwright prepare esr`, and return its summary."""
    return prepare_dataset(source, outputs, PrepareConfig().apply_overrides(overrides), accelerator)


def write_synthetic_data(directory: Path, seed: int, config: SyntheticDataConfig) -> None:
    """Run `segwright demo-data esr`."""
    write_demo_data(directory, seed, config.scenes)


TASK: TaskSpec[EventPredictor, EvaluationDataset] = TaskSpec(
    config_class=PredictionConfig,
    create_predictor=EventPredictor,
    open_dataset=open_dataset,
    create_metric=create_metric,
    evaluation_config_class=EvaluationConfig,
    complete_metadata=add_class_names,
    result_entries=(FILES_DIRECTORY, SUMMARY_FILE),
    write_predictions=write_predictions,
    check_dataset=check_dataset,
    prepare_dataset=run_prepare,
    synthetic_data_config_class=SyntheticDataConfig,
    write_synthetic_data=write_synthetic_data,
    get_onnx_specs=get_onnx_specs,
    create_card=create_card,
)
