"""The inputs of a model that classifies each point separately, and a training set of independently drawn points."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.logging import log
from segwright.data.minkowski import transforms
from segwright.data.minkowski.blocks import Block, BlockStore
from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.minkowski.dataset import Batch, FrameDataset
from segwright.data.minkowski.geometry import count_fine_geometry_channels
from segwright.data.minkowski.point_features import PointFeatures
from segwright.data.minkowski.preprocess import Frame, ModelInputs, Preprocessor, Scene, concatenate_model_inputs
from segwright.data.minkowski.splits import Split
from segwright.data.minkowski.voxelize import create_rotation_matrix
from segwright.data.parallel import map_across_processes

TILE_SIZE = 2**14  # points of one forward pass in inference
GRIDS_PER_VOTE = 2  # the descriptors depend on the orientation of their grids
_GRID_ANGLE = 137.5  # degrees; its multiples stay apart modulo a grid's symmetry of 90

SAMPLE_SIZE = 512  # points
MAX_TRAINING_GRIDS = 8  # for each file
# Each grid also describes a randomly thinned copy of the cloud, so that the model does not depend on one point density.
THINNED_DENSITY_RANGE = (0.15, 0.65)  # the fraction of the points that a copy keeps
THINNED_POOL_FRACTION = 0.25
MIN_POINTS_PER_FILE = 2000
FINE_NOISE_FACTOR = 0.2
_MIN_DEVIATION = 0.02  # keeps a nearly constant channel from being amplified
_STATISTICS_SAMPLE_SIZE = 50_000


@dataclass(frozen=True)
class PointwisePreprocessor(Preprocessor):
    """A scene keeps its cloud, whose inputs are computed tile by tile. Its voxels only serve scores and images."""

    def __post_init__(self) -> None:
        if self.config.thin or self.config.sampling != "voxel" or "position" in self.info.features:
            raise UserError(
                "model.architecture=point_mlp takes no data.thin, data.sampling or feature `position`. Remove these "
                "settings, or set model.architecture=minkowski_unet."
            )

    def create_scene(self, frames: Iterable[Frame], vote_count: int) -> Scene:
        (frame,) = frames
        voxel_preprocessor = Preprocessor(self.config, replace(self.info, fields={}, geometry=False), is_4d=False)
        scene = voxel_preprocessor.create_scene([frame._replace(cloud=replace(frame.cloud, fields=None))], 1)
        return scene._replace(cloud=frame.cloud)

    def create_block_scene(self, block: Block) -> Scene:
        """Return the scene of the core of `block`. Its halo only contributes to the features."""
        scene = self.create_scene([self.create_frame(block.cloud.select(block.core_rows))], vote_count=1)
        return scene._replace(cloud=block.cloud, core_rows=block.core_rows)

    def iterate_tiles(self, scene: Scene, vote_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices into the scene's finite points and their `feats`. Each point occurs equally often."""
        up_axis = self.config.up_axis
        for cloud, core_rows, indices in self._get_blocks(scene):
            order = np.argsort(scene.point_mappings[0].voxel_indices[indices], kind="stable")
            for grid_index in range(GRIDS_PER_VOTE * vote_count if self.info.geometry else 1):
                rotation = create_rotation_matrix(up_axis, _GRID_ANGLE * grid_index)
                features = PointFeatures(cloud, self.info, up_axis, rotation)
                for start in range(0, len(order), TILE_SIZE):
                    tile = order[start : start + TILE_SIZE]
                    rows = core_rows[tile]
                    inputs = self.create_point_inputs(cloud.gather_colors(rows), features.compute_rows(rows))
                    yield indices[tile], inputs.feats.numpy()
                del features  # before the next grid's index is built

    def create_point_inputs(self, colors: np.ndarray, point_features: np.ndarray) -> ModelInputs:
        """Return the inputs of N points, from `colors` (N, 3) and rows of `PointFeatures`. All `coords` are 0."""
        return self.create_inputs(np.zeros((len(colors), 4), np.int32), colors, point_features)

    def _get_blocks(self, scene: Scene) -> Iterable[Block]:
        assert scene.cloud is not None, "scene must come from create_scene"
        if scene.core_rows is not None:
            return [Block(scene.cloud, scene.core_rows, np.arange(len(scene.core_rows)))]
        cloud = ChunkedCloud.from_cloud(scene.cloud)
        return BlockStore(cloud.enumerate_chunks(), cloud.point_count, self.info.voxel_size, self.config.up_axis)


