"""An image for checking a calibration: a ground grid, radar points and label outlines projected into each camera."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from segwright.common.geometry import Grid
from segwright.data.bevcar.dataset import BevDataset
from segwright.data.bevcar.poses import transform_points
from segwright.evaluate.bevcar.visualize import arrange_cameras, get_class_colors
from segwright.evaluate.visualize import make_image_grid
from segwright.models.bevcar.geometry import project_points

PANEL_SHAPE = (337, 600)  # height, width
LINE_SPACINGS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)  # meters
GROUND_COLOR = (255, 255, 255)
FORWARD_AXIS_COLOR = (255, 60, 200)
RADAR_COLOR = (0, 255, 255)


class _Camera(NamedTuple):
    """The rows of two matrices (4, 4), as tuples so that they can be a cache key."""

    intrinsics: tuple[tuple[float, ...], ...]
    cam_from_ego: tuple[tuple[float, ...], ...]


def draw_calibration_overlay(dataset: BevDataset, index: int) -> Image.Image:
    """Return the overlay of sample `index`, drawn with the preprocessing and the projection of the model."""
    camera_dataset = dataset.copy_with_image_size(PANEL_SHAPE)
    camera_dataset.uses_radar = False  # the points are drawn, not their voxels
    sample = camera_dataset.load_sample(index)
    ego_from_ref = dataset.get_ego_from_ref(index)
    images = sample.inputs["images"].permute(0, 2, 3, 1).contiguous().numpy()
    intrinsics = sample.inputs["intrinsics"].numpy()
    ref_from_cam = sample.inputs["ref_from_cam"].numpy()
    cam_from_ego = np.linalg.inv(ref_from_cam) @ np.linalg.inv(ego_from_ref)
    pixels = images.reshape(-1, 3)

    spacing = min(LINE_SPACINGS, key=lambda meters: abs(np.log(10 * meters / dataset.grid.reach)))
    for image, *matrices in zip(images, intrinsics.tolist(), cam_from_ego.tolist(), strict=True):
        camera = _Camera(*(tuple(map(tuple, matrix)) for matrix in matrices))
        line_indices, axis_indices = _find_ground_pixels(camera, dataset.grid.reach, spacing)
        image.reshape(-1, 3)[line_indices] = GROUND_COLOR
        image.reshape(-1, 3)[axis_indices] = FORWARD_AXIS_COLOR
    class_colors = get_class_colors(dataset.classes)
    for mask, color in zip(sample.labels.numpy(), class_colors.values(), strict=True):
        outline_points = _find_outline_points(mask, dataset.grid, ego_from_ref)
        pixels[_find_dot_pixels(outline_points, intrinsics, cam_from_ego, radius=1)] = color
    radar_points = dataset.load_radar_points(index)[:, :3]
    pixels[_find_dot_pixels(radar_points, intrinsics, cam_from_ego, radius=2)] = RADAR_COLOR

    panels = dict(zip(dataset.cameras, map(Image.fromarray, images), strict=True))
    rows = [{name: panels[name] for name in names} for names in arrange_cameras(ref_from_cam, dataset.cameras)]
    legend = {f"ground, every {spacing:g} m": GROUND_COLOR, "straight ahead": FORWARD_AXIS_COLOR, "radar": RADAR_COLOR}
    return make_image_grid(rows, legend | class_colors)


@lru_cache(maxsize=64)  # most scenes share their calibration
def _find_ground_pixels(camera: _Camera, half_extent: float, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat pixel indices of the ground lines, and of the forward axis, in one panel."""
    line_count = int(half_extent / spacing)  # in each direction from the origin
    offsets = spacing * np.arange(-line_count, line_count + 1)
    across, along = np.meshgrid(offsets, np.linspace(-half_extent, half_extent, 4000))
    x_lines = np.stack([along, across, np.zeros_like(along)], -1).reshape(-1, 3)
    lines = np.concatenate([x_lines, x_lines[:, [1, 0, 2]]])
    forward_axis = x_lines[(x_lines[:, 1] == 0) & (x_lines[:, 0] > 0)]
    intrinsics, cam_from_ego = np.array(camera)[:, None]
    return (
        np.unique(_find_dot_pixels(lines, intrinsics, cam_from_ego, radius=0)),
        np.unique(_find_dot_pixels(forward_axis, intrinsics, cam_from_ego, radius=1)),
    )


def _find_outline_points(mask: np.ndarray, grid: Grid, ego_from_ref: np.ndarray) -> np.ndarray:
    """Return the boundary cells of `mask` as points on the ground, in the ego frame."""
    padded = np.pad(mask, 1, "edge")
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    rows, columns = np.divmod(np.flatnonzero(mask & ~interior), grid.cells)
    centers = grid.get_cell_centers()
    points = transform_points(np.column_stack([centers[columns], np.zeros(len(rows)), centers[rows]]), ego_from_ref)
    points[:, 2] = 0
    return points


def _find_dot_pixels(points: np.ndarray, intrinsics: np.ndarray, cam_from_ego: np.ndarray, radius: int) -> np.ndarray:
    """Return the flat indices into S stacked panels of a dot at each visible point.

    Args:
        points: Shape (N, 3), in the ego frame.
        intrinsics: Shape (S, 4, 4).
        cam_from_ego: Shape (S, 4, 4).
        radius: Of a dot, in pixels.
    """
    height, width = PANEL_SHAPE
    x, y, z = torch.from_numpy(cam_from_ego[:, :3, :3] @ points.T + cam_from_ego[:, :3, 3:]).unbind(1)
    u, v, in_front = (tensor.numpy() for tensor in project_points(x, y, z, torch.from_numpy(intrinsics[:, None])))
    is_visible = in_front & (u >= radius) & (u < width - radius) & (v >= radius) & (v < height - radius)
    camera_indices, _ = is_visible.nonzero()
    centers = (camera_indices * height + v[is_visible].astype(int)) * width + u[is_visible].astype(int)
    row_offsets, column_offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    is_inside = row_offsets**2 + column_offsets**2 <= radius**2 + radius / 2
    return np.ravel(centers[:, None] + (row_offsets * width + column_offsets)[is_inside])
