"""Semantic MapNet's `TaskSpec`."""

from pathlib import Path

from accelerate import Accelerator

from segwright.common.allocator import reuse_freed_memory
from segwright.common.checkpoint import Checkpoint
from segwright.common.config import Config, format_config_diff, read_yaml
from segwright.common.errors import UserError
from segwright.common.fingerprint import compute_state_dict_checksum
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.smnet.classes import PUBLISHED_CLASSES
from segwright.data.smnet.crops import CropDataset
from segwright.data.smnet.dataset import PREPARE_CONFIG_FILE, UPSTREAM_CELL_SIZE, FloorDataset
from segwright.data.smnet.splits import FloorSource
from segwright.data.smnet.synthetic import DEFAULT_ROOM_COUNT, write_synthetic_dataset
from segwright.data.splits import select_evaluation_subset
from segwright.data.splits.names import get_canonical_name
from segwright.evaluate.check import DatasetCheck
from segwright.evaluate.result import EvaluationResult
from segwright.evaluate.smnet.card import create_card
from segwright.evaluate.smnet.check import create_dataset_check
from segwright.evaluate.smnet.config import EvaluationConfig, MappingConfig
from segwright.evaluate.smnet.export import get_onnx_specs
from segwright.evaluate.smnet.floors import FullFloorDataset, open_evaluation_dataset
from segwright.evaluate.smnet.label_projection import create_projecting_predictor
from segwright.evaluate.smnet.metric import OBSERVED_LABELS_FILE, CropMetric, FloorMetric, create_map_metric
from segwright.evaluate.smnet.predict import write_predictions
from segwright.evaluate.smnet.predictor import MapPredictor
from segwright.evaluate.smnet.prepare import PREPARE_COMMAND, prepare_dataset
from segwright.evaluate.smnet.stored_maps import evaluate_stored_maps, find_map_directory
from segwright.evaluate.smnet.writer import OUTPUT_SUBDIRECTORIES, check_not_dataset_directory
from segwright.evaluate.tasks import EvaluationRequest, ImageModelAdapter, Overrides, TaskSpec
from segwright.models.smnet.encoders import require_pretrained_encoder
from segwright.models.smnet.label_projector import LabelProjector
from segwright.models.smnet.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture


class SyntheticDataConfig(Config):
    rooms: int = DEFAULT_ROOM_COUNT
    """The number of rooms to render."""


def _open_dataset(predictor: MapPredictor, request: EvaluationRequest) -> FullFloorDataset | CropDataset:
    config = predictor.config
    floor_dataset = FloorDataset(config.data)
    projects_labels = isinstance(predictor.model, LabelProjector)
    if not projects_labels:
        _check_model_matches_dataset(predictor, floor_dataset)
    elif not floor_dataset.sequence_paths or config.eval.maps == "crops":
        raise UserError(
            f"{floor_dataset.root}: an image model is scored on whole tours, and not on stored features or crops. "
            "Name a dataset with tours/, and leave eval.maps unset."
        )
    split = request.split or config.data.val_split
    source = FloorSource(floor_dataset)
    name = request.split
    if name and get_canonical_name(name) in ("val", "test") and not floor_dataset.read_split_file():
        name = None  # of new floors without splits, these are all
    subset = select_evaluation_subset(source, name, request.get_split_context(predictor))
    floor_dataset = floor_dataset.select_floors({split: subset.samples})
    floor_dataset.check_has_objects(floor_dataset.list_labeled_floors())
    dataset: FullFloorDataset | CropDataset
    if projects_labels:
        dataset = FullFloorDataset(floor_dataset, split, config.model, None, config.eval, predictor.device)
    else:
        in_channels = predictor.model.in_channels
        dataset = open_evaluation_dataset(
            floor_dataset, split, config.model, in_channels, config.eval, predictor.device
        )
    dataset.overlap = subset.overlap
    return dataset


def _create_metric(
    predictor: MapPredictor, dataset: FullFloorDataset | CropDataset, request: EvaluationRequest
) -> CropMetric | FloorMetric:
    return create_map_metric(predictor, dataset, request.accelerator, request.output_directory)


def _evaluate_predictions(path: Path, overrides: Overrides, request: EvaluationRequest) -> EvaluationResult | None:
    map_directory = find_map_directory(path)
    if map_directory is None:
        return None
    config = EvaluationConfig().apply_overrides(overrides)
    dataset = FloorDataset(config.data)
    return evaluate_stored_maps(
        map_directory, dataset, request.split, config.eval, request.accelerator, request.output_directory
    )


