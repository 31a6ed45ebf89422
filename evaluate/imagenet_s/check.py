"""Describe a dataset of images and masks for `segwright check`."""

from functools import partial

import numpy as np
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.errors import UserError
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import CropDataset, SegmentationDataset
from segwright.data.imagenet_s.dataset_info import infer_dataset_info
from segwright.data.imagenet_s.layouts import find_split
from segwright.data.imagenet_s.samples import Split
from segwright.data.imagenet_s.splits import resolve_training_splits
from segwright.data.splits import SplitContext
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.imagenet_s.visualize import MaskVisualizer


def create_dataset_check(config: DataConfig, accelerator: Accelerator) -> DatasetCheck:
    """Validate the masks, and return the training and validation splits as training would read them."""
    splits = _resolve_splits(config, accelerator)
    info = infer_dataset_info(config, list(splits.values()), accelerator)
    visualizer = MaskVisualizer(info.class_names, info.class_colors, apply_exif=True)
    checks = {}
    for name, split in splits.items():
        dataset = SegmentationDataset(split, config, info)
        draw_sample = partial(_draw_validation_sample, dataset, visualizer)
        if name == "train":
            draw_sample = partial(_draw_training_sample, CropDataset(split, config, info), visualizer)
        checks[name] = SplitCheck(dataset.names, partial(_read_sample, dataset), draw_sample)
    summary = f"Validation is on {splits['val'].description}."
    if "train" not in splits:
        summary += " There is no training split, so the data can only be evaluated."
    return DatasetCheck(info.class_names, "pixels", checks, summary)


def _resolve_splits(config: DataConfig, accelerator: Accelerator) -> dict[str, Split]:
    """Return `train` and `val`, or only `val` for a dataset that has no training images."""
    try:
        train_split, val_split = resolve_training_splits(config, SplitContext(accelerator, is_checking=True))
    except UserError:
        has_training_split = config.train_split != "train" or find_split(config, "train") is not None
        only_split = None if has_training_split else find_split(config, config.val_split or "val")
        if only_split is None:
            raise
        return {"val": only_split}
    return {"train": train_split, "val": val_split}


def _draw_training_sample(dataset: CropDataset, visualizer: MaskVisualizer, index: int) -> Image:
    pixels, labels = dataset.load_sample(index, np.random.default_rng(index))
    return visualizer.draw_sample(pixels, labels)


def _draw_validation_sample(dataset: SegmentationDataset, visualizer: MaskVisualizer, index: int) -> Image:
    pixels, record = dataset.load_sample(index)
    assert record.labels is not None
    return visualizer.draw_sample(pixels, record.labels)


def _read_sample(dataset: SegmentationDataset, index: int) -> np.ndarray:
    """Return the pixel count of each class."""
    _, record = dataset.load_sample(index)
    assert record.labels is not None
    # The shift moves the ignored label, -1, into a bin that is then dropped.
    return np.bincount(record.labels.ravel() + 1, minlength=len(dataset.info.class_names) + 1)[1:]
