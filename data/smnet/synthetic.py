"""Generate furnished rooms with labeled points, rendered in Habitat's format. Every object has a random color."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy

from segwright.common.errors import UserError
from segwright.common.io import create_empty_directory
from segwright.common.progress import ProgressBar
from segwright.data.io.class_list import CLASS_FILE_NAME
from segwright.data.io.hdf5 import write_hdf5
from segwright.data.smnet.dataset import BOUNDING_BOXES_FILE, PREPARE_CONFIG_FILE, SPLITS_FILE
from segwright.data.smnet.sequences import HABITAT_DEPTH_RANGE, compute_habitat_intrinsics, convert_habitat_poses

DEFAULT_ROOM_COUNT = 90
FRAME_COUNT = 12
IMAGE_SIZE = (96, 128)
CLASS_NAMES = ("void", "bed", "sofa", "table", "chair", "cabinet")
PREPARE_SETTINGS = {
    "model": {"encoder": {"name": "colour"}, "cell": 0.08},
    "data": {"frames": 4, "crop": 48, "samples": 6},
}
# Lengths are in meters.
CAMERA_HEIGHT = 1.25
CEILING_HEIGHT = 2.6
FURNITURE_SPACING = 2.2
# Furniture stands on a 3×3 grid. The center is free for the camera.
_FURNITURE_POSITIONS = [(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)]
_MIN_FURNITURE_SIZES = {
    "bed": (1.2, 0.4, 1.6),
    "sofa": (1.4, 0.4, 0.7),
    "table": (1.0, 0.7, 0.7),
    "chair": (0.45, 0.42, 0.45),
    "cabinet": (0.8, 0.95, 0.45),
}


class Room(NamedTuple):
    """Axis-aligned boxes, with y up. The first box is the room itself, seen from inside."""

    boxes: np.ndarray  # (N, 2, 3) minimum and maximum corners
    labels: np.ndarray  # (N,)
    instances: np.ndarray  # (N,)
    colors: np.ndarray  # (N, 3)


def write_synthetic_dataset(root: Path, seed: int = 0, room_count: int = DEFAULT_ROOM_COUNT) -> None:
    """Write a dataset to the new directory `root`. Every sixth room, starting with the first, is for validation."""
    if not 2 <= room_count <= 10_000:
        raise UserError(f"Cannot generate {room_count} rooms. Choose between 2 and 10,000.")
    rng = np.random.default_rng(seed)
    floors = [f"room{index:03d}_0" for index in range(room_count)]
    bounding_boxes = {}
    with create_empty_directory(root) as temporary_root, ProgressBar("generating", room_count) as progress_bar:
        for floor in floors:
            room = create_random_room(rng)
            _write_sequence(temporary_root / "tours" / f"{floor}.h5", room, rng)
            _write_top_face_points(temporary_root / "object_point_clouds" / f"{floor}.h5", room)
            walls = room.boxes[0]
            bounding_boxes[floor] = {"center": walls.mean(0).tolist(), "sizes": np.ptp(walls, 0).tolist()}
            progress_bar.advance()
        train_floors = [floor for index, floor in enumerate(floors) if index % 6 != 0]
        json_files = {
            SPLITS_FILE: {"train_envs": train_floors, "val_envs": floors[::6]},
            BOUNDING_BOXES_FILE: bounding_boxes,
            PREPARE_CONFIG_FILE: PREPARE_SETTINGS,
        }
        for file_name, contents in json_files.items():
            (temporary_root / file_name).write_text(json.dumps(contents, indent=1), encoding="utf-8")
        (temporary_root / CLASS_FILE_NAME).write_text("\n".join(CLASS_NAMES) + "\n", encoding="utf-8")


def create_random_room(rng: np.random.Generator) -> Room:
    """Return a room centered at x = z = 0, with eight objects of random class, size and orientation."""
    half_x, half_z = 1.5 * FURNITURE_SPACING + rng.uniform(0, 0.3, 2)
    boxes = [np.array([[-half_x, 0, -half_z], [half_x, CEILING_HEIGHT, half_z]])]
    labels = [0]
    instances = [0]
    for instance, (x, z) in enumerate(_FURNITURE_POSITIONS, 1):
        label = int(rng.integers(1, len(CLASS_NAMES)))
        object_boxes = _create_furniture(CLASS_NAMES[label], rng)
        if rng.random() < 0.5:
            object_boxes = object_boxes[..., [2, 1, 0]]
        mirror_signs = [rng.choice([-1, 1]), 1, rng.choice([-1, 1])]
        object_boxes = np.sort(object_boxes * mirror_signs, 1)
        position = np.array([x, 0, z]) * (FURNITURE_SPACING + rng.uniform(-0.15, 0.1, 3))
        boxes += list(object_boxes + position)
        labels += [label] * len(object_boxes)
        instances += [instance] * len(object_boxes)
    instance_colors = rng.uniform(40, 230, (len(_FURNITURE_POSITIONS) + 1, 3))
    return Room(np.array(boxes), np.array(labels), np.array(instances), instance_colors[instances])


def render_room(
    room: Room, pose: np.ndarray, intrinsics: np.ndarray, image_size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Cast one ray per pixel against the room's boxes, with the slab method.

    Args:
        room: The scene.
        pose: (4, 4) matrix from the camera (x right, y down, z forward) to the world.
        intrinsics: (3, 3) camera matrix.
        image_size: Height and width.

    Returns:
        The (H, W, 3) uint8 RGB image, and the (H, W) depth in meters along the optical axis.
    """
    v, u = np.indices(image_size).reshape(2, -1)
    rays = (pose[:3, :3] @ np.linalg.inv(intrinsics) @ [u, v, np.ones_like(u)]).astype(np.float32)  # (3, pixels)
    inverse_rays = 1 / np.where(np.abs(rays) < 1e-9, np.float32(1e-9), rays)
    relative_boxes = (room.boxes - pose[:3, 3]).astype(np.float32)
    min_plane_depths = relative_boxes[:, 0, :, None] * inverse_rays  # (boxes, 3, pixels)
    max_plane_depths = relative_boxes[:, 1, :, None] * inverse_rays
    entry_depths = np.minimum(min_plane_depths, max_plane_depths)
    exit_depths = np.maximum(min_plane_depths, max_plane_depths)
    # The camera is inside the first box, so rays hit that box where they exit it.
    entry_depths[0] = np.where(exit_depths[0] == exit_depths[0].min(0), exit_depths[0], -np.inf)
    hit_depths = entry_depths.max(1)
    hit_depths[(hit_depths > exit_depths.min(1)) | (hit_depths <= 0)] = np.inf

    nearest_boxes = hit_depths.argmin(0)
    pixel_indices = np.arange(len(u))
    face_axes = entry_depths[nearest_boxes, :, pixel_indices].argmax(1)
    shading = np.array([0.8, 1, 0.65])[face_axes]
    color = (room.colors[nearest_boxes] * shading[:, None]).astype(np.uint8)
    return color.reshape(*image_size, 3), hit_depths[nearest_boxes, pixel_indices].reshape(image_size)