def _complete_metadata(checkpoint: Checkpoint) -> Checkpoint:
    """An upstream checkpoint with 13 outputs has the published classes."""
    if len(checkpoint.state_dict.get("decoder.obj_layer.3.bias", ())) != len(PUBLISHED_CLASSES):
        return checkpoint
    return checkpoint.replace_metadata(class_names=tuple(PUBLISHED_CLASSES))


def _check_dataset(overrides: Overrides, _scratch_directory: Path, accelerator: Accelerator) -> DatasetCheck:
    config = _read_dataset_config(overrides)
    return create_dataset_check(FloorDataset(config.data), config.model, accelerator)


def _prepare_dataset(source: Path, outputs: OutputDirectory, overrides: Overrides, accelerator: Accelerator) -> str:
    config = _read_dataset_config({"data.root": source} | overrides)
    dataset = FloorDataset(config.data)
    dataset.check_has_objects(dataset.list_labeled_floors())
    reuse_freed_memory(accelerator.device)
    encoder_state_dict = require_pretrained_encoder(config.model.encoder)
    return prepare_dataset(
        dataset, outputs, Origin(PREPARE_COMMAND, dataset.root), config.model, encoder_state_dict, accelerator
    )


def _write_synthetic_data(directory: Path, seed: int, config: SyntheticDataConfig) -> None:
    write_synthetic_dataset(directory, seed, config.rooms)


def _read_dataset_config(overrides: Overrides) -> MappingConfig:
    """Return the defaults, then the settings in the dataset's `prepare.yaml`, then `overrides`."""
    config = MappingConfig()
    path = Path(overrides["data.root"], PREPARE_CONFIG_FILE)
    if path.exists():
        config = apply_overrides_with_architecture(config, read_yaml(path), MODELS, path)
    return apply_overrides_with_architecture(config, overrides, MODELS)


def _check_model_matches_dataset(predictor: MapPredictor, dataset: FloorDataset) -> None:
    """Raise `UserError` if the classes differ, or if the dataset's stored features are not the model's."""
    weights_path = predictor.loaded.path
    if predictor.config.eval.label_map:
        raise UserError(f"eval.label_map applies to image models and stored maps, and not to {weights_path}. Unset it.")
    class_names = list(predictor.class_names)
    has_stored_names = bool(predictor.loaded.metadata.class_names)
    if len(class_names) != len(dataset.class_names) or (has_stored_names and class_names != dataset.class_names):
        raise UserError(
            f"{weights_path}: predicts {class_names}, and {dataset.root} has {dataset.class_names}. Check classes.txt."
        )

    model = predictor.model
    if dataset.preparation:
        model_settings = model.config.get_feature_settings()
        if model.encoder is not None:
            model_settings["encoder"] = compute_state_dict_checksum(model.encoder.state_dict())
        prepared_settings = dataset.preparation.model_settings | {"encoder": dataset.preparation.encoder_checksum}
        difference = format_config_diff(prepared_settings, model_settings)
        if difference:
            raise UserError(
                f"{dataset.root}: was prepared for another model: {difference}. Score the tours themselves instead."
            )
    elif not dataset.sequence_paths and (model.config.encoder.name, model.config.cell) != (
        "rednet",
        UPSTREAM_CELL_SIZE,
    ):
        raise UserError(
            f"{dataset.root}: has RedNet's features for cells of 2 cm, but {weights_path} has "
            f"model.encoder.name={model.config.encoder.name} and model.cell={model.config.cell}. Add the tours."
        )


TASK = TaskSpec(
    config_class=MappingConfig,
    create_predictor=MapPredictor,
    open_dataset=_open_dataset,
    create_metric=_create_metric,
    evaluation_config_class=EvaluationConfig,
    prediction_config_class=EvaluationConfig,
    image_model_adapter=ImageModelAdapter("imagenet_s", create_projecting_predictor),
    complete_metadata=_complete_metadata,
    evaluate_predictions=_evaluate_predictions,
    result_entries=(*OUTPUT_SUBDIRECTORIES, OBSERVED_LABELS_FILE),
    check_result_directory=check_not_dataset_directory,
    write_predictions=write_predictions,
    check_dataset=_check_dataset,
    prepare_dataset=_prepare_dataset,
    synthetic_data_config_class=SyntheticDataConfig,
    write_synthetic_data=_write_synthetic_data,
    get_onnx_specs=get_onnx_specs,
    create_card=create_card,
)
