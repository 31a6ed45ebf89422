"""Choose the resolution of a model's input from the size of the images and the thickness of their objects."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from accelerate import Accelerator

from segwright.data.imagenet_s.dataset import CropDataset
from segwright.data.parallel import map_across_processes

MAX_MEASURED_MASKS = 100
# Lengths in input pixels
MIN_SHORT_SIDE = 252
MAX_SHORT_SIDE = 448
TARGET_THICKNESS = 14  # one patch of DINOv2
MAX_UPSCALE = 1.25
MAX_DOWNSCALE = 1.25  # of images with objects that are thinner than `TARGET_THICKNESS`


def measure_thicknesses(dataset: CropDataset, accelerator: Accelerator) -> list[float]:
    """Return the classes' thicknesses in ascending order, as fractions of the short side. All ranks must call this.

    A class's thickness is twice its area over the length of its outline: the width of a line, or the radius of a disc.
    It is measured in evenly spaced masks. A class without an outline in them is left out.
    """
    class_count = len(dataset.info.class_names)
    indices = range(0, len(dataset.names), math.ceil(len(dataset.names) / MAX_MEASURED_MASKS))
    measurements = map_across_processes(
        "measuring objects",
        lambda index: _measure_classes(dataset.read_labels(index), class_count),
        indices,
        accelerator,
    )
    areas, outline_lengths = np.sum(measurements, axis=0)
    has_outline = outline_lengths > 0
    return sorted((2 * areas[has_outline] / outline_lengths[has_outline]).tolist())


def choose_short_side(image_sizes: Sequence[tuple[int, int]], min_thickness: float) -> int | None:
    """Return `data.short_side` for images of these (height, width), and the first of `measure_thicknesses`."""
    required_short_side = TARGET_THICKNESS / min_thickness
    # Pixels are counted instead of images, so that many small images do not remove the thin objects of large ones.
    large_pixel_count = sum(math.prod(size) for size in image_sizes if min(size) > MAX_DOWNSCALE * MAX_SHORT_SIDE)
    if required_short_side > MAX_SHORT_SIDE and 2 * large_pixel_count > sum(map(math.prod, image_sizes)):
        return None
    image_short_side = statistics.median(min(size) for size in image_sizes)
    short_side = max(min(required_short_side, MAX_UPSCALE * image_short_side, MAX_SHORT_SIDE), MIN_SHORT_SIDE)
    return TARGET_THICKNESS * round(short_side / TARGET_THICKNESS)


def choose_min_scale(image_sizes: Sequence[tuple[int, int]], thicknesses: Sequence[float], short_side: int) -> float:
    """Return `data.min_scale`. The arguments are the images' (height, width), `measure_thicknesses` and the setting.

    If every class but the thickest is thin, as cracks or wires on a background are, a stronger reduction than in
    training would erase all that the model predicts. Otherwise the result is 0: a larger image is assumed to show a
    similar scene, whose objects have the trained size after the resize to `short_side`.
    """
    if len(thicknesses) < 2 or thicknesses[-2] * short_side >= TARGET_THICKNESS:
        return 0
    training_scale = short_side / max(min(size) for size in image_sizes)
    return math.floor(100 * min(training_scale, MAX_UPSCALE)) / 100


def _measure_classes(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's area and outline length, of shape (2, class_count).

    They are in units of the short side, and are weighted by the pixel count. Otherwise a line in a tiny image, which is
    thick in those units, would outweigh the thin lines of large images.
    """
    bin_indices = labels + 1  # the ignored label is -1
    areas = np.bincount(bin_indices.ravel(), minlength=class_count + 1)
    outline_lengths = np.zeros_like(areas)
    for first, second in ((bin_indices[1:], bin_indices[:-1]), (bin_indices[:, 1:], bin_indices[:, :-1])):
        is_edge = first != second
        outline_lengths += np.bincount(np.concatenate([first[is_edge], second[is_edge]]), minlength=class_count + 1)
    short_side = min(labels.shape)
    return labels.size * np.stack([areas[1:] / short_side**2, outline_lengths[1:] / short_side])
