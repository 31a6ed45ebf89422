"""Datasets: augmented crops for training, and complete scenes for evaluation and prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import wrap_read_errors
from segwright.common.loader import Dataset
from segwright.data.minkowski import transforms
from segwright.data.minkowski.blocks import BlockStore
from segwright.data.minkowski.cloud import PointCloud, encode_labels
from segwright.data.minkowski.point_inputs import reads_normals
from segwright.data.minkowski.poses import read_pose
from segwright.data.minkowski.preprocess import (
    Frame,
    ModelInputs,
    Preprocessor,
    Scene,
    append_frame_index,
    concatenate_model_inputs,
    remove_non_finite_points,
    subsample_points,
)
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.chunks import read_chunked_cloud
from segwright.data.minkowski.splits import Split
from segwright.data.minkowski.strip import compute_strip_mask
from segwright.data.minkowski.voxelize import compute_bounds, find_points_in_cube

MAX_CACHED_POINTS = 50_000_000  # per loader process; 1.5 GB


class Batch(NamedTuple):
    inputs: ModelInputs
    labels: Tensor  # (V,) int64; -1 is ignored


class TrainingSample(NamedTuple):
    inputs: ModelInputs
    labels: Tensor  # (V,) int64; -1 is ignored
    shift: np.ndarray  # (3,): the translation of the whole batch in voxels, if this is its first sample
    is_mixed: bool = False  # likewise, whether the samples of the batch are merged in pairs


class _CachedFrame(NamedTuple):
    cloud: PointCloud  # after subsampling
    camera_position: np.ndarray | None


class FrameDataset[BatchT](Dataset[BatchT]):
    """The samples of a split. Each sample is a window of files, with one file in 3D."""

    def __init__(self, split: Split, windows: Sequence[Sequence[Path]], preprocessor: Preprocessor) -> None:
        self.split = split
        self.overlap = split.overlap
        self.windows = windows
        self.preprocessor = preprocessor
        self.config = preprocessor.config
        self.info = preprocessor.info
        self.names = [window[0].as_posix() for window in windows]

    def load_frame(self, file: Path, *, with_labels: bool) -> Frame:
        """Read `file`, which is relative to the split's root, and return the points that belong to the split."""
        path = self.split.root / file
        cloud = read_cloud(
            path,
            self.config,
            with_labels=with_labels,
            with_colors=self.info.uses_color,
            with_normals=reads_normals(self.config, self.info),
            field_names=self.info.fields,
        )
        self.preprocessor.check_cloud(cloud, path)
        cloud, finite_mask, _ = self._select_points(cloud, with_labels=with_labels)
        subsample_indices = subsample_points(cloud.points, self.config.thin)
        pose = read_pose(path) if self.preprocessor.is_4d else None
        if pose is None:
            return Frame(cloud, subsample_indices, finite_mask)
        position = pose.position * self.preprocessor.get_unit_factors(cloud)
        cloud = replace(cloud, points=cloud.points @ pose.rotation.T + position)
        return Frame(cloud, subsample_indices, finite_mask, position)

    def load_blocks(self, file: Path, *, with_labels: bool) -> BlockStore:
        """Return the points of `load_frame` in blocks, for a 3D model that takes no normals."""
        path = self.split.root / file
        cloud = read_chunked_cloud(
            path, self.config, with_labels=with_labels, with_colors=self.info.uses_color, field_names=self.info.fields
        )
        self.preprocessor.check_cloud(cloud.sample, path, cloud.point_count)

        def iterate_selected_points() -> Iterator[tuple[PointCloud, np.ndarray]]:
            for chunk, indices in cloud.enumerate_chunks():
                selected_chunk, _, selected_mask = self._select_points(chunk, with_labels=with_labels)
                yield selected_chunk, indices[selected_mask]

        return BlockStore(iterate_selected_points(), cloud.point_count, self.info.voxel_size, self.config.up_axis)

    def _select_points(self, cloud: PointCloud, *, with_labels: bool) -> tuple[PointCloud, np.ndarray, np.ndarray]:
        """Return the split's finite points, in the model's unit and with class indices.

        The other two results are masks over `cloud`: of its finite points, and of the returned ones.
        """
        strip_mask = None if self.split.strip is None else compute_strip_mask(cloud.points, self.split.strip)
        cloud, finite_mask = remove_non_finite_points(self.preprocessor.convert_units(cloud))
        if with_labels:
            cloud = replace(cloud, labels=encode_labels(cloud.labels, self.info))
        if strip_mask is None:
            return cloud, finite_mask, finite_mask
        selected_mask = finite_mask & (strip_mask == self.split.is_held_out)
        return cloud.select(np.flatnonzero(selected_mask[finite_mask])), finite_mask, selected_mask


