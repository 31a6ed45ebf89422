"""Encode a run's frames, and build its Semantic MapNet with the encoder that computed the features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from segwright.common.checkpoint import Checkpoint, read_checkpoint_file
from segwright.common.config import format_config_diff
from segwright.common.errors import UserError
from segwright.common.fingerprint import compute_state_dict_checksum
from segwright.common.logging import log
from segwright.common.output_directory import Origin, open_output_directory
from segwright.common.state_dict import load_state_dict_checked
from segwright.common.training_record import TrainingRecord
from segwright.data.smnet.dataset import UPSTREAM_CELL_SIZE, FloorDataset
from segwright.data.smnet.splits import FloorSource
from segwright.data.smnet.synthetic import write_synthetic_dataset
from segwright.evaluate.smnet.prepare import ENCODER_FILE, PREPARE_COMMAND, prepare_dataset
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.encoders import (
    extract_encoder_state_dict,
    load_pretrained_encoder,
    replace_encoder_state_dict,
    require_pretrained_encoder,
)
from segwright.models.smnet.mapper import Mapper
from segwright.models.smnet.registry import MODELS
from segwright.models.spec import ModelIO
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.smnet import SMNetConfig


@dataclass(frozen=True)
class EncodedData:
    """A dataset with stored features, and what computed them. It takes precedence over the run's settings."""

    dataset: FloorDataset
    model_config: MapperConfig
    encoder_state_dict: Mapping[str, Tensor] | None
    record: TrainingRecord


def open_encoded_data(config: SMNetConfig, setup: RunSetup) -> EncodedData:
    """Open the run's dataset. Raw sequences are first prepared inside the run directory."""
    data_config = config.data
    model_config = config.model
    if data_config.root is None and data_config.generated_rooms:
        root = setup.generate_data(partial(write_synthetic_dataset, room_count=data_config.generated_rooms))
        data_config = data_config.apply_overrides({"root": root})
    dataset = FloorDataset(data_config)
    source = FloorSource(dataset)
    splits = setup.resolve_splits(source, data_config)
    floor_lists = source.get_floor_lists(splits)
    dataset = dataset.select_floors(floor_lists)
    requested_settings = model_config.get_feature_settings() | dataset.config.get_preparation_settings()

    if dataset.preparation is None:
        inherited_encoder = get_inherited_encoder(model_config, setup)
        if dataset.has_upstream_samples:
            if model_config.encoder.name == "rednet" and model_config.cell == UPSTREAM_CELL_SIZE:
                encoder = inherited_encoder or load_pretrained_encoder(model_config.encoder)
                return EncodedData(dataset, model_config, encoder, splits.record)
            if not dataset.sequence_paths:
                raise UserError(f"{dataset.root}: has RedNet's features for cells of 2 cm. Use the recipe smnet.")
        prepared_root = setup.output_directory / "prepared"
        encoder_state_dict = inherited_encoder or require_pretrained_encoder(model_config.encoder)
        with open_output_directory(prepared_root, setup.accelerator, force=False) as outputs:
            origin = Origin(PREPARE_COMMAND)
            log.info(
                prepare_dataset(
                    dataset, outputs, origin, model_config, encoder_state_dict, setup.accelerator, floor_lists
                )
            )
        dataset = FloorDataset(data_config.apply_overrides({"root": prepared_root}))

    preparation = dataset.preparation
    assert preparation is not None
    difference = format_config_diff(preparation.model_settings | preparation.data_settings, requested_settings)
    if difference:
        log.warning(f"{dataset.root} is used as it was prepared, though {difference}.")
    encoder_file = read_checkpoint_file(dataset.root / ENCODER_FILE)
    return EncodedData(
        dataset,
        model_config.apply_overrides(preparation.model_settings),
        encoder_file.state_dict if isinstance(encoder_file, Checkpoint) else None,
        splits.record,
    )


def get_inherited_encoder(config: MapperConfig, setup: RunSetup) -> dict[str, Tensor] | None:
    """Return the initial checkpoint's encoder if it has the configured settings and no other file replaces it."""
    checkpoint = setup.initial_checkpoint
    if checkpoint is None or checkpoint.metadata.model_config["encoder"] != config.get_stored_settings()["encoder"]:
        return None
    if config.encoder.weights and not setup.is_resuming:
        return None
    return extract_encoder_state_dict(checkpoint.state_dict, config.encoder)


def create_network(config: SMNetConfig, data: EncodedData, in_channels: int) -> Mapper:
    """Build the model with the data's encoder."""
    num_classes = len(data.dataset.class_names)
    for name, expected, actual in (
        ("classes", config.expected_classes, num_classes),
        ("features", config.expected_features, in_channels),
    ):
        if expected and expected != actual:
            raise UserError(f"{data.dataset.root}: has {actual} {name}, but expected_{name} is {expected}.")

    encoder_config = data.model_config.encoder
    model_io = ModelIO(in_channels, num_classes, replace_encoder_state_dict({}, data.encoder_state_dict))
    network = MODELS[config.model.architecture].build_model(data.model_config, model_io)
    assert isinstance(network, Mapper)
    if network.encoder is not None and data.encoder_state_dict:
        load_state_dict_checked(network.encoder, data.encoder_state_dict, encoder_config.weights or Path(ENCODER_FILE))
    return network


def replace_checkpoint_encoder(checkpoint: Checkpoint, data: EncodedData, setup: RunSetup) -> Checkpoint:
    """Return `checkpoint` with the data's encoder. A different one is a warning, and for a resumed run an error."""
    previous_encoder = extract_encoder_state_dict(checkpoint.state_dict, data.model_config.encoder)
    if (
        previous_encoder
        and data.encoder_state_dict
        and compute_state_dict_checksum(previous_encoder) != compute_state_dict_checksum(data.encoder_state_dict)
    ):
        if setup.is_resuming:
            raise UserError(
                f"{setup.output_directory}: this run cannot continue, because the data's encoder has changed."
            )
        log.warning(f"{checkpoint.path} was trained with another encoder than the data's, which is used.")
    return replace(checkpoint, state_dict=replace_encoder_state_dict(checkpoint.state_dict, data.encoder_state_dict))
