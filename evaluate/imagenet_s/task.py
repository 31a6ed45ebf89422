"""The `TaskSpec` of image segmentation, and the settings of its commands."""

from pathlib import Path
from typing import Annotated

from accelerate import Accelerator
from pydantic import Field

from segwright import models
from segwright.common.checkpoint import Checkpoint
from segwright.common.config import Config
from segwright.common.loader import EvalConfig
from segwright.common.output_directory import OutputDirectory
from segwright.data.imagenet_s.benchmark import SUBSETS, get_subset_class_names
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import SegmentationDataset
from segwright.data.imagenet_s.dataset_info import DatasetInfo, infer_dataset_info, read_class_names
from segwright.data.imagenet_s.layouts import resolve_stored_class_file
from segwright.data.imagenet_s.palette import resolve_class_colors
from segwright.data.imagenet_s.prepare import PrepareConfig, prepare_dataset
from segwright.data.imagenet_s.splits import resolve_evaluation_split
from segwright.data.imagenet_s.synthetic import DEFAULT_IMAGE_COUNT, write_synthetic_dataset
from segwright.data.io.video import MAX_FRAME_RATE
from segwright.evaluate.check import DatasetCheck
from segwright.evaluate.imagenet_s.card import create_card
from segwright.evaluate.imagenet_s.check import create_dataset_check
from segwright.evaluate.imagenet_s.export import get_onnx_specs
from segwright.evaluate.imagenet_s.metric import SegmentationMetric
from segwright.evaluate.imagenet_s.predictor import ImagePredictor, resolve_class_names
from segwright.evaluate.imagenet_s.submission import MethodConfig
from segwright.evaluate.imagenet_s.writer import write_predictions
from segwright.evaluate.tasks import EvaluationRequest, Overrides, TaskSpec
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture


class InferenceConfig(Config):
    """The settings of `load_predictor`, `evaluate` and `export`."""

    model: SegmenterConfig = SegmenterConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()


class PredictionConfig(InferenceConfig):
    """The settings of `predict`."""

    submit: bool | None = None
    """Whether to write the benchmark's zip file. `null` means true for its test split."""
    method: MethodConfig = MethodConfig()
    frame_rate: Annotated[float, Field(ge=0.01, le=MAX_FRAME_RATE)] | None = None
    """The frame rate of overlay videos. `null` means the input's."""


class SyntheticDataConfig(Config):
    """The settings of `demo-data`."""

    images: int = DEFAULT_IMAGE_COUNT
    """The number of images to generate."""


def _open_dataset(predictor: ImagePredictor, request: EvaluationRequest) -> SegmentationDataset:
    config = predictor.config.data
    overrides = predictor.loaded.overrides
    if "data.class_file" not in overrides:
        config = resolve_stored_class_file(config)
    split = resolve_evaluation_split(config, request.split, request.get_split_context(predictor))
    class_names = resolve_class_names(predictor.loaded, read_class_names(config, split), request.data_root)
    if split.is_benchmark and len(class_names) - 1 in SUBSETS:  # its encoding is known, so no mask is scanned
        info = DatasetInfo(class_names, class_colors=resolve_class_colors(config, class_names))
    else:
        has_stored_values = not any(name.startswith("data.values") for name in overrides)
        info = infer_dataset_info(
            config, [split], request.accelerator, class_names, has_stored_values=has_stored_values
        )
    return SegmentationDataset(split, config, info)


def _create_metric(
    predictor: ImagePredictor, dataset: SegmentationDataset, request: EvaluationRequest
) -> SegmentationMetric:
    record_samples = request.output_directory is not None
    return SegmentationMetric(predictor, dataset, request.accelerator, record_samples=record_samples)


def _read_checkpoint(path: Path, overrides: Overrides) -> tuple[Checkpoint, Overrides]:
    """Skip `_complete_metadata`, so that a dataset can name the classes of a file that stores no names."""
    return models.read_checkpoint(path, "imagenet_s"), overrides


def _complete_metadata(checkpoint: Checkpoint) -> Checkpoint:
    """Add the class names of the ImageNet-S subset that has the checkpoint's number of classes, if there is one."""
    config = models.get_model_config(checkpoint, {})
    subset = MODELS[config.architecture].infer_model_io(config, checkpoint).num_classes - 1
    return checkpoint.replace_metadata(class_names=get_subset_class_names(subset)) if subset in SUBSETS else checkpoint


def _check_dataset(overrides: Overrides, _scratch_directory: Path, accelerator: Accelerator) -> DatasetCheck:
    config = apply_overrides_with_architecture(InferenceConfig(), overrides, MODELS)
    return create_dataset_check(config.data, accelerator)


def _prepare_dataset(source: Path, outputs: OutputDirectory, overrides: Overrides, accelerator: Accelerator) -> str:
    if not accelerator.is_main_process:
        return ""
    return prepare_dataset(source, outputs, PrepareConfig().apply_overrides(overrides))


def _write_synthetic_data(directory: Path, seed: int, config: SyntheticDataConfig) -> None:
    write_synthetic_dataset(directory, seed, config.images)


TASK = TaskSpec(
    config_class=InferenceConfig,
    create_predictor=ImagePredictor,
    open_dataset=_open_dataset,
    create_metric=_create_metric,
    prediction_config_class=PredictionConfig,
    read_checkpoint=_read_checkpoint,
    complete_metadata=_complete_metadata,
    write_predictions=write_predictions,
    check_dataset=_check_dataset,
    prepare_dataset=_prepare_dataset,
    synthetic_data_config_class=SyntheticDataConfig,
    write_synthetic_data=_write_synthetic_data,
    get_onnx_specs=get_onnx_specs,
    create_card=create_card,
)