class _PointPool(NamedTuple):
    """Labeled points with their features. A point may occur once for each random grid and each thinned copy."""

    features: np.ndarray  # (P, point_channels) float16
    colors: np.ndarray  # (P, 3) float16
    labels: np.ndarray  # (P,)
    class_counts: np.ndarray  # (class_count,): of all points in the files


class PointSampleDataset(FrameDataset[Batch]):
    """Samples of `SAMPLE_SIZE` points, drawn independently from a pool of at most `data.train_points`.

    The pool is a function of the files and `seed`. It keeps the points of rare classes first, and samples restore the
    class frequencies of the files. All ranks must call the constructor.

    Attributes:
        labeled_count: The number of labeled points in the files that were read.
        input_mean: The mean of each channel of `feats`, without augmentation.
        input_deviation: Likewise the standard deviation, which is positive.
    """

    preprocessor: PointwisePreprocessor

    def __init__(self, split: Split, preprocessor: PointwisePreprocessor, seed: int, accelerator: Accelerator) -> None:
        super().__init__(split, [[file] for file in split.files], preprocessor)
        file_count = min(len(split.files), max(self.config.train_points // MIN_POINTS_PER_FILE, 1))
        if file_count < len(split.files):
            log.warning(
                f"training uses {file_count:,} evenly spaced files of {len(split.files):,}. To use more, raise "
                f"data.train_points={self.config.train_points}, or set model.architecture=minkowski_unet."
            )
        file_indices = [index * len(split.files) // file_count for index in range(file_count)]
        create_pool = partial(self._create_pool, max_count=self.config.train_points // file_count, seed=seed)
        pools = map_across_processes("describing points", create_pool, file_indices, accelerator)
        self._features = np.concatenate([pool.features for pool in pools])
        self._colors = np.concatenate([pool.colors for pool in pools])
        self._labels = np.concatenate([pool.labels for pool in pools])
        class_counts = np.sum([pool.class_counts for pool in pools], 0)
        self.labeled_count = int(class_counts.sum())
        if not self.labeled_count:
            raise UserError(
                f"{split.root}: the {file_count:,} files that are used of {split.description} have no labelled point. "
                "Remove the unlabelled files, or change data.val_share."
            )
        self._class_frequencies = class_counts / self.labeled_count
        self._rows_by_class = np.argsort(self._labels, kind="stable")
        self._class_sizes = np.bincount(self._labels, minlength=len(class_counts))
        rows = self._draw_rows(_STATISTICS_SAMPLE_SIZE, np.random.default_rng(0))
        feats = preprocessor.create_point_inputs(self._colors[rows].astype(np.float32), self._features[rows]).feats
        self.input_mean = feats.numpy().mean(0, np.float64)
        self.input_deviation = feats.numpy().std(0, np.float64) + _MIN_DEVIATION
        deviations = self.input_deviation[self.info.in_channels - self.info.point_channels :]
        self._noise_scales = (self.config.augment.feature_noise * deviations).astype(np.float32)
        # Noise keeps the model from memorizing locations, which only the coarse features identify.
        attribute_count = self.info.attribute_count
        self._noise_scales[: attribute_count + count_fine_geometry_channels(attribute_count)] *= FINE_NOISE_FACTOR
        sample_count = max(math.ceil(min(self.labeled_count, len(self._labels)) / SAMPLE_SIZE), len(self.names))
        self.names = [self.names[index % len(self.names)] for index in range(sample_count)]

    def load_sample(self, index: int, rng: np.random.Generator | None) -> Batch:
        """Return points that depend only on `rng`."""
        assert rng is not None, "PointSampleDataset needs a random generator"
        rows = self._draw_rows(SAMPLE_SIZE, rng)
        features = rng.standard_normal((SAMPLE_SIZE, len(self._noise_scales)), np.float32)
        features *= self._noise_scales
        features += torch.from_numpy(self._features[rows]).float().numpy()  # NumPy converts float16 slowly
        colors = transforms.jitter_colors(self._colors[rows].astype(np.float32), self.config.augment, rng)
        inputs = self.preprocessor.create_point_inputs(colors, features)
        return Batch(inputs, torch.from_numpy(self._labels[rows]).long())

    def collate(self, samples: list[Batch]) -> Batch:
        inputs = concatenate_model_inputs(sample.inputs for sample in samples)
        return Batch(inputs, torch.cat([sample.labels for sample in samples]))

    def count_labels(self, batch: Batch) -> Tensor:
        """Return the number of points of each class in `batch`."""
        return batch.labels.bincount(minlength=len(self.info.class_names))

    def _draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        classes = rng.choice(len(self._class_sizes), count, p=self._class_frequencies)
        class_starts = self._class_sizes.cumsum() - self._class_sizes
        return np.asarray(self._rows_by_class[class_starts[classes] + rng.integers(self._class_sizes[classes])])

    def _create_pool(self, file_index: int, max_count: int, seed: int) -> _PointPool:
        """Return about `max_count` points of one file. A small cloud is described on several random grids."""
        file = self.split.files[file_index]
        rng = np.random.default_rng((seed, file_index))
        with wrap_read_errors(self.split.root / file, "a training point cloud"):
            blocks = self.load_blocks(file, with_labels=True)
            class_counts = np.array([blocks.label_counts[index] for index in range(len(self.info.class_names))])
            # Each grid costs time in proportion to the whole cloud.
            grid_count = min(max(4 * max_count // max(blocks.label_counts.total(), 1), 1), MAX_TRAINING_GRIDS)
            max_class_size = _compute_class_limit(class_counts, max_count // grid_count)
            thinned_class_size = int(THINNED_POOL_FRACTION * max_class_size)
            full_class_size = max_class_size - thinned_class_size
            chunks = [self._create_empty_chunk()]
            for cloud, class_fractions in _iterate_labeled_cores(blocks, class_counts):
                # Rounding the cumulative fractions makes the blocks' limits add up to those of the file.
                full_limits = np.diff(np.ceil(full_class_size * class_fractions).astype(int), axis=0)[0]
                thinned_limits = np.diff(np.ceil(thinned_class_size * class_fractions).astype(int), axis=0)[0]
                for _ in range(grid_count):
                    chunks.append(self._describe_random_points(cloud, full_limits, rng))
                    is_kept = rng.random(len(cloud.points)) < rng.uniform(*THINNED_DENSITY_RANGE)
                    thinned_cloud = cloud.select(np.flatnonzero(is_kept))
                    chunks.append(self._describe_random_points(thinned_cloud, thinned_limits, rng))
        features, colors, labels = map(np.concatenate, zip(*chunks, strict=True))
        return _PointPool(features, colors, labels, class_counts)

    def _describe_random_points(
        self, cloud: PointCloud, class_limits: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the features, colors and labels of up to `class_limits` points of each class, on one random grid."""
        up_axis = self.config.up_axis
        indices = np.concatenate(
            [rng.permutation(np.flatnonzero(cloud.labels == index))[:limit] for index, limit in enumerate(class_limits)]
        )
        transform = transforms.sample_linear_transform(self.config.augment, up_axis, rng)
        if not len(indices):
            return self._create_empty_chunk()
        features = PointFeatures(cloud, self.info, up_axis, transform).compute_rows(indices)
        return features.astype(np.float16), cloud.gather_colors(indices).astype(np.float16), cloud.labels[indices]

    def _create_empty_chunk(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.empty((0, self.info.point_channels), np.float16), np.empty((0, 3), np.float16), np.empty(0, np.int32)


def _iterate_labeled_cores(blocks: BlockStore, class_counts: np.ndarray) -> Iterator[tuple[PointCloud, np.ndarray]]:
    """Yield each block with an unlabeled halo, and the fractions (2, class_count) of each class before and after it."""
    previous_counts = np.zeros_like(class_counts)
    for cloud, core_rows, _ in blocks:
        labels = np.full_like(cloud.labels, -1)
        labels[core_rows] = cloud.labels[core_rows]
        counts = previous_counts + np.bincount(labels[labels >= 0], minlength=len(class_counts))
        yield replace(cloud, labels=labels), np.stack([previous_counts, counts]) / class_counts.clip(1)
        previous_counts = counts


def _compute_class_limit(class_counts: np.ndarray, max_total: int) -> int:
    """Return the largest limit, at least 1, for which the limited `class_counts` sum to at most `max_total`."""
    sorted_counts = np.sort(class_counts)
    smaller_totals = sorted_counts.cumsum() - sorted_counts
    limits = (max_total - smaller_totals) // np.arange(len(sorted_counts), 0, -1)
    return max(int(limits.max()), 1)
