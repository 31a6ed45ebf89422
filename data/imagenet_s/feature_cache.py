"""Training crops of a frozen backbone's features, which are computed on first use and stored on disk.

If the features exceed `data.cache_gb`, the tiles are divided into random shards that fit. The run trains on one shard
after another, and each replaces the previous one on disk. A file's contents depend only on the backbone and the tile,
so any rank may write it, and a missing file changes no result.
"""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.io import atomic_write
from segwright.common.loader import CacheStatistics, Dataset
from segwright.data.imagenet_s.dataset import CropBatch, CropDataset
from segwright.data.imagenet_s.labels import IGNORE_INDEX
from segwright.data.imagenet_s.preprocess import preprocess_image
from segwright.data.imagenet_s.tiles import Tile
from segwright.data.imagenet_s.transforms import sample_crop_offset

CLASS_POINT_COUNT = 64  # the stored positions of each class in a tile, for `data.class_crops`
MIN_CROP_CELLS = 2  # batch norm needs several values
_FILE_OVERHEAD_BYTES = 8192  # of a tile: the headers of its two files, and their last disk blocks


class FeatureExtractor(NamedTuple):
    """What the cache needs from a model."""

    compute_features: Callable[[Tensor], Tensor]  # uint8 (1, 3, H, W) → (1, rows, columns, channels)
    get_feature_shape: Callable[[int, int], tuple[int, int, int]]  # (H, W) → (rows, columns, channels)
    stride: int  # the input pixels along one cell of the features
    pixels_per_cell: int  # of the images and labels in a batch


