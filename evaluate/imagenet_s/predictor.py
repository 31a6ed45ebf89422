"""Predict a class for each pixel of an image."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.data.imagenet_s.benchmark import SUBSETS, get_subset_class_names, is_benchmark_image
from segwright.data.imagenet_s.config import VALUE_RANGE_SETTING, DataConfig
from segwright.data.imagenet_s.dataset import ImageBatch, ImageRecord
from segwright.data.imagenet_s.dataset_info import create_numbered_class_names
from segwright.data.imagenet_s.palette import ClassColors, resolve_class_colors
from segwright.data.imagenet_s.preprocess import get_max_res, needs_windows, preprocess_image, stack_images
from segwright.data.io.images import MAX_ASPECT, convert_to_rgb, has_16_bit_channels, open_multi_frame_image, read_image
from segwright.data.io.value_range import ValueRange
from segwright.evaluate.imagenet_s.visualize import MaskVisualizer
from segwright.evaluate.imagenet_s.windows import WindowedImage
from segwright.evaluate.predictor import LoadedModel, Predictor, check_array
from segwright.models.imagenet_s.labels import (
    compute_full_size_probabilities,
    full_size_labels,
    get_argmax_size,
    resize_to_nearest,
)

type ImageInput = np.ndarray | Image.Image | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class SegmentationResult:
    """The prediction for one image.

    Attributes:
        labels: The class id of each pixel, as an int16 array of shape (H, W).
        class_names: The names by class id.
    """

    labels: np.ndarray
    class_names: tuple[str, ...] = field(repr=False)
    _compute_probabilities: Callable[[], Tensor] = field(repr=False)
    _record: ImageRecord = field(repr=False)
    _class_colors: ClassColors = field(repr=False)
    _value_range: ValueRange | None = field(repr=False)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Each pixel's class probabilities, as a float32 array of shape (num_classes, H, W). Computed on first use."""
        return self._compute_probabilities().cpu().numpy()

    def to_image(self) -> Image.Image:
        """Return the labels drawn over the upright image, with a legend."""
        visualizer = MaskVisualizer(self.class_names, self._class_colors, self._record.apply_exif, self._value_range)
        return visualizer.draw_overlay(self._record.source, self.labels)


class ImagePredictor(Predictor[ImageBatch, SegmentationResult]):
    """The predictor of the task `imagenet_s`. It keeps no state between calls."""

    def __init__(self, loaded: LoadedModel[Any, Any]) -> None:
        super().__init__(loaded)
        self._data_config: DataConfig = loaded.config.data
        if self._data_config.subset and not self._data_config.classes:
            subset_names = get_subset_class_names(self._data_config.subset)
            self.class_names = resolve_class_names(loaded, subset_names, f"data.subset={self._data_config.subset}")
        else:
            self.class_names = resolve_class_names(loaded, self._data_config.classes, "data.classes")
        self.has_placeholder_names = self.class_names == create_numbered_class_names(len(self.class_names))

    @cached_property
    def class_colors(self) -> ClassColors:
        """Each class's color from `data.palette` or from the weights, or None if it is drawn in a generated one."""
        return resolve_class_colors(self._data_config, self.class_names)

    def get_exported_settings(self) -> dict[str, Any]:
        """Return `data.palette` as `class_colors`, since it may name a local file."""
        return {"class_colors": list(self.class_colors)} if self._data_config.palette else {}

    def predict(self, image: ImageInput) -> SegmentationResult:
        """Return the labels that `segwright predict` writes for the same image.

        Args:
            image: RGB pixels as a uint8 array of shape (H, W, 3), a Pillow image in any mode, or the path of an image
                file. The last two are rotated by their EXIF orientation, as `data.exif` specifies.
        """
        return super().predict(image)

    def preprocess(self, image: ImageInput) -> ImageBatch:
        """Return the batch of one image. See `predict`."""
        path = _get_image_path(image)
        apply_exif = self._data_config.should_apply_exif(path is not None and is_benchmark_image(path))
        rgb_image = _decode_image(image, apply_exif, self._data_config.value_range)
        # Without `apply_exif`, `to_image` needs the file's orientation in order to draw the image upright.
        source = path if path is not None and not apply_exif and path.is_file() else rgb_image
        record = ImageRecord(0, (rgb_image.height, rgb_image.width), source, apply_exif, decoded_image=rgb_image)
        pixels = preprocess_image(rgb_image, self._data_config.short_side, self._data_config.min_scale)
        return ImageBatch(stack_images([pixels]), [record])

    def run_model(self, batch: ImageBatch) -> Tensor:
        """Return float32 logits of shape (batch, num_classes, h, w).

        The logits of windows and votes are never held at once. Then the result is each image's int16 labels at its
        original size, flattened and concatenated.
        """
        if not needs_windows(batch.images.shape[2:], self._data_config):
            return self.call_model(batch.images)
        labels = [
            resize_to_nearest(self._open_windows(record).compute_labels()[None], record.original_size).flatten()
            for record in batch.records
        ]
        return torch.cat(labels)

    def postprocess(self, output: Tensor, batch: ImageBatch) -> list[SegmentationResult]:
        """Return each image's labels at its original size."""
        config = self._data_config
        is_windowed = needs_windows(batch.images.shape[2:], config)
        max_res = get_max_res(config)
        pixel_counts = [math.prod(record.original_size) for record in batch.records]
        image_outputs = torch.split(output, pixel_counts) if is_windowed else output.unbind()
        results = []
        for image_output, record in zip(image_outputs, batch.records, strict=True):
            size = record.original_size
            if is_windowed:
                labels = image_output.view(size)
                compute_probabilities = partial(self._compute_windowed_probabilities, record)
            else:
                labels = full_size_labels(image_output, size, max_res).cpu()
                compute_probabilities = partial(compute_full_size_probabilities, image_output, size, max_res)
            result = SegmentationResult(
                labels.numpy(), self.class_names, compute_probabilities, record, self.class_colors, config.value_range
            )
            results.append(result)
        return results

    def _open_windows(self, record: ImageRecord) -> WindowedImage:
        """The windows are cut from the original image, so that a scale above 1 adds detail."""
        config = self._data_config
        image = record.decoded_image or record.source
        if isinstance(image, Path):
            image = read_image(image, record.apply_exif, config.value_range, VALUE_RANGE_SETTING)
        output_size = get_argmax_size(record.original_size, get_max_res(config))
        size_multiple = self.model.feature_stride if self.model.config.head == "linear" else 1
        return WindowedImage(image, output_size, config, self.call_model, size_multiple)

    def _compute_windowed_probabilities(self, record: ImageRecord) -> Tensor:
        with self.inference_context():
            return resize_to_nearest(self._open_windows(record).compute_probabilities(), record.original_size)


