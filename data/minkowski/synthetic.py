"""Synthetic rooms, in the layout of prepared ScanNet or as Synthia sequences. Every object has a random color."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.common.io import create_empty_directory
from segwright.common.progress import ProgressBar
from segwright.data.minkowski.benchmarks import SCANNET_FIRST_TEST_SCENE, SCANNET_VAL_SCENES, get_synthia_pose_path
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.voxelize import create_rotation_matrix

DEFAULT_ROOM_COUNT = 120
MAX_ROOM_COUNT = 670  # limited by the number of ScanNet scene names
VALIDATION_INTERVAL = 6
FRAMES_PER_SEQUENCE = 5
SYNTHETIC_CLASSES = {1: "wall", 2: "floor", 3: "cabinet", 5: "chair", 7: "table"}  # NYU40 ids
_NYU40_TO_SYNTHIA = np.array([0, 2, 3, 8, 0, 10, 0, 5])  # to building, road, car, pedestrian and fence
POINTS_PER_SQUARE_METER = 250
CELL_SIZE = 1.5  # in meters; the floor is a grid with one furniture object per cell


class _Box(NamedTuple):
    center: tuple[float, float, float]
    size: tuple[float, float, float]


def write_synthetic_dataset(
    root: Path, seed: int = 0, room_count: int = DEFAULT_ROOM_COUNT, *, sequences: bool = False
) -> None:
    """Write a dataset whose file names select the official splits. Rooms 0, 6, 12, ... are validation data.

    Args:
        root: The output directory, which must be new or empty.
        seed: Seed of the random generator.
        room_count: Number of rooms.
        sequences: Whether to write each room as a Synthia sequence instead of a ScanNet scan.
    """
    if not 2 <= room_count <= MAX_ROOM_COUNT:
        raise UserError(f"Cannot generate {room_count} rooms. Choose a room count from 2 to {MAX_ROOM_COUNT}.")
    rng = np.random.default_rng(seed)
    val_scenes = iter(sorted(SCANNET_VAL_SCENES))
    train_scenes = iter(sorted(set(range(SCANNET_FIRST_TEST_SCENE)) - SCANNET_VAL_SCENES))
    with create_empty_directory(root) as temporary_root, ProgressBar("generating", room_count) as progress:
        for index in range(room_count):
            is_validation = index % VALIDATION_INTERVAL == 0
            if sequences:
                sequence_id = "05" if is_validation else "01"
                weather = "FOG" if index == 0 else f"ROOM{index}"
                _write_sequence(temporary_root / f"SYNTHIA-SEQS-{sequence_id}-{weather}", rng)
            else:
                scene = next(val_scenes if is_validation else train_scenes)
                (temporary_root / "train").mkdir(exist_ok=True)
                write_ply(temporary_root / f"train/scene{scene:04d}_00.ply", *generate_room(rng))
            progress.advance()


def generate_room(
    rng: np.random.Generator, grid_shape: tuple[int, int] | None = None, density: float = POINTS_PER_SQUARE_METER
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate one furnished room.

    Args:
        rng: The random generator.
        grid_shape: Number of furniture cells along x and y; default: 2 or 3 each.
        density: Points per square meter of surface.

    Returns:
        Points (N, 3) in meters with z up, float colors (N, 3) from 0 to 255, and NYU40 labels (N,).
    """
    column_count, row_count = grid_shape or rng.integers(2, 4, 2).tolist()
    width = column_count * CELL_SIZE + 0.4
    depth = row_count * CELL_SIZE + 0.4
    height = rng.uniform(1.9, 2.4)
    object_labels = [2]
    object_points = [_sample_surface([_Box((0, 0, 0), (width, depth, 0))], density, rng)]
    for offset in (-0.5, 0.5):
        for wall in (
            _Box((offset * width, 0, height / 2), (0, depth, height)),
            _Box((0, offset * depth, height / 2), (width, 0, height)),
        ):
            object_labels.append(1)
            object_points.append(_sample_surface([wall], density, rng))
    for column, row in np.ndindex(column_count, row_count):
        label = int(rng.choice([3, 5, 7]))
        cell_center = ((column - (column_count - 1) / 2) * CELL_SIZE, (row - (row_count - 1) / 2) * CELL_SIZE, 0)
        points = _sample_surface(list(_generate_furniture(label, rng)), density, rng)
        points = points @ create_rotation_matrix(2, rng.uniform(0, 360)).T
        object_labels.append(label)
        object_points.append(points + cell_center + np.append(rng.uniform(-0.1, 0.1, 2), 0))
    points = np.concatenate(object_points) @ create_rotation_matrix(2, rng.uniform(0, 360)).T
    point_counts = list(map(len, object_points))
    order = rng.permutation(len(points))
    colors = rng.uniform(20, 235, (len(object_points), 3)).repeat(point_counts, 0) + rng.normal(0, 6, points.shape)
    labels = np.repeat(object_labels, point_counts)
    points = points + rng.normal(0, 0.002, points.shape)
    return points[order], colors.clip(0, 255)[order], labels[order]