class FeatureDataset(Dataset[CropBatch]):
    """One random crop of each tile, with its features.

    Args:
        source: Reads the images and labels, and gives the settings.
        tiles: The samples.
        extractor: The frozen backbone.
        directory: Holds the cache, and nothing else.
        seed: Selects the tiles of each shard.
        data_fingerprint: Identifies the contents of the images and masks. Files of another fingerprint are deleted.

    Attributes:
        shards: The sample indices of each shard. All samples of a step must be from one shard.
    """

    supports_workers = False  # loading may run the backbone

    def __init__(
        self,
        source: CropDataset,
        tiles: Sequence[Tile],
        extractor: FeatureExtractor,
        directory: Path,
        seed: int,
        data_fingerprint: str,
    ) -> None:
        is_tiled = len(tiles) > len(source.names) or source.config.max_windows is not None
        self.names = [
            source.names[tile.image_index] + (f" at x={tile.left}, y={tile.top}" if is_tiled else "") for tile in tiles
        ]
        self._source = source
        self._config = source.config
        self._tiles = tiles
        self._extractor = extractor
        self._directory = directory
        self._data_fingerprint = data_fingerprint
        self._crop_cells = self._count_crop_cells()
        self.shards = self._plan_shards(seed)
        self._shard_indices = {index: number for number, shard in enumerate(self.shards) for index in shard}
        self._indices_by_shard_and_image = defaultdict(list)
        for index, tile in enumerate(tiles):
            self._indices_by_shard_and_image[self._shard_indices[index], tile.image_index].append(index)
        self._current_shard_index: int | None = None

    def load_sample(self, index: int, rng: np.random.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return a crop's uint8 image (H, W, 3), int16 labels (H, W) and float16 features (h, w, channels)."""
        assert rng is not None, "FeatureDataset is only for training, and needs a random generator"
        self._select_shard(self._shard_indices[index])
        pixels_path = self._get_path(index, "pixels")
        features_path = self._get_path(index, "features")
        start_time = time.monotonic()
        if not pixels_path.exists():
            self._write_pixels(index)
        if not features_path.exists():
            self._write_features(pixels_path, features_path)
            missing_count, computed_count, seconds = self.cache_statistics
            seconds += time.monotonic() - start_time
            self.cache_statistics = CacheStatistics(missing_count, computed_count + 1, seconds)
        with _open_tensors(pixels_path) as pixels_file, _open_tensors(features_path) as features_file:
            features = features_file.get_tensor("features")
            top, left = self._sample_position(features.shape[:2], pixels_file.get_tensor("class_cells"), rng)
            scale = self._extractor.pixels_per_cell
            length = self._crop_cells
            crops = (
                _crop_and_pad(pixels_file.get_tensor("image"), scale * top, scale * left, scale * length, 0),
                _crop_and_pad(
                    pixels_file.get_tensor("labels"), scale * top, scale * left, scale * length, IGNORE_INDEX
                ),
                _crop_and_pad(features, top, left, length, 0),
            )
        if rng.random() < self._config.flip:
            return crops[0].flip(1), crops[1].flip(1), crops[2].flip(1)
        return crops

    def collate(self, samples: list[tuple[Tensor, Tensor, Tensor]]) -> CropBatch:
        """Return the samples as one batch."""
        images, labels, features = (torch.stack(tensors) for tensors in zip(*samples, strict=True))
        return CropBatch(images.permute(0, 3, 1, 2), labels, features)

    def clear_cache(self) -> None:
        """Delete the cache's directory."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def _count_crop_cells(self) -> int:
        """Return a crop's length in cells. It fits into the largest tile, since predictions never see padding."""
        max_short_side = max(min(tile.height, tile.width) for tile in self._tiles)
        max_cells, _, _ = self._extractor.get_feature_shape(max_short_side, max_short_side)
        return max(min(round(self._config.crop_size / self._extractor.stride), max_cells), MIN_CROP_CELLS)

    def _plan_shards(self, seed: int) -> list[list[int]]:
        byte_counts = [self._count_bytes(tile) for tile in self._tiles]
        max_bytes = int(self._config.cache_gb * 1e9)
        if sum(byte_counts) <= max_bytes:
            return [list(range(len(self._tiles)))]
        if max(byte_counts) > max_bytes:
            raise UserError(
                f"data.cache_gb={self._config.cache_gb} is less than the {max(byte_counts) / 1e9:.2g} GB of one image "
                "or window. Raise it, or set data.cache_gb=0 to train without a cache."
            )
        shard_count = math.ceil(len(self._tiles) / (max_bytes // max(byte_counts)))
        order = np.random.default_rng(seed).permutation(len(self._tiles))
        return [shard.tolist() for shard in np.array_split(order, shard_count)]

    def _count_bytes(self, tile: Tile) -> int:
        rows, columns, channels = self._extractor.get_feature_shape(tile.height, tile.width)
        cell_bytes = 2 * channels + (3 + 2) * self._extractor.pixels_per_cell**2  # features, image and labels
        class_bytes = 2 * 2 * CLASS_POINT_COUNT * len(self._source.info.class_names)
        return rows * columns * cell_bytes + 3 * tile.height * tile.width + class_bytes + _FILE_OVERHEAD_BYTES

    def _select_shard(self, shard_index: int) -> None:
        """Delete the other shards. Ranks synchronize in each step, so none of them still reads one."""
        if self._current_shard_index is None:
            stored_count = len(list(self._get_shard_directory(shard_index).glob("*-features.safetensors")))
            self.cache_statistics = CacheStatistics(sum(map(len, self.shards[shard_index:])) - stored_count)
        if shard_index != self._current_shard_index:
            self._current_shard_index = shard_index
            for directory in list(self._directory.glob("*")):
                if directory != self._get_shard_directory(shard_index):
                    shutil.rmtree(directory, ignore_errors=True)

    def _get_shard_directory(self, shard_index: int) -> Path:
        return self._directory / f"{self._data_fingerprint}-{shard_index}"

    def _get_path(self, index: int, contents: str) -> Path:
        return self._get_shard_directory(self._shard_indices[index]) / f"{index}-{contents}.safetensors"

    def _write_pixels(self, index: int) -> None:
        """Write all of this shard's tiles from the image of tile `index`, so that a large image is decoded once."""
        image_index = self._tiles[index].image_index
        image, labels = self._source.read_image_and_labels(image_index)
        input_pixels = preprocess_image(image, self._config.short_side, self._config.min_scale)
        label_image = Image.fromarray(labels.astype(np.int32))
        for tile_index in self._indices_by_shard_and_image[self._shard_indices[index], image_index]:
            _write_tensors(
                self._extract_tile(self._tiles[tile_index], input_pixels, label_image),
                self._get_path(tile_index, "pixels"),
            )

    def _extract_tile(self, tile: Tile, input_pixels: np.ndarray, label_image: Image.Image) -> dict[str, Tensor]:
        """Return the backbone's input, and the image and labels at `pixels_per_cell`. `label_image` is not resized."""
        rows, columns, _ = self._extractor.get_feature_shape(tile.height, tile.width)
        scale = self._extractor.pixels_per_cell
        bottom = tile.top + tile.height
        right = tile.left + tile.width
        pixels = torch.tensor(input_pixels[tile.top : bottom, tile.left : right])
        image = F.interpolate(pixels.permute(2, 0, 1)[None].float(), (scale * rows, scale * columns), mode="bilinear")
        input_height, input_width = input_pixels.shape[:2]
        box = (
            tile.left * label_image.width / input_width,
            tile.top * label_image.height / input_height,
            right * label_image.width / input_width,
            bottom * label_image.height / input_height,
        )
        labels = np.array(label_image.resize((scale * columns, scale * rows), Image.Resampling.NEAREST, box), np.int16)
        return {
            "input": pixels,
            "image": image[0].permute(1, 2, 0).round().byte(),
            "labels": torch.from_numpy(labels),
            "class_cells": torch.from_numpy(_find_class_points(labels) // scale),
        }

    def _write_features(self, pixels_path: Path, features_path: Path) -> None:
        with _open_tensors(pixels_path) as file:
            pixels = file.get_tensor("input")
        features = self._extractor.compute_features(pixels.permute(2, 0, 1)[None])
        _write_tensors({"features": features[0].half().cpu()}, features_path)

    def _sample_position(self, grid_size: Sequence[int], class_cells: Tensor, rng: np.random.Generator) -> list[int]:
        """Return the top and the left cell of a crop."""
        if rng.random() < self._config.class_crops and len(class_cells):
            cell = class_cells[int(rng.integers(len(class_cells))), int(rng.integers(CLASS_POINT_COUNT))].tolist()
        else:
            cell = rng.integers(grid_size).tolist()
        return [sample_crop_offset(cell[axis], self._crop_cells, grid_size[axis], rng) for axis in (0, 1)]


def _find_class_points(labels: np.ndarray) -> np.ndarray:
    """Return the row and column of evenly spaced pixels of each present class: int16 (classes, point count, 2)."""
    class_ids = np.flatnonzero(np.bincount(labels[labels != IGNORE_INDEX]))
    points = np.empty((len(class_ids), CLASS_POINT_COUNT, 2), np.int16)
    for index, class_id in enumerate(class_ids):
        pixel_indices = np.flatnonzero(labels == class_id)
        selected = pixel_indices[np.linspace(0, len(pixel_indices) - 1, CLASS_POINT_COUNT).astype(int)]
        points[index] = np.stack(np.unravel_index(selected, labels.shape), 1)
    return points


def _crop_and_pad(values: Tensor, top: int, left: int, length: int, padding_value: int) -> Tensor:
    """Return a copy of a square of `values` (H, W, ...), padded where it extends past the bottom or the right."""
    crop = values[top : top + length, left : left + length]
    padded = values.new_full((length, length, *values.shape[2:]), padding_value)
    padded[: crop.shape[0], : crop.shape[1]] = crop
    return padded


def _open_tensors(path: Path) -> Any:
    """Return the memory-mapped safetensors file."""
    with wrap_read_errors(path, "a file of the feature cache, which is recomputed if deleted", SafetensorError):
        return safe_open(path, "pt")


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic_write(path) as temporary_path:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path)
