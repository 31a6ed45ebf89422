"""Random street layouts: a main road, an optional crossroad, vehicles and barriers.

Finding the vehicles needs both sensors: barriers have the radar returns of a vehicle, some vehicles have none, and
the images are too small to give a vehicle's distance accurately.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import shapely
from shapely import affinity

SCENE_HALF_EXTENT = 70  # meters from the center of a scene to its edge
LANE_WIDTH = 5.0  # wider than a real lane, since dividers are rasterized three cells wide
WALKWAY_WIDTH = 3.0
KEYFRAME_DISTANCE = 5.0  # meters between the ego poses of a continuous trajectory
BARRIER_PROBABILITY = 0.4
BARRIER_HEIGHT = 0.6
BARRIER_COLOR = (255, 120, 0)
RADAR_MISS_PROBABILITY = 0.1
type MapLayers = dict[str, list[shapely.Geometry]]  # by map class
type EgoPose = tuple[np.ndarray, float]  # position (2,) and heading


@dataclass
class Box:
    """A vehicle or a barrier, standing on the ground."""

    position: np.ndarray  # (2,) in the street's frame
    heading: float
    size: tuple[float, float, float]  # length, width, height
    color: np.ndarray
    has_radar_returns: bool


@dataclass
class Street:
    """A scene in a frame whose origin is on the main road, which runs along x."""

    layers: MapLayers
    vehicles: list[Box]
    barriers: list[Box]  # unlabeled
    ego_poses: list[EgoPose]  # one per keyframe


def generate_street(rng: np.random.Generator, keyframe_count: int, *, is_continuous: bool = False) -> Street:
    """Return a random street with `keyframe_count` ego poses: independent ones, or consecutive ones on a line."""
    layers, half_width = _generate_road(rng)
    if rng.random() < 0.7:
        angle = rng.uniform(60, 120)
        offset = rng.uniform(-15, 15)
        crossroad_layers, crossroad_half_width = _generate_road(rng)
        _add_crossings(layers, offset, crossroad_half_width, half_width)
        for name, geometries in crossroad_layers.items():
            for geometry in geometries:
                layers[name].append(affinity.translate(affinity.rotate(geometry, angle, origin=(0, 0)), offset))
    roads = layers["drivable_area"]
    road_area = shapely.union_all(roads)
    junction = shapely.intersection_all(roads).buffer(5) if len(roads) > 1 else shapely.Polygon()
    excluded_areas = {
        "walkway": road_area,
        "carpark_area": road_area,
        "road_divider": junction,
        "lane_divider": junction,
    }
    for name, excluded_area in excluded_areas.items():
        geometries = shapely.get_parts(shapely.difference(layers[name], excluded_area))
        layers[name] = [geometry for geometry in geometries if not geometry.is_empty]

    generate_ego_poses = _generate_trajectory if is_continuous else _generate_independent_poses
    ego_poses = generate_ego_poses(rng, keyframe_count, half_width - 1.5)
    paved_area = shapely.union_all([road_area, *layers["carpark_area"]])
    return Street(layers, *_generate_boxes(rng, paved_area, ego_poses), ego_poses)


def _generate_independent_poses(rng: np.random.Generator, pose_count: int, max_offset: float) -> list[EgoPose]:
    """The lateral position and the heading are random, so that the model cannot learn a constant road layout."""
    ego_poses = []
    for x in np.sort(rng.uniform(-18, 18, pose_count)):
        y = rng.uniform(-max_offset, max_offset)
        ego_poses.append((np.array([x, y]), rng.uniform(-np.pi, np.pi)))
    return ego_poses


def _generate_trajectory(rng: np.random.Generator, pose_count: int, max_offset: float) -> list[EgoPose]:
    """Return poses at constant velocity, between two random lateral positions and in either direction of the road."""
    length = KEYFRAME_DISTANCE * (pose_count - 1)
    start_y, end_y = rng.uniform(-max_offset, max_offset, 2)
    start = np.array([rng.uniform(-12, 12), start_y])
    heading = np.arctan2(end_y - start_y, rng.choice([-length, length]))
    step = KEYFRAME_DISTANCE * np.array([np.cos(heading), np.sin(heading)])
    return [(start + index * step, heading) for index in range(pose_count)]


def _generate_road(rng: np.random.Generator) -> tuple[MapLayers, float]:
    """Return the layers of a road along x, and its half width."""
    lane_count = int(rng.integers(1, 3))  # per direction
    half_width = lane_count * LANE_WIDTH
    outer_edge = half_width + WALKWAY_WIDTH

    def create_strip(min_y: float, max_y: float) -> shapely.Polygon:
        return shapely.box(-SCENE_HALF_EXTENT, min_y, SCENE_HALF_EXTENT, max_y)

    def create_line(y: float) -> shapely.LineString:
        return shapely.LineString([(-SCENE_HALF_EXTENT, y), (SCENE_HALF_EXTENT, y)])

    car_park_x = rng.uniform(-30, 15)
    car_park_sign = rng.choice([-1, 1])
    car_park = shapely.box(car_park_x, car_park_sign * outer_edge, car_park_x + 18, car_park_sign * (outer_edge + 9))
    layers = {
        "drivable_area": [create_strip(-half_width, half_width)],
        "carpark_area": [car_park],
        "ped_crossing": [],
        "walkway": [create_strip(half_width, outer_edge), create_strip(-outer_edge, -half_width)],
        "stop_line": [],
        "road_divider": [create_line(0)],
        "lane_divider": [
            create_line(sign * lane * LANE_WIDTH) for sign, lane in product((-1, 1), range(1, lane_count))
        ],
    }
    return layers, half_width


def _add_crossings(layers: MapLayers, junction_x: float, crossroad_half_width: float, half_width: float) -> None:
    for sign in (-1, 1):
        start_x = junction_x + sign * (crossroad_half_width + 3)
        layers["ped_crossing"].append(shapely.box(start_x, -half_width, start_x + sign * 4, half_width))
        layers["stop_line"].append(shapely.box(start_x + sign * 5, 0, start_x + sign * 7.5, sign * half_width))


def _generate_boxes(
    rng: np.random.Generator, paved_area: shapely.Geometry, ego_poses: list[EgoPose]
) -> tuple[list[Box], list[Box]]:
    """Return vehicles and barriers. Their footprints have one distribution, so radar cannot tell them apart."""
    occupied_positions = [position for position, _ in ego_poses]
    candidates = rng.uniform(-40, 40, (90, 2))
    # Many boxes are off the road. Otherwise the model could infer the road from the radar returns alone.
    candidates = candidates[shapely.contains_xy(paved_area, *candidates.T) | (rng.random(len(candidates)) < 0.5)]
    vehicles = []
    barriers = []
    for position in candidates:
        if np.linalg.norm(occupied_positions - position, axis=1).min() <= 6.5:
            continue
        occupied_positions.append(position)
        heading = rng.normal(0, 0.15)
        footprint = rng.uniform(4.2, 5.2), rng.uniform(1.8, 2.1)
        if rng.random() < BARRIER_PROBABILITY:
            size = (*footprint, BARRIER_HEIGHT)
            barriers.append(Box(position, heading, size, np.array(BARRIER_COLOR), has_radar_returns=True))
        else:
            size = (*footprint, rng.uniform(1.4, 1.9))
            has_radar_returns = rng.random() >= RADAR_MISS_PROBABILITY
            vehicles.append(Box(position, heading, size, rng.uniform(20, 255, 3), has_radar_returns))
    return vehicles, barriers
