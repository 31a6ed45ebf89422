"""BEVCar's `TaskSpec`."""

from pathlib import Path

from accelerate import Accelerator

from segwright.common.output_directory import OutputDirectory
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.bevcar.nuscenes.dataset import NuScenesDataset, has_official_splits
from segwright.data.bevcar.prepare import write_rig_directory
from segwright.data.bevcar.preprocess import ModelInputSpec
from segwright.data.bevcar.synthetic.fisheye_rig import write_fisheye_rig
from segwright.data.bevcar.synthetic.writer import write_synthetic_dataset
from segwright.evaluate.bevcar.bags import is_bag_source, prepare_bags
from segwright.evaluate.bevcar.card import create_card
from segwright.evaluate.bevcar.check import describe_dataset
from segwright.evaluate.bevcar.config import (
    EvaluationConfig,
    InferenceConfig,
    PredictionConfig,
    PrepareConfig,
    SyntheticDataConfig,
)
from segwright.evaluate.bevcar.datasets import open_split
from segwright.evaluate.bevcar.export import get_onnx_specs
from segwright.evaluate.bevcar.metric import BevMetric
from segwright.evaluate.bevcar.predictor import BevPredictor
from segwright.evaluate.bevcar.upstream_config import read_checkpoint_with_config
from segwright.evaluate.bevcar.writer import write_predictions
from segwright.evaluate.tasks import EvaluationRequest, Overrides, TaskSpec
from segwright.models.bevcar.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture


def _open_dataset(predictor: BevPredictor, request: EvaluationRequest) -> BevDataset:
    config: EvaluationConfig = predictor.config
    dataset = open_split(config.data, request.split, config.model, request.get_split_context(predictor))
    dataset.set_sensor_failures(config.eval.drop)
    return dataset


def _create_metric(predictor: BevPredictor, dataset: BevDataset, request: EvaluationRequest) -> BevMetric:
    return BevMetric(predictor, dataset, request.accelerator, record_samples=request.output_directory is not None)


def _prepare_dataset(source: Path, outputs: OutputDirectory, overrides: Overrides, accelerator: Accelerator) -> str:
    config = apply_overrides_with_architecture(PrepareConfig(), {"data.root": source} | overrides, MODELS)
    if is_bag_source(source):
        frame_count = prepare_bags(source, outputs, config.bag) if accelerator.is_main_process else 0
        return f"Wrote {frame_count:,} samples to {outputs.path} as a rig directory."
    spec = ModelInputSpec(config.model.grid, config.model.classes, radar="voxelnet")
    splits = config.splits if "splits" in overrides or has_official_splits(config.data) else ("all",)
    datasets = [NuScenesDataset(config.data, split, spec, require_labels=False) for split in splits]
    if accelerator.is_main_process:
        write_rig_directory(datasets, source, outputs)
    sample_count = sum(len(dataset.names) for dataset in datasets)
    return f"Wrote {sample_count:,} samples to {outputs.path} as a rig directory."


def _write_synthetic_data(directory: Path, seed: int, config: SyntheticDataConfig) -> None:
    write_scenes = write_fisheye_rig if config.rig == "fisheye" else write_synthetic_dataset
    write_scenes(directory, seed, config.scenes)


TASK = TaskSpec(
    config_class=InferenceConfig,
    create_predictor=BevPredictor,
    open_dataset=_open_dataset,
    create_metric=_create_metric,
    evaluation_config_class=EvaluationConfig,
    prediction_config_class=PredictionConfig,
    read_checkpoint=read_checkpoint_with_config,
    write_predictions=write_predictions,
    check_dataset=describe_dataset,
    prepare_dataset=_prepare_dataset,
    synthetic_data_config_class=SyntheticDataConfig,
    write_synthetic_data=_write_synthetic_data,
    get_onnx_specs=get_onnx_specs,
    create_card=create_card,
)
