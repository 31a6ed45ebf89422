"""The training samples of `data.sampling=point`, in the order of Point Transformer V3's augmentations."""

from pathlib import Path

import numpy as np
import torch

from segwright.common.errors import wrap_read_errors
from segwright.data.minkowski import point_transforms, transforms
from segwright.data.minkowski.dataset import MAX_CACHED_POINTS, Batch, CropDataset, TrainingSample
from segwright.data.minkowski.point_inputs import PointInputs
from segwright.data.minkowski.preprocess import ModelInputs, Preprocessor, concatenate_model_inputs, create_model_inputs
from segwright.data.minkowski.splits import Split
from segwright.data.minkowski.voxelize import voxelize


class PointCropDataset(CropDataset):
    """Augmented samples in which one random point of each voxel gives its features and its label."""

    def __init__(self, split: Split, preprocessor: Preprocessor) -> None:
        super().__init__(split, preprocessor)
        self._inputs_cache: dict[Path, PointInputs] = {}

    def load_sample(self, index: int, rng: np.random.Generator | None) -> TrainingSample:
        """Return sample `index`, augmented with random values from `rng` only."""
        assert rng is not None, "PointCropDataset needs a random generator"
        augmentation = self.config.augment
        (file,) = self.windows[index]
        with wrap_read_errors(self.split.root / file, "a training point cloud"):
            inputs = self._load_inputs(file)
            crop = transforms.sample_point_limit_crop(inputs.cloud, augmentation, self.config.up_axis, rng)
            indices = transforms.find_points_in_square(inputs.cloud.points, crop, self.config.up_axis)
            points = inputs.points[indices]
            points -= inputs.find_origin(points)
            kept_rows = transforms.sample_voxel_dropout(len(indices), augmentation, rng)
            indices = indices[kept_rows]
            points, orientation = point_transforms.augment_geometry(points[kept_rows], augmentation, rng)
            grid = voxelize(points, self.info.voxel_size)
            rows = point_transforms.sample_voxel_points(grid, rng)
            voxel_indices = point_transforms.sample_sphere_crop(points[rows], augmentation, rng)
            rows = rows[voxel_indices]
            colors = None
            if inputs.cloud.colors is not None and rng.random() >= augmentation.no_colour:
                colors = transforms.distort_colors(inputs.cloud.gather_colors(indices), augmentation, rng)[rows]
            indices = indices[rows]
            features = inputs.compute_features(indices, points[rows], orientation, colors)
        return TrainingSample(
            inputs=create_model_inputs(grid.coords[voxel_indices], features, inputs.cloud.gather_colors(indices)),
            labels=torch.from_numpy(inputs.cloud.labels[indices]).long(),
            shift=rng.integers(max(augmentation.shift, 1), size=3),
            is_mixed=rng.random() < augmentation.mix,
        )

    def collate(self, samples: list[TrainingSample]) -> Batch:
        """Concatenate the samples. If the first one says so, each pair of them first becomes one cloud (Mix3D)."""
        if samples[0].is_mixed:
            samples = [_merge_samples(samples[start : start + 2]) for start in range(0, len(samples), 2)]
        return super().collate(samples)

    def _load_inputs(self, file: Path) -> PointInputs:
        if file in self._inputs_cache:
            return self._inputs_cache[file]
        frame = self.load_frame(file, with_labels=True)
        cloud = frame.cloud.select(frame.subsample_indices) if self.config.thin else frame.cloud
        inputs = PointInputs(cloud, self.config, self.info)
        # An entry has about twice the size of its cloud. The first is always kept, since it may be the only file.
        has_capacity = not self._inputs_cache or 2 * (self._cached_point_count + len(cloud.points)) <= MAX_CACHED_POINTS
        if has_capacity and (self.config.augment.most_points or self.info.geometry or inputs.estimates_normals):
            self._inputs_cache[file] = inputs
            self._cached_point_count += len(cloud.points)
        return inputs


def _merge_samples(samples: list[TrainingSample]) -> TrainingSample:
    """Return one sample with the voxels of all `samples`. Of equal cells, the earlier sample's remains."""
    inputs = concatenate_model_inputs(sample.inputs for sample in samples)
    rows = torch.from_numpy(voxelize(inputs.coords[:, 1:].double().numpy(), 1).first_point_indices)
    labels = torch.cat([sample.labels for sample in samples])
    return samples[0]._replace(inputs=ModelInputs(*(tensor[rows] for tensor in inputs)), labels=labels[rows])


def create_training_dataset(split: Split, preprocessor: Preprocessor) -> CropDataset:
    """Return the dataset that `data.sampling` selects."""
    dataset_class = PointCropDataset if preprocessor.config.sampling == "point" else CropDataset
    return dataset_class(split, preprocessor)
