"""The `TaskSpec` of point cloud segmentation."""

from pathlib import Path

from accelerate import Accelerator

from segwright.common.output_directory import OutputDirectory
from segwright.data.minkowski.block_dataset import EvaluationDataset, create_evaluation_dataset
from segwright.data.minkowski.prepare import PrepareConfig, prepare_dataset
from segwright.data.minkowski.splits import resolve_evaluation_split
from segwright.data.minkowski.synthetic import write_synthetic_dataset
from segwright.evaluate.minkowski.card import create_card
from segwright.evaluate.minkowski.check import check_dataset
from segwright.evaluate.minkowski.config import InferenceConfig, PredictionConfig, SyntheticDataConfig
from segwright.evaluate.minkowski.export import get_onnx_specs
from segwright.evaluate.minkowski.metric import PointCloudMetric
from segwright.evaluate.minkowski.predictor import PointCloudPredictor
from segwright.evaluate.minkowski.upstream_metadata import complete_metadata
from segwright.evaluate.minkowski.writer import write_predictions
from segwright.evaluate.tasks import EvaluationRequest, Overrides, TaskSpec


def _open_dataset(predictor: PointCloudPredictor, request: EvaluationRequest) -> EvaluationDataset:
    preprocessor = predictor.preprocessor
    split = resolve_evaluation_split(preprocessor.config, request.split, request.get_split_context(predictor))
    return create_evaluation_dataset(split, preprocessor, predictor.config.eval.votes)


def _create_metric(
    predictor: PointCloudPredictor, dataset: EvaluationDataset, request: EvaluationRequest
) -> PointCloudMetric:
    record_samples = request.output_directory is not None
    return PointCloudMetric(predictor, dataset, request.accelerator, record_samples=record_samples)


def _prepare_dataset(source: Path, outputs: OutputDirectory, overrides: Overrides, accelerator: Accelerator) -> str:
    if not accelerator.is_main_process:
        return ""
    return prepare_dataset(source, outputs, PrepareConfig().apply_overrides(overrides))


def _write_synthetic_data(directory: Path, seed: int, config: SyntheticDataConfig) -> None:
    write_synthetic_dataset(directory, seed, config.rooms, sequences=config.sequences)


TASK = TaskSpec(
    config_class=InferenceConfig,
    create_predictor=PointCloudPredictor,
    open_dataset=_open_dataset,
    create_metric=_create_metric,
    prediction_config_class=PredictionConfig,
    complete_metadata=complete_metadata,
    write_predictions=write_predictions,
    check_dataset=check_dataset,
    prepare_dataset=_prepare_dataset,
    synthetic_data_config_class=SyntheticDataConfig,
    write_synthetic_data=_write_synthetic_data,
    get_onnx_specs=get_onnx_specs,
    create_card=create_card,
)
