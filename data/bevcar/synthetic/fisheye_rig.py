"""Writes synthetic scenes as a rig directory, for another vehicle: four fisheye cameras, one radar and box labels."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import yaml

from segwright.common.io import create_empty_directory
from segwright.common.progress import ProgressBar
from segwright.data.bevcar.calibration import CALIBRATION_FILE_NAMES
from segwright.data.bevcar.lenses import compute_fisheye_rays
from segwright.data.bevcar.poses import pose_to_matrix, transform_points
from segwright.data.bevcar.preprocess import RADAR_COLUMNS
from segwright.data.bevcar.rig.boxes import BOX_COLUMNS
from segwright.data.bevcar.rig.scene import BOXES_DIRECTORY, IGNORE_VEHICLE_MASK, POSES_FILE_NAME
from segwright.data.bevcar.rig.tables import POSE_COLUMNS
from segwright.data.bevcar.synthetic import rendering, sensors
from segwright.data.bevcar.synthetic.scenes import KEYFRAME_COUNT, plan_scenes
from segwright.data.bevcar.synthetic.street import Box, Street, generate_street

CAMERA_POSES = {
    "front": sensors.create_camera_pose(2.2, 0, 2.1, 0, pitch=np.radians(15)),
    "left": sensors.create_camera_pose(0.8, 1.0, 2.4, np.pi / 2, pitch=np.radians(25)),
    "right": sensors.create_camera_pose(0.8, -1.0, 2.4, -np.pi / 2, pitch=np.radians(25)),
    "rear": sensors.create_camera_pose(-2.2, 0, 2.6, np.pi, pitch=np.radians(20)),
}
INTRINSICS = np.array([[80.0, 0, sensors.IMAGE_WIDTH / 2], [0, 80.0, sensors.IMAGE_HEIGHT / 2], [0, 0, 1]])
DISTORTION = (-0.03, 0.008, -0.002, 0.0003)
CAMERA_FIELD_OF_VIEW = 190  # degrees
RADAR_NAME = "front_radar"
RADAR_POSE = sensors.create_level_pose(2.4, 0, 0.5, 0)
RADAR_FIELD_OF_VIEW = 150


def write_fisheye_rig(root: Path, seed: int, scene_count: int) -> None:
    """Write `calibration.yaml`, and scenes of consecutive frames in `train/` and `val/`."""
    scenes = plan_scenes(scene_count)
    rng = np.random.default_rng(seed)
    rays = compute_fisheye_rays(sensors.compute_pixel_centers(), INTRINSICS, DISTORTION)
    rays[rays[..., 2] < np.cos(np.radians(CAMERA_FIELD_OF_VIEW / 2))] = np.nan
    cameras = {name: rendering.Camera(rays, pose_to_matrix(pose)) for name, pose in CAMERA_POSES.items()}
    with create_empty_directory(root) as temporary_directory, ProgressBar("generating", scene_count) as progress_bar:
        _write_calibration(temporary_directory / CALIBRATION_FILE_NAMES[0])
        for index, scene in enumerate(scenes):
            street = generate_street(rng, KEYFRAME_COUNT, is_continuous=True)
            scene_directory = temporary_directory / scene.split / f"street-{seed}-{index:03d}"
            _write_scene(scene_directory, street, scene.weather, cameras, rng)
            progress_bar.advance()


def _write_calibration(path: Path) -> None:
    cameras = {
        name: {
            "pose": sensors.format_pose(pose),
            "intrinsics": INTRINSICS.tolist(),
            "size": [sensors.IMAGE_WIDTH, sensors.IMAGE_HEIGHT],
            "distortion_model": "fisheye",
            "distortion": list(DISTORTION),
            "field_of_view": CAMERA_FIELD_OF_VIEW,
        }
        for name, pose in CAMERA_POSES.items()
    }
    calibration = {"cameras": cameras, "radars": {RADAR_NAME: {"pose": sensors.format_pose(RADAR_POSE)}}}
    path.write_text(yaml.safe_dump(calibration, sort_keys=False, default_flow_style=None), encoding="utf-8")


def _write_scene(
    directory: Path, street: Street, weather: str, cameras: dict[str, rendering.Camera], rng: np.random.Generator
) -> None:
    for name in (*cameras, RADAR_NAME, BOXES_DIRECTORY):
        (directory / name).mkdir(parents=True)
    texture = rendering.render_ground_texture(street)
    pose_rows = []
    for frame_index, (position, heading) in enumerate(street.ego_poses):
        frame = f"{frame_index:06d}"
        ego_pose = sensors.create_level_pose(position[0], position[1], 0, heading)
        pose_rows.append([frame, *ego_pose.tolist()])
        street_from_ego = pose_to_matrix(ego_pose)

        pixel_counts = np.zeros((2, len(street.vehicles)))
        for name, camera in cameras.items():
            image, camera_pixel_counts = camera.render_image(street, texture, street_from_ego)
            rendering.write_image(directory / name / f"{frame}.jpg", image, weather)
            pixel_counts += camera_pixel_counts

        records = sensors.simulate_radar(street, street_from_ego @ pose_to_matrix(RADAR_POSE), rng, RADAR_FIELD_OF_VIEW)
        _write_table(directory / RADAR_NAME / f"{frame}.csv", RADAR_COLUMNS, records[list(RADAR_COLUMNS)])

        visibility_levels = rendering.compute_visibility_levels(pixel_counts)
        box_rows = []
        for vehicle, level in zip(street.vehicles, visibility_levels, strict=True):
            values = _compute_box_values(vehicle, street_from_ego, heading)
            box_rows.append(["car", *values])
            if level == 1:  # as nuScenes' protocol ignores them
                box_rows.append([IGNORE_VEHICLE_MASK, *values])
        _write_table(directory / BOXES_DIRECTORY / f"{frame}.csv", BOX_COLUMNS, box_rows)
    _write_table(directory / POSES_FILE_NAME, POSE_COLUMNS, pose_rows)


def _compute_box_values(box: Box, street_from_ego: np.ndarray, ego_heading: float) -> list[float]:
    """Return the center, the size and the yaw in the ego frame."""
    (center,) = transform_points(np.array([[*box.position, box.size[2] / 2]]), np.linalg.inv(street_from_ego))
    return [round(float(value), 4) for value in (*center, *box.size, box.heading - ego_heading)]


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
