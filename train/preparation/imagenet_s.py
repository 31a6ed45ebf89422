"""The datasets, the feature cache and the metadata of an image segmentation run."""

from functools import partial

from torch import Tensor

from segwright.common.checkpoint import ModelMetadata
from segwright.common.errors import format_list
from segwright.common.fingerprint import hash_text
from segwright.common.logging import log
from segwright.common.training_record import TrainingRecord
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import CropDataset, SegmentationDataset
from segwright.data.imagenet_s.dataset_info import DatasetInfo, infer_dataset_info
from segwright.data.imagenet_s.feature_cache import FeatureDataset, FeatureExtractor
from segwright.data.imagenet_s.splits import ImageSource, create_split
from segwright.data.imagenet_s.synthetic import write_synthetic_dataset
from segwright.data.imagenet_s.tiles import list_tiles
from segwright.models.imagenet_s.segmenter import PIXELS_PER_CELL, Segmenter
from segwright.train.engine.finetune import freeze_modules
from segwright.train.engine.setup import RunSetup


def open_datasets(config: DataConfig, setup: RunSetup) -> tuple[CropDataset, SegmentationDataset, TrainingRecord]:
    """Return the training and validation datasets, and their record. Without `data.root`, generate images first."""
    if config.root is None and config.generated_images > 0:
        root = setup.generate_data(partial(write_synthetic_dataset, image_count=config.generated_images))
        config = config.apply_overrides({"root": root})
    splits = setup.resolve_splits(ImageSource(config), config)
    train_split = create_split(splits.train)
    val_split = create_split(splits.val)
    info = infer_dataset_info(config, (train_split, val_split), setup.accelerator)
    class_list = format_list(info.class_names, 10)
    log.info(f"{len(info.class_names)} classes: {class_list}. Validating on {val_split.description}.")
    return CropDataset(train_split, config, info), SegmentationDataset(val_split, config, info), splits.record


def open_feature_cache(network: Segmenter, source: CropDataset, setup: RunSetup) -> FeatureDataset | None:
    """Return the crops of `source` with cached features, or None if the backbone trains or `data.cache_gb` is 0."""
    config = source.config
    freeze_modules(network, setup.config.train.freeze)
    if not config.cache_gb or any(parameter.requires_grad for parameter in network.backbone.parameters()):
        return None

    def compute_features(images: Tensor) -> Tensor:
        network.backbone.eval()
        with setup.accelerator.autocast():
            return network.compute_features(images.to(setup.accelerator.device))

    extractor = FeatureExtractor(compute_features, network.get_feature_shape, network.feature_stride, PIXELS_PER_CELL)
    tiles = list_tiles(source.read_image_sizes(), config, setup.config.train.seed)
    directory = setup.output_directory / "feature_cache"
    assert setup.data_files, "the splits are resolved"
    data_fingerprint = f"{hash_text(setup.data_files.to_json()['checksums']):x}"
    cache = FeatureDataset(source, tiles, extractor, directory, setup.config.train.seed, data_fingerprint)
    if not setup.is_resuming or setup.config.train.accept_changed_data:
        cache.clear_cache()  # it may be from other images or another backbone
        setup.accelerator.wait_for_everyone()
    log.info(
        f"The backbone is frozen. The features of {len(tiles):,} images or windows are computed on first use, which "
        f"makes the first steps slow, and are kept in {directory} (data.cache_gb={config.cache_gb:g}, "
        f"shards: {len(cache.shards)})."
    )
    return cache


def create_metadata(
    network: Segmenter, data_config: DataConfig, info: DatasetInfo, record: TrainingRecord
) -> ModelMetadata:
    """Return the metadata of the run's weights files. It refers to no pretrained weights, which loading never needs."""
    overrides = {"pretrained": False, "rf_source": None, "mean": network.mean, "std": network.std}
    model_config = network.config.apply_overrides(overrides).model_dump(mode="json")
    return ModelMetadata(
        "imagenet_s",
        model_config,
        info.get_preprocessing_metadata(data_config),
        info.class_names,
        training_record=record,
    )
