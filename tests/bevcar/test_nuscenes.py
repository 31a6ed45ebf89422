"""The nuScenes reader on synthetic data: complete, partial and corrupted."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.common.geometry import Grid
from segwright.data.bevcar.nuscenes.splits import CONDITIONS, parse_condition
from segwright.data.bevcar.preprocess import CameraFrame, preprocess_image
from segwright.data.bevcar.synthetic import street
from segwright.data.bevcar.synthetic.writer import write_synthetic_dataset
from segwright.data.bevcar.transforms import sample_resize_crop
from segwright.data.bevcar.voxels import voxelize_points
from segwright.evaluate.bevcar.datasets import open_split
from segwright.train.recipes.bevcar import RECIPES


def open_dataset(root, split="val", **overrides):
    config = RECIPES["demo"].apply_overrides({"data.root": root, **overrides})
    return open_split(config.data, split, config.model)


def get_first_file(directory):
    """Return the file of the first validation sample."""
    return min(directory.iterdir())


@pytest.fixture
def copied_root(synthetic_nuscenes_root, tmp_path):
    return shutil.copytree(synthetic_nuscenes_root, tmp_path / "parent" / "copy")


def test_index_is_built_once_and_outside_the_dataset(synthetic_nuscenes_root, copied_root):
    original_paths = sorted(copied_root.rglob("*"))
    assert open_dataset(copied_root).index.directory == open_dataset(synthetic_nuscenes_root).index.directory
    assert sorted(copied_root.rglob("*")) == original_paths
    build_time = (open_dataset(copied_root).index.directory / "samples.npy").stat().st_mtime_ns
    assert (open_dataset(copied_root, "train").index.directory / "samples.npy").stat().st_mtime_ns == build_time


def test_index_is_rebuilt_after_a_table_edit_or_corruption(copied_root):
    assert len(open_dataset(copied_root, "val_rain").names) == 3
    table_path = copied_root / "v1.0-trainval/scene.json"
    table_path.write_text(table_path.read_text().replace('"Day"', '"Rain"'))
    array_path = open_dataset(copied_root, "val_rain").index.directory / "readings.npy"
    array_path.write_bytes(array_path.read_bytes()[:500])
    assert len(open_dataset(copied_root, "val_rain").names) == 6


def test_row_order_and_text_encoding_do_not_matter(synthetic_nuscenes_root, copied_root):
    for table_path in (copied_root / "v1.0-trainval").iterdir():
        rows = json.loads(table_path.read_text())
        random.Random(0).shuffle(rows)
        table_path.write_text(json.dumps(rows, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert open_dataset(copied_root).names == open_dataset(synthetic_nuscenes_root).names
    assert_close(
        open_dataset(copied_root).load_sample(4), open_dataset(synthetic_nuscenes_root).load_sample(4), atol=0, rtol=0
    )


def test_common_directory_layouts_are_accepted(synthetic_nuscenes_root, copied_root):
    (copied_root / "maps/expansion/demo-town.json").rename(copied_root / "maps/demo-town.json")
    for root in (copied_root.parent, copied_root / "v1.0-trainval"):
        assert_close(
            open_dataset(root).load_sample(0), open_dataset(synthetic_nuscenes_root).load_sample(0), atol=0, rtol=0
        )


def test_pickled_dataset_loads_the_same_sample(synthetic_nuscenes_root):
    dataset = open_dataset(synthetic_nuscenes_root)
    assert_close(pickle.loads(pickle.dumps(dataset)).load_sample(1), dataset.load_sample(1), atol=0, rtol=0)


def test_map_expansion_is_required_only_for_map_classes(copied_root):
    shutil.rmtree(copied_root / "maps")
    with pytest.raises(UserError, match=r"demo-town\.json: no such file.*separate download"):
        open_dataset(copied_root)
    assert open_dataset(copied_root, model={"task": "object"}).load_sample(0).labels.shape == (1, 48, 48)


def test_partial_download_is_reported_or_filtered(synthetic_nuscenes_root, copied_root):
    sweep_path = get_first_file(copied_root / "sweeps/RADAR_BACK_LEFT")
    sweep_path.unlink()
    with pytest.raises(UserError, match=rf"1 of the 6 samples.*{sweep_path.name}.*data\.only_complete=true"):
        open_dataset(copied_root)
    assert (
        open_dataset(copied_root, data={"only_complete": True}).names == open_dataset(synthetic_nuscenes_root).names[1:]
    )
    assert open_dataset(copied_root, model={"radar": "none"}).skipped_count == 0


@pytest.mark.parametrize("directory", ["samples/CAM_BACK", "samples/RADAR_FRONT", "maps/expansion", "v1.0-trainval"])
@pytest.mark.parametrize("retained_fraction", [0, 0.08])
def test_error_names_a_truncated_file(copied_root, directory, retained_fraction):
    if directory == "v1.0-trainval":
        path = copied_root / directory / "ego_pose.json"
    else:
        path = get_first_file(copied_root / directory)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{path.name}: cannot be read"):
        open_dataset(copied_root).load_sample(0)


def test_test_split_has_only_map_labels(copied_root):
    table_directory = (copied_root / "v1.0-trainval").rename(copied_root / "v1.0-test")
    (table_directory / "sample_annotation.json").write_text("[]")
    scene_path = table_directory / "scene.json"
    scene_path.write_text(scene_path.read_text().replace("scene-0003", "scene-0077"))
    with pytest.raises(UserError, match="has no labels"):
        open_dataset(copied_root, "test")
    assert open_dataset(copied_root, "test", model={"task": "map"}).load_sample(2).labels[0].any()


def test_night_takes_precedence_over_rain():
    conditions = [CONDITIONS[parse_condition(text)] for text in ("Night, after rain", "RAIN, bus", "Parked truck")]
    assert conditions == ["night", "rain", "day"]


def test_radar_aligns_with_vehicles_for_any_reference_camera(tmp_path, monkeypatch):
    monkeypatch.setattr(street, "BARRIER_PROBABILITY", 0)  # so that every strong return is a vehicle's
    write_synthetic_dataset(tmp_path / "streets", scene_count=4)
    dataset = open_dataset(tmp_path / "streets", "train")
    for index in range(8):
        sample = dataset.load_sample(index, np.random.default_rng(index))
        z, _, x = sample.inputs["voxel_coords"][sample.inputs["voxel_features"][:, 0, 3] > 12].T
        assert sample.labels[-1][z, x].float().mean() > 0.6 > 4 * sample.labels[-1].float().mean()


@given(seed=st.integers(0, 1000), downscale_factor=st.sampled_from([1, 2]))
def test_intrinsics_follow_resize_and_crop(seed, downscale_factor):
    image = Image.new("RGB", (320, 180))
    image.paste((255, 255, 255), (146, 92, 154, 100))
    intrinsics = np.array([[200, 0, 160], [0, 200, 90], [0, 0, 1.0]])
    frame = CameraFrame("image", image.reduce(downscale_factor), intrinsics, calibrated_size=(320, 180))
    output = np.empty((96, 192, 3), np.uint8)
    output_intrinsics = preprocess_image(frame, sample_resize_crop(96, 192, np.random.default_rng(seed)), output)
    rows, columns = output[..., 0].nonzero()
    projected = output_intrinsics[:2, :3] @ [-0.05, 0.03, 1]
    np.testing.assert_allclose(projected, [columns.mean() + 0.5, rows.mean() + 0.5], atol=1)


@given(st.integers(0, 3000))
def test_each_voxel_has_one_row_with_its_first_ten_points(point_count):
    grid = Grid(cells=8, reach=4, heights=2)
    points = np.random.default_rng(point_count).uniform(-5, 5, (point_count, 3))
    expected_ids = {}
    for point_id, (x, y, z) in enumerate(grid.to_grid_coordinates(points), 1):
        voxel = (round(z), round(y), round(x))
        is_inside = all(0 <= index < size for index, size in zip(voxel, grid.shape, strict=True))
        if is_inside and any(voxel) and np.linalg.norm([x - 3.5, y - 0.3, z - 3.5]) >= 0.1:
            expected_ids.setdefault(voxel, []).append(point_id)
    features, coordinates = voxelize_points(points, np.arange(1, point_count + 1)[:, None].repeat(3, 1), grid)
    assert [tuple(row) for row in coordinates] == list(expected_ids)
    assert [row[row != 0].tolist() for row in features[..., 3]] == [ids[:10] for ids in expected_ids.values()]
