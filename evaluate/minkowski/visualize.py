"""Rendering of a scene's voxels in an oblique top view, in their input colors and in class colors."""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segwright.data.minkowski.benchmarks import SCANNET_COLORS
from segwright.data.minkowski.preprocess import ModelInputs, Preprocessor, Scene, concatenate_model_inputs
from segwright.data.minkowski.voxelize import create_rotation_matrix
from segwright.evaluate.visualize import create_class_colors, make_image_grid

PANEL_SIZE = 520  # pixels
MAX_RENDERED_VOXELS = 1_000_000
MAX_LEGEND_ENTRIES = 30
MAX_PIXELS_PER_VOXEL = 20
SPLAT_SIZE = 1.4  # in voxels; covers the diagonal of a rotated voxel
UNLABELED_COLOR = (200, 200, 200)
_VIEW_ROTATION = create_rotation_matrix(0, -25) @ create_rotation_matrix(2, 20)


def create_palette(class_names: list[str]) -> np.ndarray:
    """Return uint8 colors of shape (class_count + 1, 3). The last row is for class index -1."""
    if SCANNET_COLORS.keys() >= set(class_names):
        return np.array([*(SCANNET_COLORS[name] for name in class_names), UNLABELED_COLOR], np.uint8)
    return np.array([*create_class_colors(len(class_names) + 1)[1:], UNLABELED_COLOR], np.uint8)


def draw_scene(inputs: ModelInputs, class_panels: Mapping[str, Tensor], preprocessor: Preprocessor) -> Image.Image:
    """Render one panel of the input colors, and one for each entry of `class_panels`.

    Args:
        inputs: The voxels of one scene.
        class_panels: Caption → class index of each voxel. Voxels that the last entry calls "ceiling" are hidden.
        preprocessor: Gives the class names and the up axis.

    Returns:
        The panels in one row, with a legend.
    """
    class_names = preprocessor.info.class_names
    stride = 1 + len(inputs.coords) // MAX_RENDERED_VOXELS
    positions = inputs.coords[::stride, 1:4].cpu().numpy()
    panel_classes = {caption: classes[::stride].cpu().numpy() for caption, classes in class_panels.items()}
    visible_indices = np.arange(len(positions))
    if "ceiling" in class_names:
        is_visible = list(panel_classes.values())[-1] != class_names.index("ceiling")
        if is_visible.any():
            visible_indices = np.flatnonzero(is_visible)
    positions = np.roll(positions[visible_indices], 2 - preprocessor.grid_up_axis, 1)  # the up axis becomes z
    pixel_voxels, shading = _rasterize_voxels(positions @ _VIEW_ROTATION.T)

    def render_panel(colors: np.ndarray) -> Image.Image:
        pixels = np.full((*pixel_voxels.shape, 3), 255, np.uint8)
        is_covered: np.ndarray = pixel_voxels >= 0
        drawn_voxels: np.ndarray = pixel_voxels[is_covered]
        voxel_indices: np.ndarray = visible_indices[drawn_voxels]
        pixels[is_covered] = colors[voxel_indices] * shading[is_covered, None]
        return Image.fromarray(pixels)

    palette = create_palette(class_names)
    panels = {"input": render_panel(inputs.colors[::stride].cpu().numpy())}
    panels |= {caption: render_panel(palette[classes]) for caption, classes in panel_classes.items()}
    voxel_counts = np.bincount(np.concatenate(list(panel_classes.values())) % len(palette))
    frequent_classes = np.argsort(-voxel_counts, kind="stable")[:MAX_LEGEND_ENTRIES]
    legend_names = [*class_names, "unlabelled"]
    legend = {
        legend_names[index]: tuple(palette[index].tolist()) for index in sorted(frequent_classes) if voxel_counts[index]
    }
    return make_image_grid([panels], legend)


class SceneOverview:
    """Collects the blocks of one scene for `draw_scene`. Of many voxels it keeps an evenly spaced subset."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._blocks: list[tuple[ModelInputs, Mapping[str, Tensor]]] = []
        self._origin = np.zeros(3)
        self._stride = 1

    def add_block(self, scene: Scene, class_panels: Mapping[str, Tensor]) -> None:
        """Add the voxels of `scene`, with their class index for each caption."""
        origin = scene.point_mappings[0].origin
        if not self._blocks:
            self._origin = origin
            self._blocks.append((scene.inputs, class_panels))
            return
        coords = scene.inputs.coords.clone()
        coords[:, 1:4] += torch.from_numpy(origin - self._origin).to(coords)
        self._blocks.append(_subsample_voxels(scene.inputs._replace(coords=coords), class_panels, self._stride))
        while sum(len(inputs.coords) for inputs, _ in self._blocks) > MAX_RENDERED_VOXELS:
            self._blocks = [_subsample_voxels(*block, stride=2) for block in self._blocks]
            self._stride *= 2

    def draw_image(self) -> Image.Image:
        """Return the image of all blocks, of which there must be at least one."""
        inputs = concatenate_model_inputs(inputs for inputs, _ in self._blocks)
        captions = self._blocks[0][1]
        class_panels = {caption: torch.cat([panels[caption] for _, panels in self._blocks]) for caption in captions}
        return draw_scene(inputs, class_panels, self._preprocessor)


def _subsample_voxels(
    inputs: ModelInputs, class_panels: Mapping[str, Tensor], stride: int
) -> tuple[ModelInputs, Mapping[str, Tensor]]:
    """Return copies, which do not keep the other voxels in memory."""
    panels = {caption: classes[::stride].clone() for caption, classes in class_panels.items()}
    return ModelInputs(*(tensor[::stride].clone() for tensor in inputs)), panels


def _rasterize_voxels(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project `positions` (V, 3) orthographically along z, with a depth test.

    Returns:
        For each pixel, the nearest voxel or -1, and a brightness factor that is lower behind a depth discontinuity.
    """
    if not len(positions):
        return np.full((PANEL_SIZE, PANEL_SIZE), -1), np.ones((PANEL_SIZE, PANEL_SIZE))
    positions = positions - positions.min(0)
    scale = min((PANEL_SIZE - 1) / (positions[:, :2].max() + SPLAT_SIZE), MAX_PIXELS_PER_VOXEL)
    splat_pixels = max(2, int(np.ceil(SPLAT_SIZE * scale)))
    columns, rows = (scale * positions[:, :2]).astype(int).T
    depth_order: np.ndarray = positions[:, 2].argsort(kind="stable")
    corner_ranks = np.full((rows.max() + splat_pixels, PANEL_SIZE + splat_pixels), -1.0)
    np.maximum.at(corner_ranks, (rows[depth_order], columns[depth_order]), np.arange(len(depth_order), dtype=float))
    splat = np.ones((splat_pixels, splat_pixels), np.uint8)
    depth_ranks: np.ndarray = cv2.dilate(corner_ranks, splat, anchor=(splat_pixels - 1, splat_pixels - 1)).astype(int)
    pixel_voxels: np.ndarray = np.where(depth_ranks < 0, -1, depth_order[depth_ranks])[::-1, :PANEL_SIZE]
    depth: np.ndarray = np.where(pixel_voxels < 0, 0, positions[pixel_voxels, 2])
    occlusion = sum((np.roll(depth, shift, axis) - depth).clip(0) for shift in (-2, 2) for axis in (0, 1))
    return pixel_voxels, np.asarray(0.45 + 0.55 * np.exp(-0.04 * scale * occlusion))