def _generate_furniture(label: int, rng: np.random.Generator) -> Iterator[_Box]:
    if SYNTHETIC_CLASSES[label] == "cabinet":
        width, depth, height = rng.uniform((0.6, 0.4, 0.8), (1.1, 0.6, 1.8))
        yield _Box((0, 0, height / 2), (width, depth, height))
        return
    is_table = SYNTHETIC_CLASSES[label] == "table"
    width, depth, height = rng.uniform((0.8, 0.6, 0.7), (1.1, 0.8, 0.85)) if is_table else rng.uniform(0.42, 0.55, 3)
    yield _Box((0, 0, height), (width, depth, 0.03))
    for x, y in np.ndindex(2, 2):
        yield _Box(((x - 0.5) * (width - 0.05), (y - 0.5) * (depth - 0.05), height / 2), (0.05, 0.05, height))
    if not is_table:
        yield _Box((0, depth / 2, height + 0.25), (width, 0.03, 0.5))


def _sample_surface(boxes: list[_Box], density: float, rng: np.random.Generator) -> np.ndarray:
    """Return random points on the faces of `boxes`, except faces that touch the floor. A flat box has one face."""
    face_points = []
    for center, size in boxes:
        for axis in range(3):
            has_lower_face = size[axis] > 0 and (axis < 2 or center[2] > size[2] / 2)
            point_count = round(density * np.prod(np.delete(size, axis)))
            for face_offset in (0.5, -0.5) if has_lower_face else (0.5,):
                unit_points = rng.random((point_count, 3)) - 0.5
                unit_points[:, axis] = face_offset
                face_points.append(center + unit_points * size)
    return np.concatenate(face_points)


def _write_sequence(directory: Path, rng: np.random.Generator) -> None:
    """Write the frames and poses of a camera that moves through a room scaled by 1.5, in centimeters with y up."""
    points, colors, labels = generate_room(rng)
    world_points = 150 * points[:, [0, 2, 1]]
    axis_flip = np.diag([1, -1, -1])
    for frame_index in range(FRAMES_PER_SEQUENCE):
        rotation = create_rotation_matrix(1, 10 * frame_index)
        position = np.array([30.0 * frame_index, 150, 0])
        is_visible = rng.random(len(world_points)) < 0.7
        extrinsics = np.eye(4)
        extrinsics[:3, :3] = (axis_flip @ rotation @ axis_flip).T * [[-1], [1], [1]]
        extrinsics[3, :3] = axis_flip @ position / -100
        cloud_path = directory / f"point_clouds/{frame_index:06d}.ply"
        pose_path = get_synthia_pose_path(cloud_path)
        cloud_path.parent.mkdir(parents=True, exist_ok=True)
        pose_path.parent.mkdir(parents=True, exist_ok=True)
        camera_points = (world_points[is_visible] - position) @ rotation
        write_ply(cloud_path, camera_points, colors[is_visible], _NYU40_TO_SYNTHIA[labels[is_visible]])
        np.savetxt(pose_path, extrinsics.reshape(1, 16))
