"""Writes synthetic scenes in the nuScenes file format, so that the demo exercises the real reader."""

import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from segwright.common.io import create_empty_directory
from segwright.common.progress import ProgressBar
from segwright.data.bevcar.nuscenes.layout import CAMERAS, RADARS
from segwright.data.bevcar.nuscenes.radar import encode_radar_pcd
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.synthetic import rendering, sensors
from segwright.data.bevcar.synthetic.scenes import DEFAULT_SCENE_COUNT, KEYFRAME_COUNT, plan_scenes
from segwright.data.bevcar.synthetic.street import SCENE_HALF_EXTENT, Box, Street, generate_street
from segwright.data.nuscenes_splits import get_official_scenes

LOCATION = "demo-town"
type Row = dict[str, Any]


def write_synthetic_dataset(root: Path, seed: int = 0, scene_count: int = DEFAULT_SCENE_COUNT) -> None:
    """Write scenes under official scene names of the splits `train` and `val`."""
    scenes = plan_scenes(scene_count)
    scene_names = {split: iter(get_official_scenes(split)) for split in ("train", "val")}
    with create_empty_directory(root) as temporary_directory, ProgressBar("generating", scene_count) as progress_bar:
        writer = _NuScenesWriter(temporary_directory, seed)
        for index, scene in enumerate(scenes):
            writer.add_scene(index, next(scene_names[scene.split]), scene.weather)
            progress_bar.advance()
        writer.write_tables()


