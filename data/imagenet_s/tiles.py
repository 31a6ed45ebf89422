"""Divide training images into tiles of at most `data.window` input pixels along each axis."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.preprocess import compute_input_size, get_window_length


class Tile(NamedTuple):
    """A rectangle in the pixels of the model input, which is the image after its resize to `data.short_side`."""

    image_index: int
    top: int
    left: int
    height: int
    width: int


def list_tiles(image_sizes: Sequence[tuple[int, int]], config: DataConfig, seed: int = 0) -> list[Tile]:
    """Return tiles that cover each image of size (height, width). An image that fits into one window is one tile.

    If there are more than `config.max_windows`, the result is a random subset, which `seed` selects.
    """
    rectangles = {size: _list_rectangles(size, config) for size in set(image_sizes)}
    tile_count = sum(len(rectangles[size]) for size in image_sizes)
    is_selected = np.random.default_rng(seed).permutation(tile_count) < (config.max_windows or tile_count)
    tiles = (Tile(index, *rectangle) for index, size in enumerate(image_sizes) for rectangle in rectangles[size])
    return list(compress(tiles, is_selected))


def measure_tiles(image_sizes: Sequence[tuple[int, int]], config: DataConfig) -> tuple[int, int]:
    """Return the number of tiles that cover the images, and the sum of their pixel counts."""
    tile_count = 0
    pixel_count = 0
    for size, image_count in Counter(image_sizes).items():
        rectangles = _list_rectangles(size, config)
        tile_count += image_count * len(rectangles)
        pixel_count += image_count * sum(height * width for _, _, height, width in rectangles)
    return tile_count, pixel_count


def _list_rectangles(image_size: tuple[int, int], config: DataConfig) -> list[tuple[int, int, int, int]]:
    """Return the top, left, height and width of each tile of one image."""
    window = get_window_length(config)
    input_height, input_width = compute_input_size(image_size, config.short_side, config.min_scale)
    height = min(input_height, window or input_height)
    width = min(input_width, window or input_width)
    offsets = product(_list_offsets(input_height, height), _list_offsets(input_width, width))
    return [(top, left, height, width) for top, left in offsets]


def _list_offsets(length: int, tile_length: int) -> list[int]:
    offsets: list[int] = np.linspace(0, length - tile_length, math.ceil(length / tile_length)).astype(int).tolist()
    return offsets
