"""Datasets of augmented crops for training, and of entire images for evaluation and prediction."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError
from segwright.common.loader import Dataset
from segwright.data.imagenet_s.config import VALUE_RANGE_SETTING, DataConfig
from segwright.data.imagenet_s.dataset_info import DatasetInfo
from segwright.data.imagenet_s.labels import IGNORE_INDEX
from segwright.data.imagenet_s.mask_summary import read_mask_values
from segwright.data.imagenet_s.preprocess import compute_input_size, needs_windows, preprocess_image, stack_images
from segwright.data.imagenet_s.samples import Split
from segwright.data.imagenet_s.sizes import check_mask_size, read_image_size
from segwright.data.imagenet_s.transforms import augment_sample
from segwright.data.io.images import read_image


class CropBatch(NamedTuple):
    images: Tensor  # uint8, (batch, 3, crop_size, crop_size)
    labels: Tensor  # int16, (batch, crop_size, crop_size); -1 is ignored
    features: Tensor | None = None  # float16, (batch, rows, columns, channels): a frozen backbone's, if cached


@dataclass
class ImageRecord:
    """What accompanies a model input. It stays on the host."""

    index: int
    original_size: tuple[int, int]  # height and width before resizing
    source: Path | Image  # what to draw the labels over
    apply_exif: bool  # whether the input was rotated by the EXIF orientation of `source`
    labels: np.ndarray | None = None  # int16, of shape `original_size`
    decoded_image: Image | None = None  # what a caller passed, which may differ from the file `source`


class ImageBatch(NamedTuple):
    """Model inputs of one shape."""

    images: Tensor  # uint8, (batch, 3, height, width)
    records: list[ImageRecord]


class CropDataset(Dataset[CropBatch]):
    """Randomly augmented square crops with their labels."""

    def __init__(self, split: Split, config: DataConfig, info: DatasetInfo) -> None:
        self.names = split.names
        self.split = split
        self.config = config
        self.info = info
        self._pairs = split.pairs
        self._apply_exif = config.should_apply_exif(split.is_benchmark)
        self._label_converter = info.create_label_converter(config, split.is_benchmark)

    def load_sample(self, index: int, rng: np.random.Generator | None) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 pixels of shape (crop_size, crop_size, 3), and int16 labels of shape (crop_size, crop_size)."""
        assert rng is not None, "CropDataset is only for training, and needs a random generator"
        pair = self._pairs[index]
        image = read_image(pair.image_path, self._apply_exif, self.config.value_range, VALUE_RANGE_SETTING)
        mask = read_mask_values(pair, self.config, self._apply_exif)
        image, mask = augment_sample(image, mask, self.config, rng)
        labels = self._label_converter.convert_values(mask, pair)
        padding = [(0, self.config.crop_size - length) for length in labels.shape]
        return np.pad(np.asarray(image), [*padding, (0, 0)]), np.pad(labels, padding, constant_values=IGNORE_INDEX)

    def read_image_and_labels(self, index: int) -> tuple[Image, np.ndarray]:
        """Return an entire image, and its `read_labels`."""
        path = self._pairs[index].image_path
        return read_image(path, self._apply_exif, self.config.value_range, VALUE_RANGE_SETTING), self.read_labels(index)

    def read_labels(self, index: int) -> np.ndarray:
        """Return the int16 labels of an entire image, of shape (height, width)."""
        pair = self._pairs[index]
        return self._label_converter.convert_values(read_mask_values(pair, self.config, self._apply_exif), pair)

    def read_image_sizes(self) -> list[tuple[int, int]]:
        """Return each image's (height, width), from its header."""
        return [read_image_size(pair.image_path, self._apply_exif) for pair in self._pairs]

    def collate(self, samples: list[tuple[np.ndarray, np.ndarray]]) -> CropBatch:
        """Return the samples as one batch."""
        images, labels = zip(*samples, strict=True)
        return CropBatch(stack_images(images), torch.from_numpy(np.stack(labels)))

    def count_labels(self, batch: CropBatch) -> Tensor:
        """Return the number of pixels of each class, as an int64 tensor of shape (num_classes,)."""
        return batch.labels[batch.labels >= 0].bincount(minlength=len(self.info.class_names))


class ImageDataset(Dataset[list[ImageBatch]]):
    """Preprocessed images without labels."""

    gpu_batch_size = 32

    def __init__(self, names: Sequence[str], paths: Sequence[Path], config: DataConfig, is_benchmark: bool) -> None:
        self.names = names
        self.paths = paths
        self.config = config
        self.apply_exif = config.should_apply_exif(is_benchmark)
        self._input_sizes: dict[int, tuple[int, int]] = {}

    def load_sample(self, index: int, rng: np.random.Generator | None = None) -> tuple[np.ndarray, ImageRecord]:
        """Return the result of `preprocess_image`, and the image's record."""
        image = read_image(self.paths[index], self.apply_exif, self.config.value_range, VALUE_RANGE_SETTING)
        record = ImageRecord(index, (image.height, image.width), self.paths[index], self.apply_exif)
        return preprocess_image(image, self.config.short_side, self.config.min_scale), record

    def get_batch_key(self, index: int) -> Hashable:
        """Return the model input's (height, width) from the file header. `load_sample` reports an unreadable file.

        An image that is predicted in windows gets a key of its own, since a batch would only take memory.
        """
        if index not in self._input_sizes:
            with suppress(UserError):
                image_size = read_image_size(self.paths[index], self.apply_exif)
                self._input_sizes[index] = compute_input_size(image_size, self.config.short_side, self.config.min_scale)
        input_size = self._input_sizes.get(index)
        return index if input_size and needs_windows(input_size, self.config) else input_size

    def collate(self, samples: list[tuple[np.ndarray, ImageRecord]]) -> list[ImageBatch]:
        """Return one batch for each run of samples with the same shape. With `get_batch_key`, there is only one."""
        batches = []
        for _, group in groupby(samples, key=lambda sample: sample[0].shape):
            images, records = zip(*group, strict=True)
            batches.append(ImageBatch(stack_images(images), list(records)))
        return batches

    def iterate_passes(
        self, indices: list[int], batch: list[ImageBatch]
    ) -> Iterator[tuple[ImageBatch, list[ImageRecord]]]:
        """Yield each batch of one shape, with its records as the targets."""
        for image_batch in batch:
            yield image_batch, image_batch.records


class SegmentationDataset(ImageDataset):
    """Preprocessed images with labels at their original size."""

    def __init__(self, split: Split, config: DataConfig, info: DatasetInfo) -> None:
        super().__init__(split.names, [pair.image_path for pair in split.pairs], config, split.is_benchmark)
        self.split = split
        self.overlap = split.overlap
        self.info = info
        self._label_converter = info.create_label_converter(config, split.is_benchmark)

    def load_sample(self, index: int, rng: np.random.Generator | None = None) -> tuple[np.ndarray, ImageRecord]:
        """Return the result of `preprocess_image`, and the image's record with its labels."""
        image, record = super().load_sample(index)
        pair = self.split.pairs[index]
        mask = read_mask_values(pair, self.config, self.apply_exif)
        check_mask_size(pair, record.original_size, mask.shape, self.apply_exif)
        record.labels = self._label_converter.convert_values(mask, pair)
        return image, record
