"""The datasets, the network and the metadata of a point cloud run."""

from functools import partial

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.errors import format_list
from segwright.common.logging import log
from segwright.common.training_record import TrainingRecord
from segwright.data.minkowski.block_dataset import EvaluationDataset, create_evaluation_dataset
from segwright.data.minkowski.config import DatasetInfo, serialize_preprocessing
from segwright.data.minkowski.dataset import CropDataset
from segwright.data.minkowski.infer import infer_dataset_info
from segwright.data.minkowski.point_dataset import create_training_dataset
from segwright.data.minkowski.pointwise import PointSampleDataset, PointwisePreprocessor
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.splits import CloudSource
from segwright.data.minkowski.synthetic import write_synthetic_dataset
from segwright.models.minkowski.point_mlp import PointMLP, PointMLPConfig
from segwright.models.minkowski.ptv3.network import PointTransformer
from segwright.models.minkowski.registry import MODELS
from segwright.models.spec import ModelIO, TaskModel
from segwright.train.engine.setup import RunSetup
from segwright.train.preparation.minkowski_ptv3 import adapt_ptv3_checkpoint
from segwright.train.recipes.minkowski import MinkowskiConfig
from segwright.train.sizing.minkowski import (
    infer_field_limit,
    infer_point_mlp_length,
    select_network,
    store_inferred_inputs,
)
from segwright.train.sizing.minkowski_ptv3 import adapt_ptv3_settings

type TrainingDataset = CropDataset | PointSampleDataset


def select_settings(config: MinkowskiConfig, setup: RunSetup) -> MinkowskiConfig:
    """Return `config` with the network and the inputs of a new run, as far as they do not depend on the data."""
    config = select_network(config, setup)
    config = adapt_ptv3_settings(config, setup)
    return infer_field_limit(config, setup)


def open_datasets(
    config: MinkowskiConfig, setup: RunSetup
) -> tuple[TrainingDataset, EvaluationDataset, TrainingRecord]:
    """Return the training and validation datasets, and their record. Without `data.root`, generate rooms first."""
    data = config.data
    if data.root is None and data.generated_rooms:
        root = setup.generate_data(partial(write_synthetic_dataset, room_count=data.generated_rooms))
        data = data.apply_overrides({"root": root})
    source = CloudSource(data, config.model.is_4d)
    splits = setup.resolve_splits(source, data)
    train_split = source.create_split(splits.train)
    val_split = source.create_split(splits.val)
    info = infer_dataset_info(data, train_split, val_split, setup.accelerator)
    log.info(
        f"{len(info.class_names)} classes: {format_list(info.class_names, 10)}. "
        f"Voxels of size {info.describe_voxel_size()}, with {info.describe_inputs()}. "
        f"Validating on {val_split.description}."
    )
    train_dataset: TrainingDataset
    if isinstance(config.model, PointMLPConfig):
        preprocessor = PointwisePreprocessor(data, info, is_4d=False)
        train_dataset = PointSampleDataset(train_split, preprocessor, config.train.seed, setup.accelerator)
    else:
        train_dataset = create_training_dataset(train_split, Preprocessor(data, info, config.model.is_4d))
    val_dataset = create_evaluation_dataset(val_split, train_dataset.preprocessor, config.eval.votes)
    return train_dataset, val_dataset, splits.record


def apply_dataset_settings(config: MinkowskiConfig, setup: RunSetup, dataset: TrainingDataset) -> MinkowskiConfig:
    """Return `config` with the inputs of `dataset`, and for a point MLP with the step count that its size needs."""
    config = store_inferred_inputs(config, setup, dataset.info)
    if isinstance(dataset, PointSampleDataset):
        return infer_point_mlp_length(config, setup, dataset.labeled_count)
    return config


def create_network(config: MinkowskiConfig, dataset: TrainingDataset) -> TaskModel:
    """Return a new model for `dataset`."""
    model_io = ModelIO(dataset.info.in_channels, len(dataset.info.class_names))
    network = MODELS[config.model.architecture].build_model(config.model, model_io)
    if isinstance(network, PointMLP) and isinstance(dataset, PointSampleDataset):
        network.set_input_statistics(dataset.input_mean, dataset.input_deviation)
    return network


def adapt_initial_checkpoint(config: MinkowskiConfig, setup: RunSetup, network: TaskModel) -> Checkpoint | None:
    """Return `setup.initial_checkpoint` as `network` can load it. A pretrained encoder lacks some of its modules."""
    checkpoint = setup.initial_checkpoint
    if checkpoint is None or setup.is_resuming or not isinstance(network, PointTransformer):
        return checkpoint
    return adapt_ptv3_checkpoint(checkpoint, network, is_inherited=setup.recipe_name in config.inheriting_recipes)


def create_metadata(config: MinkowskiConfig, info: DatasetInfo, record: TrainingRecord) -> ModelMetadata:
    """Return the metadata of the run's weights files."""
    model_settings = config.model.model_dump(mode="json")
    preprocessing = serialize_preprocessing(config.data, info)
    return ModelMetadata("minkowski", model_settings, preprocessing, tuple(info.class_names), training_record=record)