def _create_furniture(class_name: str, rng: np.random.Generator) -> np.ndarray:
    """Return the (N, 2, 3) boxes of one object that stands at the origin."""
    width, height, depth = np.multiply(_MIN_FURNITURE_SIZES[class_name], rng.uniform(1, 1.2, 3))
    half_x = width / 2
    half_z = depth / 2
    has_legs = class_name in ("table", "chair")
    body_bottom = height - 0.04 if has_legs else 0
    boxes = [((-half_x, body_bottom, -half_z), (half_x, height, half_z))]
    if has_legs:
        for leg_x in (-half_x, half_x - 0.05):
            for leg_z in (-half_z, half_z - 0.05):
                boxes.append(((leg_x, 0, leg_z), (leg_x + 0.05, height, leg_z + 0.05)))
    if class_name in ("sofa", "chair"):
        backrest_thickness = 0.2 if class_name == "sofa" else 0.05
        boxes.append(((-half_x, height, -half_z), (half_x, height + 0.4, -half_z + backrest_thickness)))
    return np.array(boxes)


def _write_top_face_points(path: Path, room: Room) -> None:
    """Write a labeled point cloud that covers the top face of each furniture box."""
    faces = []
    for (min_x, _, min_z), (max_x, top, max_z) in room.boxes[1:]:
        face_grid = np.mgrid[min_x:max_x:0.015, top : top + 0.5, min_z:max_z:0.015]
        faces.append(face_grid.reshape(3, -1).T)
    point_counts = [len(face) for face in faces]
    with write_hdf5(path) as file:
        file["vertices"] = np.concatenate(faces).astype(np.float32)
        file["sem_ids"] = room.labels[1:].repeat(point_counts).astype(np.uint8)
        file["obj_ids"] = room.instances[1:].repeat(point_counts).astype(np.uint8)


def _write_sequence(path: Path, room: Room, rng: np.random.Generator) -> None:
    """Write the frames of a camera that makes one turn on a small circle at the room's center, pitched down."""
    headings = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, FRAME_COUNT, endpoint=False)
    positions = np.column_stack([-0.5 * np.sin(headings), np.full(FRAME_COUNT, CAMERA_HEIGHT), -0.5 * np.cos(headings)])
    quaternions = scipy.spatial.transform.Rotation.from_euler(
        "YX", np.column_stack([headings, np.full(FRAME_COUNT, -0.35)])
    ).as_quat()
    intrinsics = compute_habitat_intrinsics(*IMAGE_SIZE)
    images = [render_room(room, pose, intrinsics, IMAGE_SIZE) for pose in convert_habitat_poses(positions, quaternions)]
    colors = np.array([color for color, _ in images])
    depths = np.array([depth for _, depth in images])
    noise = rng.integers(-8, 9, colors.shape, np.int16)
    with write_hdf5(path) as file:
        file["rgb"] = (colors + noise).clip(0, 255).astype(np.uint8)
        file["depth"] = (depths / HABITAT_DEPTH_RANGE).clip(0, 1).astype(np.float32)
        file["sensor_positions"] = positions
        file["sensor_rotations"] = quaternions
