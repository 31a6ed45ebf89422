"""Convert decoded images to model inputs. Evaluation, validation and prediction all use these functions.

Resizing is Pillow's bilinear filter, which the published scores require. The model normalizes the pixel values.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segwright.data.imagenet_s.config import DataConfig

MIN_INPUT_LENGTH = 32  # pixels; the largest stride of a backbone
DEFAULT_WINDOW = 448  # for images at their own resolution; a multiple of every patch size and stride


def compute_input_size(image_size: tuple[int, int], short_side: int | None, min_scale: float = 0) -> tuple[int, int]:
    """Return the (height, width) of the result of `preprocess_image`, for an image of (height, width) `image_size`."""
    if short_side is None:
        return image_size
    height, width = image_size
    short_side = max(short_side, int(min_scale * min(image_size)))
    return short_side * height // min(image_size), short_side * width // min(image_size)


def get_window_length(config: DataConfig) -> int | None:
    """Return the maximum length of a window in input pixels, or None if inputs are never split."""
    return config.window or (DEFAULT_WINDOW if config.short_side is None else None)


def get_max_res(config: DataConfig) -> int:
    """Return `data.max_res`, or 0 for images at their own resolution, whose thin objects it would remove."""
    return 0 if config.short_side is None or config.min_scale else config.max_res


def needs_windows(input_size: Sequence[int], config: DataConfig) -> bool:
    """Return whether a model input of this (height, width) is composed from windows or votes, or must be enlarged."""
    has_votes = config.vote_flip or config.vote_scales != (1,)
    is_too_large = max(input_size) > (get_window_length(config) or math.inf)
    return has_votes or is_too_large or min(input_size) < MIN_INPUT_LENGTH


def preprocess_image(image: np.ndarray | Image.Image, short_side: int | None, min_scale: float = 0) -> np.ndarray:
    """Resize an image for the model, and keep its aspect ratio.

    Args:
        image: RGB pixels, as a uint8 array of shape (height, width, 3) or as a Pillow image in mode RGB.
        short_side: The length of the result's shorter axis. None keeps the image's size.
        min_scale: The lowest factor of the resize. For a large image, it overrides `short_side`.

    Returns:
        uint8 array of shape (input_height, input_width, 3).
    """
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    input_height, input_width = compute_input_size((image.height, image.width), short_side, min_scale)
    return np.asarray(image.resize((input_width, input_height), Image.Resampling.BILINEAR))


def stack_images(images: Sequence[np.ndarray]) -> Tensor:
    """Stack uint8 arrays of one shape (height, width, 3) into a channels-last tensor (batch, 3, height, width)."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
