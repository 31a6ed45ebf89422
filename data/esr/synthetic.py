"""Generate scenes of moving polygons, simulated at two resolutions and stored in the upstream layout."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from segwright.common.errors import UserError
from segwright.common.io import create_empty_directory, write_text
from segwright.common.progress import ProgressBar
from segwright.data.esr.simulation import resize_image, simulate_levels
from segwright.data.esr.split_lists import LIST_FILES, SplitListConfig, format_split_list, sample_split_lists
from segwright.data.io.hdf5 import write_hdf5

DEFAULT_SCENE_COUNT = 30
FRAME_COUNT = 60
FRAME_RATE = 240
SENSOR_SIZE = 64, 96
POLYGON_COUNT = 7
SUPERSAMPLING = 4  # frames are rendered this many times larger, for antialiased edges


def write_demo_data(root: Path, seed: int = 0, scene_count: int = DEFAULT_SCENE_COUNT) -> None:
    """Create the directory `root` with `scene_count` files, `train.txt` and `valid.txt`."""
    if not 2 <= scene_count <= 10_000:
        raise UserError(f"Cannot generate {scene_count} scenes. Choose between 2 and 10,000.")
    rng = np.random.default_rng(seed)
    with create_empty_directory(root) as temporary_directory, ProgressBar("generating", scene_count) as progress_bar:
        paths = [temporary_directory / f"scene{index:03d}.h5" for index in range(scene_count)]
        for path in paths:
            with write_hdf5(path) as file:
                simulate_levels(file, _render_frames(rng), FRAME_RATE, (1, 2), rng, "gzip")
            progress_bar.advance()
        lists = sample_split_lists({path: path for path in paths}, SplitListConfig(), {}, {})
        for name, split_paths in lists.items():
            if split_paths:
                write_text(temporary_directory / LIST_FILES[name], format_split_list(split_paths, temporary_directory))


def _render_frames(rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield RGB frames of polygons that translate and rotate on a uniform background."""
    canvas_size = SUPERSAMPLING * np.array(SENSOR_SIZE[::-1])
    centers = canvas_size * rng.uniform(0.1, 0.9, (POLYGON_COUNT, 2))
    velocities = SUPERSAMPLING * rng.normal(0, 0.4, (POLYGON_COUNT, 2))
    angular_velocities = rng.normal(0, 0.02, POLYGON_COUNT)
    vertex_angles = [np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 9))) for _ in range(POLYGON_COUNT)]
    radii = SUPERSAMPLING * rng.uniform(8, 20, POLYGON_COUNT)
    colors = rng.uniform(0.7, 1, (POLYGON_COUNT, 3)) * rng.choice([25, 60, 250], (POLYGON_COUNT, 1))
    for time in range(-FRAME_COUNT // 2, FRAME_COUNT // 2):
        canvas = np.full((canvas_size[1], canvas_size[0], 3), 110, np.uint8)
        for index in range(POLYGON_COUNT):
            angles = vertex_angles[index] + time * angular_velocities[index]
            center = centers[index] + time * velocities[index]
            vertices = center + radii[index] * np.column_stack([np.cos(angles), np.sin(angles)])
            fixed_point_vertices = np.round(16 * vertices).astype(np.int32)
            cv2.fillPoly(canvas, [fixed_point_vertices], colors[index].tolist(), cv2.LINE_AA, shift=4)
        yield resize_image(canvas, SENSOR_SIZE)
