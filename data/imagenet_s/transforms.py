"""Training augmentation. Resizing uses Pillow, as the published recipes do."""

import math

import numpy as np
from PIL import Image, ImageFilter
from torchvision.transforms.functional import adjust_brightness, adjust_contrast, adjust_hue, adjust_saturation

from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.preprocess import compute_input_size
from segwright.data.io.masks import find_distinct_values

MAX_CROP_ASPECT_RATIO = 4 / 3
CROP_ATTEMPTS = 10
JITTER_PROBABILITY = 0.8
_COLOR_ADJUSTMENTS = (adjust_brightness, adjust_contrast, adjust_saturation, adjust_hue)


def augment_sample(
    image: Image.Image, mask: np.ndarray, config: DataConfig, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Apply a random resized crop and flip to the image and the mask, and distort the image's colors.

    Args:
        image: In mode RGB.
        mask: Mask values of shape (height, width).
        config: The crop size and the augmentation strengths.
        rng: The only source of randomness.

    Returns:
        The image, and the int32 mask values. Both are `config.crop_size` pixels high and wide, or less if a scale
        below 1 makes the crop extend past the image.
    """
    if config.scale_range is None and config.short_side is not None:
        box = _sample_crop_box(image.width, image.height, config.min_area, rng)
    else:
        box = _sample_scaled_box(mask, config, rng)
    left, top, right, bottom = box
    image = image.crop((left, top, min(right, image.width), min(bottom, image.height)))
    crop_size = (
        math.ceil(config.crop_size * image.width / (right - left)),
        math.ceil(config.crop_size * image.height / (bottom - top)),
    )
    image = image.resize(crop_size, Image.Resampling.BILINEAR)
    cropped_mask = Image.fromarray(mask[top:bottom, left:right].astype(np.int32))
    mask = np.asarray(cropped_mask.resize(crop_size, Image.Resampling.NEAREST))
    if rng.random() < config.flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        mask = mask[:, ::-1]
    if config.jitter > 0 and rng.random() < JITTER_PROBABILITY:
        image = _jitter_colors(image, config.jitter, rng)
    if rng.random() < config.grey:
        image = image.convert("L").convert("RGB")
    if rng.random() < config.blur:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 2)))
    return image, mask


def sample_crop_offset(position: int, crop_length: int, length: int, rng: np.random.Generator) -> int:
    """Return the random start of a crop that contains `position`, on an axis of `length`; 0 if the crop is longer."""
    return max(min(position - int(rng.integers(crop_length)), length - crop_length), 0)


def _sample_scaled_box(mask: np.ndarray, config: DataConfig, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of a square that has `crop_size` pixels in a randomly rescaled model input."""
    height, width = mask.shape
    input_scale = min(compute_input_size((height, width), config.short_side, config.min_scale)) / min(height, width)
    min_factor, max_factor = sorted(config.scale_range or (1, 1))
    factor = math.exp(rng.uniform(math.log(min_factor), math.log(max_factor)))
    # A crop extends past the image only by the reduction, so that small images are enlarged instead of padded.
    max_length = int(min(height, width) / min(factor, 1))
    length = min(math.ceil(config.crop_size / (input_scale * factor)), max_length)
    if rng.random() < config.class_crops:
        pixel_index = rng.choice(np.flatnonzero(mask == rng.choice(find_distinct_values(mask))))
    else:
        pixel_index = rng.integers(mask.size)
    row, column = divmod(int(pixel_index), width)
    top = sample_crop_offset(row, length, height, rng)
    left = sample_crop_offset(column, length, width, rng)
    return left, top, left + length, top + length


def _jitter_colors(image: Image.Image, amplitude: float, rng: np.random.Generator) -> Image.Image:
    for index in rng.permutation(len(_COLOR_ADJUSTMENTS)):
        adjust_color = _COLOR_ADJUSTMENTS[index]
        offset = rng.uniform(-amplitude, amplitude)
        factor = offset / 4 if adjust_color is adjust_hue else 1 + offset
        image = adjust_color(image, factor)
    return image


def _sample_crop_box(width: int, height: int, min_area: float, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) by the rule of torchvision's `RandomResizedCrop`, but sampled from `rng`.

    If no sampled box fits into the image, the result is the largest centered box with a valid aspect ratio.
    """
    for _ in range(CROP_ATTEMPTS):
        area = width * height * rng.uniform(min_area, 1)
        aspect_ratio = MAX_CROP_ASPECT_RATIO ** rng.uniform(-1, 1)
        crop_width = round(math.sqrt(area * aspect_ratio))
        crop_height = round(math.sqrt(area / aspect_ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left = int(rng.integers(width - crop_width + 1))
            top = int(rng.integers(height - crop_height + 1))
            break
    else:
        crop_width = min(width, round(height * MAX_CROP_ASPECT_RATIO))
        crop_height = min(height, round(width * MAX_CROP_ASPECT_RATIO))
        left = (width - crop_width) // 2
        top = (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height