class CropDataset(FrameDataset[Batch]):
    """Randomly cropped and augmented samples for training."""

    def __init__(self, split: Split, preprocessor: Preprocessor) -> None:
        frame_count = preprocessor.config.frames if preprocessor.is_4d else 1
        super().__init__(split, split.get_sliding_windows(frame_count, preprocessor.config.gap), preprocessor)
        self._cache: dict[Path, _CachedFrame] = {}
        self._cached_point_count = 0

    def load_sample(self, index: int, rng: np.random.Generator | None) -> TrainingSample:
        """Return sample `index`, augmented with random values from `rng` only."""
        assert rng is not None, "CropDataset needs a random generator"
        augmentation = self.config.augment
        up_axis = self.config.up_axis
        files = self._sample_files(self.windows[index], rng)
        with wrap_read_errors(self.split.root / files[0], "a training point cloud"):
            frames = [self._load_subsampled_frame(file) for file in files]
            crop = transforms.sample_point_limit_crop(frames[0].cloud, augmentation, up_axis, rng)
            transform = transforms.sample_linear_transform(augmentation, up_axis, rng)
            frame_arrays = []
            for frame_index, (cloud, camera_position) in enumerate(frames):
                cloud = transforms.apply_square_crop(cloud, crop, up_axis)
                cloud = self._distort_and_crop(cloud, camera_position, rng)
                grid = self.preprocessor.voxelize(cloud.points, transform)
                coords = append_frame_index(grid.coords, frame_index)
                colors = cloud.gather_colors(grid.first_point_indices)
                point_features = self.preprocessor.compute_point_features(cloud, grid, transform)
                frame_arrays.append((coords, colors, point_features, grid.pool_labels(cloud.labels)))
        coords, colors, point_features, labels = map(np.concatenate, zip(*frame_arrays, strict=True))
        kept_indices = transforms.sample_voxel_dropout(len(coords), augmentation, rng)
        coords = coords[kept_indices]
        transforms.flip_coords_in_place(coords, augmentation, up_axis, rng)
        colors = transforms.jitter_colors(colors[kept_indices], augmentation, rng)
        return TrainingSample(
            inputs=self.preprocessor.create_inputs(coords, colors, point_features[kept_indices]),
            labels=torch.from_numpy(labels[kept_indices]).long(),
            shift=rng.integers(max(augmentation.shift, 1), size=3),
        )

    def collate(self, samples: list[TrainingSample]) -> Batch:
        """Concatenate the samples up to `data.augment.voxel_limit`. The first sample is always kept."""
        cumulative_voxel_counts = np.cumsum([len(sample.labels) for sample in samples])
        sample_count = int((cumulative_voxel_counts <= (self.config.augment.voxel_limit or np.inf)).sum())
        samples = samples[: max(1, sample_count)]
        for batch_index, sample in enumerate(samples):
            sample.inputs.coords[:, 0] = batch_index
        inputs = concatenate_model_inputs(sample.inputs for sample in samples)
        inputs.coords[:, 1:4] += torch.from_numpy(samples[0].shift).int()
        return Batch(inputs, torch.cat([sample.labels for sample in samples]))

    def count_labels(self, batch: Batch) -> Tensor:
        """Return the number of voxels of each class in `batch`."""
        return batch.labels[batch.labels >= 0].bincount(minlength=len(self.info.class_names))

    def _sample_files(self, window: Sequence[Path], rng: np.random.Generator) -> list[Path]:
        max_gap = self.config.gap
        min_gap = 1 if self.config.augment.random_gaps else max_gap
        frame_count = 1 + (len(window) - 1) // max_gap
        if self.config.augment.random_frames:
            frame_count = int(rng.integers(1, frame_count + 1))
        gaps = rng.integers(min_gap, max_gap + 1, frame_count - 1)
        return [window[offset] for offset in (0, *gaps.cumsum())]

    def _load_subsampled_frame(self, file: Path) -> _CachedFrame:
        if file in self._cache:
            return self._cache[file]
        frame = self.load_frame(file, with_labels=True)
        cloud = frame.cloud.select(frame.subsample_indices) if self.config.thin else frame.cloud
        entry = _CachedFrame(cloud, frame.camera_position)
        # Caching is worth its memory only if a sample uses a small subset of a file's points.
        if self.config.augment.most_points and self._cached_point_count + len(cloud.points) <= MAX_CACHED_POINTS:
            self._cache[file] = entry
            self._cached_point_count += len(cloud.points)
        return entry

    def _distort_and_crop(
        self, cloud: PointCloud, camera_position: np.ndarray | None, rng: np.random.Generator
    ) -> PointCloud:
        augmentation = self.config.augment
        cloud = replace(cloud, points=transforms.apply_elastic_distortion(cloud.points, augmentation.elastic, rng))
        if augmentation.crop:
            return cloud.select(transforms.sample_cube_crop(cloud.points, camera_position, augmentation, rng))
        return cloud


