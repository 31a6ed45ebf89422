"""Random augmentations of a sequence of count images."""

import numpy as np

from segwright.data.esr.config import AugmentConfig
from segwright.data.esr.counts import Flips, accumulate_counts, compute_cell_indices
from segwright.data.esr.streams.events import Size


def sample_flips(config: AugmentConfig, rng: np.random.Generator) -> Flips:
    """Return the flips of one sequence."""
    return Flips(*(rng.random(3) < (config.horizontal, config.vertical, config.polarity)).tolist())


def sample_pauses(length: int, config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    """Return a boolean mask (length,) of the paused windows, from a Markov chain that starts without a pause."""
    is_paused = np.zeros(length, bool)
    if config.pause:
        for index in range(1, length):
            is_paused[index] = rng.random() < (config.stay_paused if is_paused[index - 1] else config.pause)
    return is_paused


def sample_noise(
    length: int, events_per_window: int, sensor_size: Size, image_size: Size, rng: np.random.Generator
) -> np.ndarray:
    """Return float32 counts (length, 2, *image_size) of events that are uniform on a sensor of `sensor_size`."""
    y, x, polarities = (rng.integers(limit, size=length * events_per_window) for limit in (*sensor_size, 2))
    ranges = events_per_window * (np.arange(length)[:, None] + [0, 1])
    return accumulate_counts(compute_cell_indices(x, y, polarities > 0, sensor_size, image_size), ranges, image_size)


def crop_randomly(
    inputs: np.ndarray, targets: np.ndarray, crop_size: np.ndarray, rng: np.random.Generator, scale: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same region of the scene from `inputs` (..., h, w) and `targets` (..., H, W).

    It can start at any pixel of `inputs`, because ESR's padding puts the input pixels at any phase of its strides.

    Args:
        inputs: Count images.
        targets: Count images that are `scale` times as large, apart from the rounding of a level's size.
        crop_size: Height and width of the region in `targets`. It is rounded down to a multiple of `scale`.
        rng: Draws the position.
        scale: See `targets`.
    """
    input_crop_size = np.maximum(crop_size // scale, 1)
    target_crop_size = scale * input_crop_size
    input_size = np.array(inputs.shape[-2:])
    target_size = np.array(targets.shape[-2:])
    input_start = rng.integers(input_size - input_crop_size + 1)
    target_center = (input_start + input_crop_size / 2) * target_size / input_size
    target_start = np.rint(target_center - target_crop_size / 2).astype(int).clip(0, target_size - target_crop_size)
    return _crop_images(inputs, input_start, input_crop_size), _crop_images(targets, target_start, target_crop_size)


def _crop_images(images: np.ndarray, start: np.ndarray, size: np.ndarray) -> np.ndarray:
    return images[..., start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
