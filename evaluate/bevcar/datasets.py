"""Opens the dataset that matches a model's inputs and classes."""

from collections.abc import Callable
from typing import Any

from segwright.common.training_record import TrainingRecord
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.bevcar.nuscenes.split_source import NuScenesSource
from segwright.data.bevcar.preprocess import ModelInputSpec
from segwright.data.bevcar.rig.dataset import RigDataset
from segwright.data.bevcar.rig.layout import is_rig_directory
from segwright.data.bevcar.rig.splits import RigSource
from segwright.data.splits import (
    SplitConfig,
    SplitContext,
    Splits,
    SplitSource,
    select_evaluation_subset,
)
from segwright.models.bevcar.config import BevModelConfig


def get_input_spec(config: BevModelConfig) -> ModelInputSpec:
    """Return what preprocessing needs to know about a model."""
    return ModelInputSpec(config.grid, config.classes, config.radar, config.radar_fields)


def open_training_splits(
    data_config: DataConfig,
    model_config: BevModelConfig,
    resolve: Callable[[SplitSource[Any], SplitConfig], Splits[Any]],
    *,
    reads_images: bool = False,
) -> tuple[BevDataset, BevDataset, TrainingRecord]:
    """Return the training and validation splits of nuScenes or of a rig, and their record.

    Args:
        data_config: The `data.*` settings.
        model_config: The model to feed.
        resolve: `resolve_splits` with the command's context.
        reads_images: See `NuScenesSource`.
    """
    model_config.check_image_size(*data_config.image_size)
    spec = get_input_spec(model_config)
    if is_rig_directory(data_config.root):
        frames = resolve(RigSource(data_config), data_config)
        return RigDataset(data_config, frames.train, spec), RigDataset(data_config, frames.val, spec), frames.record
    source = NuScenesSource(data_config, spec, reads_images=reads_images)
    tokens = resolve(source, data_config)
    return source.open_dataset(tokens.train), source.open_dataset(tokens.val), tokens.record


def open_split(
    data_config: DataConfig,
    split: str | None,
    model_config: BevModelConfig,
    context: SplitContext | None = None,
    *,
    require_labels: bool = True,
) -> BevDataset:
    """Return a split of nuScenes or of a rig, to score or to predict. See `select_evaluation_subset`."""
    model_config.check_image_size(*data_config.image_size)
    spec = get_input_spec(model_config)
    if is_rig_directory(data_config.root):
        rig_source = RigSource(data_config)
        if split == data_config.val_split and not rig_source.find_split(data_config.val_split):
            split = None  # of a new rig without splits, that is all frames
        frames = select_evaluation_subset(rig_source, split, context)
        return RigDataset(data_config, frames, spec, require_labels=require_labels)
    source = NuScenesSource(data_config, spec, require_labels=require_labels)
    return source.open_dataset(select_evaluation_subset(source, split, context))
