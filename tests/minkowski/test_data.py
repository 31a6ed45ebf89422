"""Voxelization, augmentation and the datasets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.data.minkowski import transforms
from segwright.data.minkowski.benchmarks import S3DIS, SYNTHIA
from segwright.data.minkowski.config import AugmentationConfig, DatasetInfo
from segwright.data.minkowski.dataset import CropDataset, SceneDataset
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.splits import resolve_evaluation_split
from segwright.data.minkowski.synthetic import write_synthetic_dataset
from segwright.data.minkowski.voxelize import voxelize
from support.clouds import load_arrays

RECORDING = load_arrays("pipeline")


def create_preprocessor(config, *, is_4d):
    return Preprocessor(config, DatasetInfo.from_config(config), is_4d)


def create_crop_dataset(config, *, is_4d):
    return CropDataset(resolve_evaluation_split(config, "train"), create_preprocessor(config, is_4d=is_4d))


@pytest.fixture(scope="module")
def sequence_config(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    write_synthetic_dataset(root, room_count=2, sequences=True)
    return SYNTHIA.apply_overrides({"root": root, "gap": 2})


def test_voxelize_matches_recording():
    grid = voxelize(RECORDING["voxel.points"].astype(float), 0.05, shift_to_origin=False)
    actual_order = grid.first_point_indices.argsort()
    expected_order = RECORDING["voxel.out_index"].argsort()
    actual_arrays = {
        "index": grid.first_point_indices,
        "coords": grid.coords,
        "labels": grid.pool_labels(RECORDING["voxel.labels"], 255),
    }
    for name, actual in actual_arrays.items():
        assert np.array_equal(actual[actual_order], RECORDING[f"voxel.out_{name}"][expected_order])


@given(st.integers(0, 2**31), st.sampled_from([1, 1e3, 1e7]))
def test_each_point_is_inside_its_voxel(seed, half_extent):
    rng = np.random.default_rng(seed)
    points = 5.6e6 + rng.uniform(-half_extent, half_extent, (20, 3)).repeat(10, 0) + rng.uniform(0, 0.1, (200, 3))
    grid = voxelize(points, 0.03125)
    assert np.array_equal(grid.coords[grid.voxel_indices] + grid.origin, np.floor(points * 32))
    assert len(np.unique(grid.coords, axis=0)) == len(grid.coords)
    assert not grid.coords.min(0).any()


@pytest.mark.parametrize(("index", "cell_size", "magnitude"), [(0, 0.2, 0.4), (1, 0.8, 1.6)])
def test_elastic_distortion_matches_recording(index, cell_size, magnitude):
    points = RECORDING["elastic.points"].astype(float)
    actual = transforms.displace_points(points, RECORDING[f"elastic.noise{index}"], cell_size, magnitude)
    np.testing.assert_allclose(actual, RECORDING[f"elastic.out{index}"], atol=1e-5, rtol=0)


def test_auto_contrast_keeps_constant_channel():
    config = AugmentationConfig(contrast=1, colour_shift=0, colour_noise=0)
    colors = transforms.jitter_colors(np.float32([[9, 100, 7], [9, 150, 7]]), config, np.random.default_rng(0))
    assert colors[:, 0].tolist() == [9, 9]
    assert colors[0, 1] < 100 < 150 < colors[1, 1]


def test_s3dis_features_are_color_and_position():
    preprocessor = create_preprocessor(S3DIS, is_4d=False)
    features = preprocessor.compute_features(np.array([[0, 2, 5], [4, 4, 8]]), np.float32([[0, 255, 51]] * 2))
    np.testing.assert_allclose(features, [[-0.5, 0.5, -0.3, -2, -1, 0], [-0.5, 0.5, -0.3, 2, 1, 3]], atol=1e-6)


def test_class_override_replaces_recipe_classes():
    assert S3DIS.apply_overrides({"classes": {0: "a", 7: "b"}}).classes == {0: "a", 7: "b"}


def test_poses_align_frames(sequence_config):
    split = resolve_evaluation_split(sequence_config, None)
    dataset = SceneDataset(split, create_preprocessor(sequence_config, is_4d=True), vote_count=1)
    assert len(dataset.names) == 1
    coords = dataset.load_sample(0).inputs.coords
    first_voxels = set(map(tuple, coords[coords[:, 4] == 0, 1:4].tolist()))
    last_voxels = set(map(tuple, coords[coords[:, 4] == 2, 1:4].tolist()))
    assert len(first_voxels & last_voxels) > 0.6 * len(first_voxels)


def test_all_frames_share_one_crop(sequence_config):
    config = sequence_config.apply_overrides({"augment": {"most_points": 1000, "flip": 0, "dropout": 0}})
    sample = create_crop_dataset(config, is_4d=True).load_sample(0, np.random.default_rng(0))
    coords = sample.inputs.coords.float()
    centroids = torch.stack([coords[coords[:, 4] == frame_index, 1:4].mean(0) for frame_index in range(3)])
    assert (centroids - centroids[0]).abs().max() < 1


def test_voxel_limit_keeps_first_sample(sequence_config):
    def count_voxels_per_sample(voxel_limit):
        config = sequence_config.apply_overrides({"augment.voxel_limit": voxel_limit})
        dataset = create_crop_dataset(config, is_4d=False)
        batch = dataset.collate([dataset.load_sample(index, np.random.default_rng(index)) for index in range(3)])
        return batch.inputs.coords[:, 0].bincount().tolist()

    voxel_counts = count_voxels_per_sample(None)
    assert len(voxel_counts) == 3
    assert count_voxels_per_sample(1) == voxel_counts[:1]
    assert count_voxels_per_sample(sum(voxel_counts) - 1) == voxel_counts[:2]
