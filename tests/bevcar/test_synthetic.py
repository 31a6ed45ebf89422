"""The generated streets: what each sensor shows, and the fisheye rig."""

import numpy as np
import pytest
from PIL import Image

from segwright.data.bevcar.calibration import read_calibration
from segwright.data.bevcar.poses import pose_to_matrix, transform_points
from segwright.data.bevcar.rig.boxes import read_boxes
from segwright.data.bevcar.rig.tables import read_ego_poses, read_radar_table
from segwright.data.bevcar.synthetic import rendering, sensors
from segwright.data.bevcar.synthetic.street import Box, Street, generate_street
from segwright.evaluate.bevcar.datasets import open_split
from segwright.train.recipes.bevcar import RECIPES
from support.commands import invoke_cli


@pytest.fixture(scope="module")
def fisheye_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fisheye") / "rig"
    invoke_cli("demo-data", "bevcar", root, "rig=fisheye", "scenes=3")
    return root


def create_street(vehicles=(), barriers=()):
    return Street({name: [] for name in rendering.LAYER_COLORS}, list(vehicles), list(barriers), [])


def create_box(x, height=1.5, has_radar_returns=True):
    return Box(np.array([x, 0]), 0, (4, 2, height), np.array([250, 0, 0]), has_radar_returns)


def render_front_image(street):
    camera = rendering.Camera(sensors.compute_pinhole_rays(), pose_to_matrix(sensors.SENSOR_POSES["CAM_FRONT"]))
    return camera.render_image(street, rendering.render_ground_texture(street), np.eye(4))


def simulate_radar(street):
    return sensors.simulate_radar(street, np.eye(4), np.random.default_rng(0))


def read_vehicle_boxes(path):
    """Return `ego_from_box` (N, 4, 4) and the sizes (N, 3)."""
    categories, ego_from_box, sizes = read_boxes(path, check_plausibility=True)
    is_car = np.array(categories) == "car"
    return ego_from_box[is_car], sizes[is_car]


def test_streets_have_barriers_and_vehicles_without_radar_returns():
    rng = np.random.default_rng(0)
    streets = [generate_street(rng, 3) for _ in range(10)]
    vehicles = [vehicle for street in streets for vehicle in street.vehicles]
    assert 0.5 < sum(len(street.barriers) for street in streets) / len(vehicles) < 1
    assert 0.8 < np.mean([vehicle.has_radar_returns for vehicle in vehicles]) < 0.95


def test_only_cameras_distinguish_barriers_and_see_every_vehicle():
    vehicle_street = create_street(vehicles=[create_box(10)])
    barrier_street = create_street(barriers=[create_box(10, height=0.6)])
    assert np.array_equal(simulate_radar(vehicle_street), simulate_radar(barrier_street))
    assert not np.array_equal(render_front_image(vehicle_street)[0], render_front_image(barrier_street)[0])

    missed_street = create_street(vehicles=[create_box(10, has_radar_returns=False)])
    assert np.array_equal(simulate_radar(missed_street), simulate_radar(create_street()))
    assert np.array_equal(render_front_image(missed_street)[0], render_front_image(vehicle_street)[0])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_nearer_vehicle_occludes_the_other(order):
    vehicles = [create_box(10, height=3.5), create_box(20)]
    _, pixel_counts = render_front_image(create_street([vehicles[index] for index in order]))
    assert rendering.compute_visibility_levels(pixel_counts)[order].tolist() == [4, 1]
    # The nearer vehicle's rear face is 2 m × 3.5 m, at 7.5 m from a camera with a focal length of 190 pixels.
    assert pixel_counts[0, order[0]] == pytest.approx(2 * 3.5 * (190 / 7.5) ** 2, rel=0.03)


def test_fisheye_rig_loads_with_box_labels(fisheye_root):
    config = RECIPES["demo"].apply_overrides({"data.root": fisheye_root, "model.class_names": ["vehicle"]})
    for split, sample_count in [("train", 6), ("val", 3)]:
        dataset = open_split(config.data, split, config.model)
        assert len(dataset.names) == sample_count
        sample = dataset.load_sample(0)
        assert len(sample.inputs["images"]) == 4
        assert sample.labels.any()
        assert sample.inputs["voxel_count"] > 0


def test_fisheye_rig_poses_boxes_and_radar_agree(fisheye_root):
    ego_from_radar = np.array(read_calibration(fisheye_root / "calibration.yaml").radars["front_radar"].pose)
    (scene,) = (fisheye_root / "val").iterdir()
    world_centers = []
    has_return = []
    for frame, world_from_ego in read_ego_poses(scene / "poses.csv", ["000000", "000001", "000002"]).items():
        ego_from_box, sizes = read_vehicle_boxes(scene / f"boxes/{frame}.csv")
        world_centers.append((world_from_ego @ ego_from_box)[:, :3, 3])
        points = transform_points(read_radar_table(scene / f"front_radar/{frame}.csv")[:, :3], ego_from_radar)
        is_inside = (np.abs(transform_points(points, np.linalg.inv(ego_from_box))) < sizes[:, None] / 2).all(-1)
        x, y = ego_from_box[:, :2, 3].T
        has_return.extend(is_inside.any(1)[x > 5 + np.abs(y) / 2])  # within the field of view
    assert np.ptp(world_centers, axis=0).max() < 1e-3
    assert np.mean(has_return) > 0.7


def test_fisheye_images_are_black_only_outside_the_image_circle(fisheye_root):
    image = np.asarray(Image.open(next(fisheye_root.glob("val/*/front/*.jpg"))))
    assert image[:8, :8].max() < 10
    assert image[:8, 120:136].min() > 100
