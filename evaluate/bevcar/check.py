"""The BEVCar-specific steps of `segwright check`."""

from functools import partial
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.allocator import reuse_freed_memory
from segwright.common.errors import UserError, format_list, skip_on_data_error, wrap_write_errors
from segwright.data.bevcar.calibration import LABELS_DIRECTORY
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.bevcar.nuscenes.radar import read_radar_pcd
from segwright.data.bevcar.rig.layout import find_class_names, is_rig_directory
from segwright.data.bevcar.rig.scene import POSES_FILE_NAME
from segwright.data.bevcar.rig.tables import RADAR_SUFFIXES, read_radar_table
from segwright.data.io.images import IMAGE_SUFFIXES, open_image
from segwright.data.parallel import map_across_processes
from segwright.data.splits import SplitContext, resolve_splits
from segwright.evaluate.bevcar.calibration_overlay import draw_calibration_overlay
from segwright.evaluate.bevcar.config import InferenceConfig
from segwright.evaluate.bevcar.datasets import open_split, open_training_splits
from segwright.evaluate.bevcar.visualize import draw_overview
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.tasks import Overrides
from segwright.models.bevcar.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture


def describe_dataset(overrides: Overrides, _scratch_directory: Path, accelerator: Accelerator) -> DatasetCheck:
    """Return the splits to check. A rig without labels has only the split "all"."""
    reuse_freed_memory(accelerator.device)
    config = apply_overrides_with_architecture(InferenceConfig(), overrides, MODELS)
    data_config = config.data
    model_config = config.model
    assert data_config.root is not None
    has_labels = True
    if is_rig_directory(data_config.root):
        class_names = model_config.class_names or find_class_names(
            data_config.root, data_config.categories, require_labels=False
        )
        model_config = model_config.apply_overrides({"class_names": class_names})
        has_labels = bool(class_names)

    full_dataset = open_split(data_config, "all", model_config, require_labels=False)
    datasets: dict[str, BevDataset] = {}
    if has_labels:
        with skip_on_data_error():
            resolve = partial(resolve_splits, context=SplitContext(accelerator, is_checking=True))
            train_dataset, val_dataset, _ = open_training_splits(data_config, model_config, resolve, reads_images=True)
            datasets = {data_config.train_split: train_dataset, data_config.val_split: val_dataset}
    datasets = datasets or {"all": full_dataset}
    splits = {}
    for split, dataset in datasets.items():
        draw_sample = partial(_draw_sample, dataset, augment=split == data_config.train_split)
        read_sample = partial(_read_sample, dataset.copy_without_inputs())
        splits[split] = SplitCheck(dataset.names, read_sample, draw_sample)
    classes = next(iter(datasets.values())).classes
    summary = (
        f"{full_dataset.describe_protocol()['data']}. Cameras: {format_list(full_dataset.cameras, 12)}. "
        f"Labels: {format_list(classes, 12) or 'none'}."
    )
    extra_directories = {"calibration": partial(_write_calibration_overlays, full_dataset, accelerator)}
    return DatasetCheck(classes, "cells", splits, summary, extra_directories, has_overlapping_classes=True)


def _read_sample(dataset: BevDataset, index: int) -> np.ndarray:
    try:
        sample = dataset.load_sample(index)
    except UserError:  # it names only the first invalid file
        for path in dataset.get_source_files(index):
            with skip_on_data_error():
                _read_sensor_file(path)
        raise
    labeled = sample.labeled.numpy()
    return np.array([np.count_nonzero(mask & labeled) for mask in (*sample.labels.numpy(), labeled)])


def _read_sensor_file(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES and LABELS_DIRECTORY not in path.parts[-3:]:
        with open_image(path, "an image") as image:
            image.load()
    elif suffix == ".pcd":
        read_radar_pcd(path)
    elif suffix in RADAR_SUFFIXES and path.name != POSES_FILE_NAME:
        read_radar_table(path)


def _draw_sample(dataset: BevDataset, index: int, *, augment: bool) -> Image:
    batch = dataset.collate([dataset.load_sample(index, np.random.default_rng(index) if augment else None)])
    return draw_overview(batch, None, dataset.classes, dataset)


def _write_calibration_overlays(dataset: BevDataset, accelerator: Accelerator, directory: Path) -> None:
    """Write one image per scene, for its first frame."""
    first_indices: dict[str, int] = {}
    for index, (scene, _) in enumerate(dataset.scene_frame_ids):
        first_indices.setdefault(scene, index)

    def write_overlay(scene: str) -> None:
        overlay = draw_calibration_overlay(dataset, first_indices[scene])
        path = directory / f"{scene}.jpg"
        with wrap_write_errors(path):  # `directory` is staged, so the write need not be atomic
            path.parent.mkdir(parents=True, exist_ok=True)
            overlay.save(path, quality=92, subsampling=0)

    map_across_processes("drawing calibrations", write_overlay, list(first_indices), accelerator)
