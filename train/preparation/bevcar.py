"""The settings that the data determines, the network and the metadata of a BEVCar run."""

from functools import partial
from typing import NamedTuple

from segwright.common.checkpoint import ModelMetadata
from segwright.common.training_record import TrainingRecord
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.bevcar.rig.layout import find_class_names, is_rig_directory
from segwright.data.bevcar.synthetic.writer import write_synthetic_dataset
from segwright.evaluate.bevcar.datasets import open_training_splits
from segwright.models.bevcar.base import BevModel
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.pretrained import initialize_backbone
from segwright.models.bevcar.registry import create_model
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.bevcar import BEVCarConfig


class TrainingData(NamedTuple):
    """The datasets of a run, and its settings completed from them. Checkpoints store those; config.yaml does not."""

    train_dataset: BevDataset
    val_dataset: BevDataset
    record: TrainingRecord
    data_config: DataConfig
    model_config: BevModelConfig


def open_training_data(config: BEVCarConfig, setup: RunSetup) -> TrainingData:
    """Open the run's datasets. Without `data.root`, generate scenes first."""
    root = config.data.root
    class_names = config.model.class_names  # empty for the classes of `model.task`
    if root is None and config.data.generated_scenes:
        root = setup.generate_data(partial(write_synthetic_dataset, scene_count=config.data.generated_scenes))
    elif root is not None and is_rig_directory(root):
        class_names = class_names or find_class_names(root, config.data.categories)
    data_config = config.data.apply_overrides({"root": root})
    model_config = config.model.apply_overrides({"class_names": class_names})
    train_dataset, val_dataset, record = open_training_splits(data_config, model_config, setup.resolve_splits)
    if tuple(train_dataset.classes) != model_config.classes:  # tables without a map expansion
        model_config = model_config.apply_overrides({"class_names": train_dataset.classes})
    val_dataset.set_sensor_failures(config.eval.drop)
    return TrainingData(train_dataset, val_dataset, record, data_config, model_config)


def create_network(config: BevModelConfig, setup: RunSetup) -> BevModel:
    """Build the model, and load a pretrained backbone if the initial checkpoint has none."""
    network = create_model(config)
    if not setup.get_checkpoint_for_module("encoder.backbone"):
        initialize_backbone(network.encoder.backbone, config)
    return network


def create_metadata(data: TrainingData, class_names: tuple[str, ...]) -> ModelMetadata:
    """Return the metadata of the run's weights files. It refers to no pretrained weights, which loading never needs."""
    stored_config = data.model_config.apply_overrides({"pretrained": None, "recompute": False})
    return ModelMetadata(
        "bevcar",
        stored_config.model_dump(mode="json"),
        data.data_config.get_preprocessing(data.train_dataset.box_classes),
        class_names,
        training_record=data.record,
    )
