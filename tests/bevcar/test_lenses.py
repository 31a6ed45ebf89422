"""Fisheye cameras: their calibration, and the projection of the grid through them."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright.common.errors import UserError
from segwright.common.geometry import Grid
from segwright.data.bevcar.calibration import parse_calibration
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.lenses import compute_fisheye_rays
from segwright.data.bevcar.poses import transform_points
from segwright.data.bevcar.transforms import drop_sensors
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.geometry import find_camera_views, project_points, project_voxels
from segwright.models.bevcar.registry import create_model
from segwright.train.recipes.bevcar import RECIPES
from support.commands import invoke_cli
from support.rig import create_camera

COEFFICIENTS = [-0.008, 0.042, -0.02, 0.003]
INTRINSICS = np.array([[150.0, 0, 322], [0, 152, 297], [0, 0, 1]])
IMAGE_SIZE = (640, 600)


def create_fisheye_camera(**overrides):
    lens = {"intrinsics": INTRINSICS.tolist(), "distortion": COEFFICIENTS, "distortion_model": "fisheye"}
    return create_camera(0, IMAGE_SIZE, 150) | lens | overrides


def parse_camera(**overrides):
    return parse_calibration({"cameras": {"front": create_fisheye_camera(**overrides)}}, "rig")


def create_model_intrinsics(**overrides):
    lens = parse_camera(**overrides).get_fisheye_lens("front")
    intrinsics = torch.eye(4)
    intrinsics[:3, :3] = torch.from_numpy(INTRINSICS)
    intrinsics[2, 0] = lens.max_angle
    intrinsics[3] = torch.tensor(lens.coefficients)
    return intrinsics


def create_rays(degrees):
    angles = np.radians(degrees)
    return np.column_stack([0.8 * np.sin(angles), -0.6 * np.sin(angles), np.cos(angles)])


def test_projection_matches_opencv_below_90_degrees_and_is_invertible_beyond():
    rays = create_rays([0, 1, 30, 60, 89, 90, 95, 105])
    u, v, in_front = project_points(*torch.from_numpy(7 * rays).T, create_model_intrinsics())
    pixels = torch.stack([u, v], 1).numpy()
    expected, _ = cv2.fisheye.projectPoints(
        rays[None, :5], np.zeros(3), np.zeros(3), INTRINSICS, np.array(COEFFICIENTS)
    )
    assert in_front.all()
    np.testing.assert_allclose(pixels[:5], expected[0], atol=1e-3)
    np.testing.assert_allclose(compute_fisheye_rays(pixels, INTRINSICS, COEFFICIENTS), rays, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "max_degrees"),
    [({"field_of_view": 190}, 95), ({"distortion": []}, 135), ({"distortion": [-0.1, 0, 0, 0]}, 104.6)],
)
def test_points_beyond_the_field_of_view_or_the_turning_point_are_hidden(overrides, max_degrees):
    rays = torch.from_numpy(create_rays([max_degrees - 1, max_degrees + 1, 170, 180]))
    u, _, in_front = project_points(*rays.T, create_model_intrinsics(**overrides))
    assert in_front.tolist() == (u > 0).tolist() == [True, False, False, False]


def test_mixed_rig_keeps_the_pinhole_projection_and_drops_a_fisheye_camera():
    pinhole = torch.eye(4)
    pinhole[:3, :3] = torch.from_numpy(INTRINSICS)
    intrinsics = torch.stack([pinhole, create_model_intrinsics(field_of_view=190)])[None]
    poses = torch.eye(4).repeat(1, 2, 1, 1)
    grid = Grid(cells=40)
    mixed = project_voxels(grid, intrinsics, poses, 600, 640)
    alone = project_voxels(grid, intrinsics[:, :1], poses[:, :1], 600, 640)
    assert mixed.points[:, :1].equal(alone.points)
    assert mixed.in_front[:, :1].equal(alone.in_front)
    views = find_camera_views(mixed)
    assert (views.image_indices == 1).sum() / 40**2 == pytest.approx(0.52, abs=0.015)  # 190° of a square
    dropped = drop_sensors({"intrinsics": intrinsics}, [1], drop_radar=False)["intrinsics"]
    assert not find_camera_views(project_voxels(grid, dropped, poses, 600, 640)).image_indices.any()


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_ground_point_behind_the_image_plane_projects_onto_its_marker(tmp_path, seed):
    camera = create_fisheye_camera()
    target = np.array([[-0.9, 9.0, 0.0]])
    ray = transform_points(target, np.linalg.inv(camera["pose"]))[0]
    ray /= np.linalg.norm(ray)
    assert 93 < np.degrees(np.arccos(ray[2])) < 95
    pixels = np.stack(np.meshgrid(*map(np.arange, IMAGE_SIZE)), -1) + 0.5
    is_marker = compute_fisheye_rays(pixels, INTRINSICS, COEFFICIENTS) @ ray > np.cos(np.radians(2))
    (tmp_path / "drive/front").mkdir(parents=True)
    Image.fromarray(is_marker).convert("RGB").save(tmp_path / "drive/front/0.png")
    (tmp_path / "calibration.yaml").write_text(yaml.safe_dump({"cameras": {"front": camera}}))

    config = DataConfig(root=tmp_path, image_size=(224, 448), random_reference=False)
    dataset = open_split(config, "all", BevModelConfig(radar="none"), require_labels=False)
    inputs = dataset.load_sample(0, None if seed is None else np.random.default_rng(seed)).inputs
    cam_from_ego = np.linalg.inv(dataset.get_ego_from_ref(0) @ inputs["ref_from_cam"][0].numpy())
    u, v, _ = project_points(*torch.from_numpy(transform_points(target, cam_from_ego)).T, inputs["intrinsics"][0])
    expected = np.argwhere(inputs["images"][0, 0].numpy() > 127).mean(0)[::-1] + 0.5
    np.testing.assert_allclose([u.item(), v.item()], expected, atol=0.6)


@pytest.mark.parametrize(
    ("name", "is_fisheye"),
    [
        *((name, True) for name in ("fisheye", "equidistant", "Kannala-Brandt", "OPENCV_FISHEYE")),
        *((name, False) for name in ("pinhole", "plumb_bob", "rational_polynomial")),
    ],
)
def test_model_names(name, is_fisheye):
    assert (parse_camera(distortion_model=name).get_fisheye_lens("front") is not None) == is_fisheye
    values = {"cameras": {"front": create_fisheye_camera(distortion_model="")}, "distortion_model": name}
    assert (parse_calibration(values, "rig").get_fisheye_lens("front") is not None) == is_fisheye


def test_fisheye_coefficients_may_end_with_zeros():
    assert parse_camera(distortion=[*COEFFICIENTS, 0]).get_fisheye_lens("front").coefficients == tuple(COEFFICIENTS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"distortion_model": None}, r"cameras.front: .*\(-0.02, 0.003\) .*`distortion_model: fisheye`"),
        ({"distortion_model": None, "distortion": [0.003, 0.0007, -0.002, 0.0002]}, "implausible as the tangential"),
        ({"distortion_model": "mei"}, "cameras.front.distortion_model: expected pinhole .* got mei"),
        ({"distortion": [*COEFFICIENTS, 0.1]}, "cameras.front.distortion: expected the 4 coefficients .* got 5"),
        ({"distortion_model": "pinhole", "field_of_view": 190}, "field_of_view: applies only with"),
    ],
)
def test_invalid_lens_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        parse_camera(**overrides)


@pytest.mark.parametrize(
    ("focal_length", "distortion"),
    [(150, [-0.28, 0.07, 0.002, -0.001]), (500, [0.26, -0.95, -0.005, 0.003]), (150, [*COEFFICIENTS, 0])],
)
def test_plausible_coefficients_without_a_model_stay_pinhole(focal_length, distortion):
    intrinsics = [focal_length, focal_length, 320, 300]
    calibration = parse_camera(distortion_model=None, distortion=distortion, intrinsics=intrinsics)
    assert calibration.get_fisheye_lens("front") is None


def test_surround_view_rigs_pass_the_plausibility_checks():
    generator = np.random.default_rng(0)
    # Yaw and position of cameras in the bumpers and under the mirrors
    mounts = {"front": (0, 3.7, 0, 0.6), "left": (90, 2, 1, 1), "right": (-90, 2, -1, 1), "rear": (180, -1, 0, 0.9)}
    for trial in range(60):
        cameras = {}
        for index, (name, (yaw, *position)) in enumerate(mounts.items()):
            angles = [yaw + generator.uniform(-15, 15), generator.uniform(-5, 90), generator.uniform(-10, 10)]
            pose = np.eye(4)
            rotation = Rotation.from_euler("ZYX", angles, degrees=True).as_matrix()
            pose[:3, :3] = rotation @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
            pose[:3, 3] = position
            cameras[name if trial % 2 else f"camera{index}"] = create_fisheye_camera(pose=pose.tolist())
        assert list(parse_calibration({"cameras": cameras}, "rig").cameras) == list(cameras)


def load_first_intrinsics(root, overrides=None):
    config = DataConfig(root=root, image_size=(224, 224)).apply_overrides(overrides or {})
    dataset = open_split(config, "all", BevModelConfig(), require_labels=False)
    return dataset.load_sample(0).inputs["intrinsics"]


def test_fisheye_coefficients_in_tables_need_their_model(synthetic_nuscenes_root, tmp_path):
    root = shutil.copytree(synthetic_nuscenes_root, tmp_path / "data")
    path = root / "v1.0-trainval/calibrated_sensor.json"
    path.write_text(json.dumps([row | {"camera_distortion": COEFFICIENTS} for row in json.loads(path.read_text())]))
    with pytest.raises(UserError, match=r"calibrated_sensor.json: .* set data.calibration.distortion_model=fisheye"):
        load_first_intrinsics(root)
    intrinsics = load_first_intrinsics(root, {"calibration.distortion_model": "equidistant"})
    np.testing.assert_allclose(intrinsics[:, 3], [COEFFICIENTS] * 6, rtol=1e-6)
    invoke_cli("prepare", "bevcar", root, tmp_path / "rig", "data.calibration.distortion_model=fisheye")
    assert load_first_intrinsics(tmp_path / "rig").equal(intrinsics)


@pytest.mark.parametrize("architecture", ["transformer", "simple_lift_fuse", "simple_bev"])
def test_every_architecture_uses_the_lens_and_has_finite_gradients(tmp_path, architecture):
    generator = np.random.default_rng(0)
    cameras = {"front": create_fisheye_camera(), "rear": create_camera(180, IMAGE_SIZE, 400)}
    for scene in ("train/a", "val/b"):
        for subdirectory in (*cameras, "labels/road"):
            (tmp_path / scene / subdirectory).mkdir(parents=True)
            pixels = generator.random((60, 64 if subdirectory in cameras else 60)) > 0.5
            Image.fromarray(pixels).convert("RGB").save(tmp_path / scene / subdirectory / "0.png")
    calibration = {"cameras": cameras, "label_reach": 50}
    (tmp_path / "calibration.yaml").write_text(yaml.safe_dump(calibration))
    recipe = RECIPES["demo"].apply_overrides({"data.root": tmp_path, "data.image_size": (32, 64)})
    model_config = recipe.model.apply_overrides(
        {"architecture": architecture, "radar": "none", "class_names": ["road"]}
    )
    dataset = open_split(recipe.data, "train", model_config)
    model = create_model(model_config)

    inputs = dataset.collate([dataset.load_sample(0, generator)]).inputs
    images = (inputs["images"] / 255).requires_grad_()
    model(**inputs | {"images": images}).square().sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad[0, 0].any()

    inputs = dataset.collate([dataset.load_sample(0)]).inputs
    pinhole_intrinsics = inputs["intrinsics"].clone()
    pinhole_intrinsics[..., 2:, :] = torch.eye(4)[2:]
    with torch.no_grad():
        assert not model.eval()(**inputs).allclose(model(**inputs | {"intrinsics": pinhole_intrinsics}))