class SceneDataset(FrameDataset[list[Scene]]):
    """Complete scenes. Without labels, `data.eval_crop` is not applied, so that every point gets a prediction."""

    def __init__(self, split: Split, preprocessor: Preprocessor, vote_count: int, *, with_labels: bool = True) -> None:
        frame_count = preprocessor.config.frames if preprocessor.is_4d else 1
        gap = preprocessor.config.gap
        if with_labels:
            windows = [window[::gap] for window in split.get_sliding_windows(frame_count, gap)]
        else:
            windows = split.get_disjoint_windows(frame_count, gap)
        super().__init__(split, windows, preprocessor)
        self.vote_count = vote_count
        self.with_labels = with_labels

    def load_sample(self, index: int, rng: np.random.Generator | None = None) -> Scene:
        """Return scene `index`. It does not depend on `rng`."""
        files = self.windows[index]
        with wrap_read_errors(self.split.root / files[0], "a point cloud"):
            frames = (self._crop_frame(self.load_frame(file, with_labels=self.with_labels)) for file in files)
            return self.preprocessor.create_scene(frames, self.vote_count)

    def collate(self, samples: list[Scene]) -> list[Scene]:
        """Return `samples` unchanged: the model runs on one scene at a time."""
        return samples

    def iterate_passes(self, indices: list[int], batch: list[Scene]) -> Iterator[tuple[Scene, int]]:
        """Yield each scene, which contains its own labels, with its sample index."""
        return zip(batch, indices, strict=True)

    def count_passes(self, indices: list[int]) -> int:
        return len(indices)

    def _crop_frame(self, frame: Frame) -> Frame:
        if not (self.with_labels and self.config.eval_crop):
            return frame
        center = frame.camera_position
        if center is None:
            center = np.mean(compute_bounds(frame.cloud.points[frame.subsample_indices]), 0)
        crop_indices = find_points_in_cube(frame.cloud.points, center, self.config.eval_crop)
        subsample_indices = np.flatnonzero(np.isin(crop_indices, frame.subsample_indices, kind="table"))
        if not len(subsample_indices):  # the crop has no voxels that its points could be mapped to
            crop_indices = crop_indices[:0]
        return frame._replace(cloud=frame.cloud.select(crop_indices), subsample_indices=subsample_indices)