def resolve_class_names(
    loaded: LoadedModel[Any, Any], expected_names: tuple[str, ...], source: object
) -> tuple[str, ...]:
    """Return the model's class names.

    Args:
        loaded: The model. If its file has no names, they are those of ImageNet-S or are numbered.
        expected_names: The names that a dataset or a setting gives, if any. They replace names that the file does not
            store. If they contradict it, the class ids would have another meaning, and `UserError` is raised.
        source: The origin of `expected_names`, for the error message.
    """
    num_classes: int = loaded.model.num_classes
    stored_names = loaded.metadata.class_names
    numbered_names = create_numbered_class_names(num_classes)
    default_names = get_subset_class_names(num_classes - 1) if num_classes - 1 in SUBSETS else numbered_names
    model_names = stored_names or default_names
    if not expected_names:
        return model_names
    has_explicit_names = stored_names not in ((), numbered_names)
    if len(expected_names) != num_classes or (has_explicit_names and expected_names != stored_names):
        raise UserError(
            f"{loaded.path}: predicts {num_classes} classes ({format_list(model_names, 4)}), but {source} has "
            f"{len(expected_names)} ({format_list(expected_names, 4)}). Use weights that were trained on these "
            "classes, in this order."
        )
    return expected_names


def _get_image_path(image: ImageInput) -> Path | None:
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, ImageFile.ImageFile) and image.filename:
        return Path(os.fsdecode(image.filename))
    return None


def _decode_image(image: ImageInput, apply_exif: bool, value_range: ValueRange | None) -> Image.Image:
    """Return an RGB image that shares no memory with `image`."""
    path = _get_image_path(image)
    if path is not None and (not isinstance(image, Image.Image) or _has_lost_low_bytes(image, path)):
        return read_image(path, apply_exif, value_range, VALUE_RANGE_SETTING)
    if isinstance(image, Image.Image):
        _check_image_size(image.height, image.width)
        try:
            rgb_image = convert_to_rgb(image, path or "image", apply_exif, value_range, VALUE_RANGE_SETTING)
        except (ValueError, OSError) as error:
            raise UserError(f"image: cannot convert the Pillow image of mode {image.mode} to RGB: {error}.") from None
        return rgb_image.copy() if rgb_image is image else rgb_image
    pixels = check_array("image", image, ("H", "W", 3), np.uint8)
    _check_image_size(pixels.shape[0], pixels.shape[1])
    return Image.fromarray(pixels)


def _has_lost_low_bytes(image: Image.Image, path: Path) -> bool:
    """Return whether `image` is what Pillow has decoded from a file with 16-bit channels, and is unmodified."""
    if image.format not in ("PNG", "TIFF", "PPM") or not path.is_file():
        return False
    with open_multi_frame_image(path, "an image") as stored_image:
        if not has_16_bit_channels(stored_image) or has_16_bit_channels(image):
            return False
        return stored_image.tobytes() == image.tobytes()


def _check_image_size(height: int, width: int) -> None:
    """The short side is scaled to `data.short_side`, so an extreme aspect ratio would give a huge model input."""
    if min(height, width) == 0 or max(height, width) > MAX_ASPECT * min(height, width):
        raise UserError(
            f"image: expected a non-empty image with an aspect ratio of at most {MAX_ASPECT} to 1, "
            f"got height {height} and width {width}."
        )
