"""The nuScenes reader against recordings of the upstream loader, on three real samples."""

import json

import numpy as np
import pytest

from segwright.common.geometry import Grid
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.transforms import ResizeCrop
from segwright.data.bevcar.voxels import voxelize_points
from segwright.data.nuscenes_splits import get_official_scenes
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models.bevcar.config import BevModelConfig
from support.recorded import get_external_test_file


def open_real_split(split, **settings):
    return open_split(DataConfig(root=get_external_test_file("samples/nuscenes"), **settings), split, BevModelConfig())


def assert_same_voxels(features, coordinates, expected_features, expected_coordinates):
    # Upstream adds a second row for a voxel with more than ten points.
    first_rows = np.sort(np.unique(expected_coordinates, axis=0, return_index=True)[1])
    assert np.array_equal(coordinates, expected_coordinates[first_rows])
    np.testing.assert_allclose(features, expected_features[first_rows], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "split", "reference_index"),
    [("val0", "val", 1), ("val1", "mini_val", 1), ("val1_refback", "val", 4), ("train0", "train", 1)],
)
def test_sample_matches_upstream(name, split, reference_index):
    expected = np.load(get_external_test_file(f"reference/bevcar/data_{name}.npz"))
    dataset = open_real_split(split)
    index = dataset.names.index(str(expected["sample_token"]))
    if reference_index == 1:
        sample = dataset.load_sample(index)
    else:
        sample = dataset.load_transformed_sample(index, reference_index, [ResizeCrop((896, 448))] * 6)
    inputs = {key: tensor.numpy() for key, tensor in sample.inputs.items()}
    assert np.array_equal(inputs["images"][..., ::8, ::8], expected["images_stride8"])
    np.testing.assert_allclose(inputs["images"].mean((2, 3)), expected["images_mean"])
    np.testing.assert_allclose(inputs["intrinsics"], expected["intrinsics"], rtol=1e-6)
    ego_from_cam = np.tile(np.eye(4), (6, 1, 1))
    ego_from_cam[:, :3, :3] = expected["rotations"]
    ego_from_cam[:, :3, 3] = expected["translations"]
    np.testing.assert_allclose(ego_from_cam[0] @ inputs["ref_from_cam"], ego_from_cam, atol=1e-6)

    np.testing.assert_allclose(dataset.load_radar_points(index), expected["radar"], atol=1e-5, rtol=0)
    assert len(open_real_split(split, radar_filter=True).load_radar_points(index)) == expected["radar_count_filtered"]
    assert_same_voxels(
        inputs["voxel_features"], inputs["voxel_coords"], expected["voxel_features"], expected["voxel_coords"]
    )

    assert np.array_equal(sample.labels[7], expected["vehicle"])
    assert np.array_equal(sample.valid, expected["valid"])
    mismatch_counts = (sample.labels[:7].numpy() != expected["map"]).sum((1, 2))
    assert not mismatch_counts[:5].any()
    assert mismatch_counts[5:].max() <= 20


def test_augmented_images_match_upstream():
    expected = np.load(get_external_test_file("reference/bevcar/data_cases.npz"))
    parameters = zip(expected["aug_resize_wh"].tolist(), expected["aug_crop_xy"].tolist(), strict=True)
    resize_crops = [ResizeCrop(tuple(size), tuple(offset)) for size, offset in parameters]
    inputs = open_real_split("val").load_transformed_sample(0, 0, resize_crops).inputs
    assert np.array_equal(inputs["images"][..., ::8, ::8], expected["aug_images_stride8"])
    np.testing.assert_allclose(inputs["intrinsics"], expected["aug_intrinsics"], rtol=1e-6)


def test_points_on_voxel_borders_match_upstream():
    expected = np.load(get_external_test_file("reference/bevcar/data_cases.npz"))
    features, coordinates = voxelize_points(expected["edge_points"], expected["edge_features"], Grid())
    assert_same_voxels(features, coordinates, expected["edge_voxel_features"], expected["edge_voxel_coords"])


def test_splits_match_the_devkit():
    expected = json.loads(get_external_test_file("reference/bevcar/splits.json").read_text())
    for split in ("train", "val", "test", "mini_train", "mini_val"):
        assert list(get_official_scenes(split)) == sorted(expected[split])