class _NuScenesWriter:
    def __init__(self, root: Path, seed: int) -> None:
        self.root = root
        self.rng = np.random.default_rng(seed)
        self.tables: dict[str, list[Row]] = {name: [] for name in ("attribute", "instance", "sample_annotation")}
        self.map_tables: dict[str, list[Row]] = {name: [] for name in rendering.LAYER_COLORS}
        self.log_row = self._add_row("log", logfile="demo", vehicle="demo", date_captured="", location=LOCATION)
        self.category_row = self._add_row("category", name="vehicle.car", description="")
        log_tokens = [self.log_row["token"]]
        self._add_row("map", category="semantic_prior", filename=f"maps/{LOCATION}.png", log_tokens=log_tokens)
        for number, level in enumerate(("v0-40", "v40-60", "v60-80", "v80-100"), 1):
            self._add_row("visibility", level=level, description="")["token"] = str(number)
        rays = sensors.compute_pinhole_rays()
        self.cameras = {name: rendering.Camera(rays, pose_to_matrix(sensors.SENSOR_POSES[name])) for name in CAMERAS}
        self.calibration_rows = {}
        for channel, pose in sensors.SENSOR_POSES.items():
            sensor = self._add_row("sensor", channel=channel, modality=_get_modality(channel))
            intrinsics = sensors.INTRINSICS.tolist() if channel in CAMERAS else []
            self.calibration_rows[channel] = self._add_row(
                "calibrated_sensor",
                sensor_token=sensor["token"],
                camera_intrinsic=intrinsics,
                **sensors.format_pose(pose),
            )

    def add_scene(self, index: int, name: str, weather: str) -> None:
        street = generate_street(self.rng, KEYFRAME_COUNT)
        origin = (np.array(divmod(index, 30)) + 0.5) * 4 * SCENE_HALF_EXTENT  # scenes do not overlap on the map
        self._add_street_to_map(street, origin)
        scene = self._add_row(
            "scene", name=name, description=weather, log_token=self.log_row["token"], nbr_samples=KEYFRAME_COUNT
        )
        texture = rendering.render_ground_texture(street)
        instances = [self._add_row("instance", category_token=self.category_row["token"]) for _ in street.vehicles]
        sequences: dict[str, list[Row]] = defaultdict(list)  # rows to link by `prev` and `next`
        for frame_index, (position, heading) in enumerate(street.ego_poses):
            timestamp = 1_500_000_000_000_000 + 100_000_000 * index + 500_000 * frame_index
            sample = self._add_row("sample", timestamp=timestamp, scene_token=scene["token"])
            sequences["sample"].append(sample)
            street_pose = sensors.create_level_pose(position[0], position[1], 0, heading)
            world_pose = street_pose + np.pad(origin, (0, 5))
            street_from_ego = pose_to_matrix(street_pose)
            pixel_counts = np.zeros((2, len(street.vehicles)))
            for channel, sensor_pose in sensors.SENSOR_POSES.items():
                for age in (75_000, 0) if channel in RADARS else (0,):
                    reading = self._add_reading(sample, channel, age, world_pose)
                    sequences[channel].append(reading)
                    path = self.root / reading["filename"]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if channel in CAMERAS:
                        image, camera_pixel_counts = self.cameras[channel].render_image(
                            street, texture, street_from_ego
                        )
                        rendering.write_image(path, image, weather)
                        pixel_counts += camera_pixel_counts
                    elif channel in RADARS:
                        street_from_radar = street_from_ego @ pose_to_matrix(sensor_pose)
                        path.write_bytes(encode_radar_pcd(sensors.simulate_radar(street, street_from_radar, self.rng)))
            visibility_levels = rendering.compute_visibility_levels(pixel_counts)
            for vehicle, instance, level in zip(street.vehicles, instances, visibility_levels, strict=True):
                sequences[instance["token"]].append(self._add_annotation(sample, instance, vehicle, origin, level))
        for sequence in sequences.values():
            _link_rows(sequence)
        scene["first_sample_token"] = sequences["sample"][0]["token"]
        scene["last_sample_token"] = sequences["sample"][-1]["token"]

    def write_tables(self) -> None:
        files: dict[str, object] = {f"v1.0-trainval/{name}.json": rows for name, rows in self.tables.items()}
        files[f"maps/expansion/{LOCATION}.json"] = {"version": "1.3", **self.map_tables}
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(json.dumps(content), encoding="utf-8")
        Image.new("L", (1, 1)).save(self.root / f"maps/{LOCATION}.png")  # the map table must refer to an existing file

    def _create_row(self, fields: Row) -> Row:
        return {"token": f"{self.rng.integers(2**63):032x}", **fields}

    def _add_row(self, table: str, **fields: Any) -> Row:
        row = self._create_row(fields)
        self.tables.setdefault(table, []).append(row)
        return row

    def _add_map_row(self, table: str, **fields: Any) -> str:
        """Return the token of the new row."""
        row = self._create_row(fields)
        self.map_tables.setdefault(table, []).append(row)
        return str(row["token"])

    def _add_reading(self, sample: Row, channel: str, age: int, ego_pose: np.ndarray) -> Row:
        timestamp = sample["timestamp"] - age
        is_camera = channel in CAMERAS
        file_format = "jpg" if is_camera else "pcd"
        directory = "samples" if age == 0 else "sweeps"
        return self._add_row(
            "sample_data",
            sample_token=sample["token"],
            ego_pose_token=self._add_row("ego_pose", timestamp=timestamp, **sensors.format_pose(ego_pose))["token"],
            calibrated_sensor_token=self.calibration_rows[channel]["token"],
            timestamp=timestamp,
            fileformat=file_format,
            is_key_frame=age == 0,
            width=sensors.IMAGE_WIDTH if is_camera else 0,
            height=sensors.IMAGE_HEIGHT if is_camera else 0,
            filename=f"{directory}/{channel}/demo__{channel}__{timestamp}.{file_format}",
        )

    def _add_annotation(self, sample: Row, instance: Row, vehicle: Box, origin: np.ndarray, visibility: int) -> Row:
        length, width, height = vehicle.size
        x, y = vehicle.position + origin
        return self._add_row(
            "sample_annotation",
            sample_token=sample["token"],
            instance_token=instance["token"],
            visibility_token=str(visibility),
            attribute_tokens=[],
            size=[width, length, height],
            **sensors.format_pose(sensors.create_level_pose(x, y, height / 2, vehicle.heading)),
        )

    def _add_street_to_map(self, street: Street, origin: np.ndarray) -> None:
        for layer, geometries in street.layers.items():
            for geometry in geometries:
                if geometry.geom_type == "LineString":
                    node_tokens = self._add_nodes(shapely.get_coordinates(geometry) + origin)
                    self._add_map_row(layer, line_token=self._add_map_row("line", node_tokens=node_tokens))
                    continue
                node_tokens = self._add_nodes(shapely.get_coordinates(geometry.exterior)[:-1] + origin)
                polygon_token = self._add_map_row("polygon", exterior_node_tokens=node_tokens, holes=[])
                if layer == "drivable_area":
                    self._add_map_row(layer, polygon_tokens=[polygon_token])
                else:
                    self._add_map_row(layer, polygon_token=polygon_token)

    def _add_nodes(self, points: np.ndarray) -> list[str]:
        return [self._add_map_row("node", x=x, y=y) for x, y in points.tolist()]


def _get_modality(channel: str) -> str:
    if channel in CAMERAS:
        return "camera"
    return "radar" if channel in RADARS else "lidar"


def _link_rows(rows: list[Row]) -> None:
    rows[0]["prev"] = ""
    rows[-1]["next"] = ""
    for earlier, later in pairwise(rows):
        earlier["next"] = later["token"]
        later["prev"] = earlier["token"]
