"""Images of one sample: its cameras, and top-down views of radar, labels and predictions with forward up."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segwright.common.errors import format_list
from segwright.common.geometry import Grid
from segwright.data.bevcar.dataset import BevBatch, BevDataset
from segwright.data.bevcar.nuscenes.layout import CAMERAS
from segwright.evaluate.visualize import TEXT_COLOR, Color, create_class_colors, make_image_grid

CLASS_COLORS = {
    "drivable_area": (166, 176, 190),
    "carpark_area": (190, 160, 215),
    "ped_crossing": (0, 158, 115),
    "walkway": (235, 205, 165),
    "stop_line": (213, 94, 0),
    "road_divider": (240, 200, 30),
    "lane_divider": (120, 200, 250),
    "vehicle": (0, 70, 170),
}
IGNORED_COLOR = (120, 120, 120)
BACKGROUND_COLOR = (246, 246, 246)
EGO_COLOR = (220, 30, 60)
ERROR_MAP_COLORS = {"true positive": (0, 70, 170), "false negative": (213, 94, 0), "false positive": (120, 200, 250)}
PANEL_SIZE = 400
CAMERAS_PER_ROW = 3


def draw_masks(masks: np.ndarray, class_names: Sequence[str], grid: Grid) -> Image.Image:
    """Return a top-down view of boolean `masks` (class_count, Z, X) with a legend."""
    colors = get_class_colors(class_names)
    panel = _draw_top_down(list(masks), list(colors.values()), grid)
    return make_image_grid([{"prediction": panel}], _format_legend(colors))


def draw_error_maps(
    batch: BevBatch, predicted_masks: np.ndarray, class_names: Sequence[str], grid: Grid
) -> dict[str, Image.Image]:
    """Return, for each class, a comparison of the first sample's labels with `predicted_masks` (class_count, Z, X)."""
    labeled = batch.labeled[0].cpu().numpy()
    targets = batch.labels[0].cpu().numpy() & labeled
    images = {}
    for name, target, prediction in zip(class_names, targets, predicted_masks & labeled, strict=True):
        masks = [target & prediction, target & ~prediction, ~target & prediction]
        panel = _draw_top_down(masks, list(ERROR_MAP_COLORS.values()), grid)
        images[name] = make_image_grid([{name.replace("_", " "): panel}], ERROR_MAP_COLORS)
    return images


def draw_overview(
    batch: BevBatch, predicted_masks: np.ndarray | None, class_names: Sequence[str], dataset: BevDataset
) -> Image.Image:
    """Return the first sample's camera images above its radar, its labels if it has any, and the prediction.

    Args:
        batch: A batch of `dataset`.
        predicted_masks: Boolean array (class_count, Z, X), or None to omit the prediction.
        class_names: The model's classes. The dataset may have labels for only some.
        dataset: Gives the grid and the camera names.
    """
    grid = dataset.grid
    colors = get_class_colors(class_names)
    legend = _format_legend(colors)
    panels = {"radar": _draw_top_down([_find_radar_cells(batch, grid)], [TEXT_COLOR], grid)}
    if dataset.classes:
        is_scored = batch.labeled[0] & batch.valid[0] if "vehicle" in dataset.classes else batch.labeled[0]
        caption = "ground truth"
        if len(dataset.classes) != len(class_names):
            caption += f": {format_list(dataset.classes, 2)} only"
        masks = [*batch.labels[0].cpu().numpy(), ~is_scored.cpu().numpy()]
        panels[caption] = _draw_top_down(masks, [*(colors[name] for name in dataset.classes), IGNORED_COLOR], grid)
        legend["occluded or unlabeled"] = IGNORED_COLOR
    if predicted_masks is not None:
        panels["prediction"] = _draw_top_down(list(predicted_masks), list(colors.values()), grid)
    return make_image_grid([*_draw_camera_rows(batch, dataset.cameras), panels], legend)


def get_class_colors(class_names: Sequence[str]) -> dict[str, Color]:
    """Return the fixed color of each nuScenes class, and a generated one for any other."""
    generated_colors = iter(create_class_colors(len(class_names) + 1)[1:].tolist())
    return {name: CLASS_COLORS.get(name) or tuple(next(generated_colors)) for name in class_names}


def arrange_cameras(ref_from_cam: np.ndarray, names: Sequence[str]) -> list[list[str]]:
    """Return rows of camera names: the forward-facing cameras from left to right, and then the backward-facing ones."""
    front_cameras = []
    back_cameras = []
    for (x, _, z), name in zip(ref_from_cam[:, :3, 2].tolist(), names, strict=True):
        if z < -0.01:
            back_cameras.append((x, name))
        else:
            front_cameras.append((x, name))
    rows = []
    for cameras in (front_cameras, back_cameras):
        sorted_names = [name for _, name in sorted(cameras)]
        for start in range(0, len(sorted_names), CAMERAS_PER_ROW):
            rows.append(sorted_names[start : start + CAMERAS_PER_ROW])
    return rows


def _format_legend(colors: dict[str, Color]) -> dict[str, Color]:
    return {name.replace("_", " "): color for name, color in colors.items()}


def _draw_camera_rows(batch: BevBatch, cameras: Sequence[str]) -> list[dict[str, Image.Image]]:
    images = dict(zip(cameras, batch.inputs["images"][0].permute(0, 2, 3, 1).cpu().numpy(), strict=True))
    size = (PANEL_SIZE, PANEL_SIZE * 9 // 16)
    rows = []
    for names in arrange_cameras(batch.inputs["ref_from_cam"][0].cpu().numpy(), cameras):
        row = {}
        for name in names:
            caption = name.removeprefix("CAM_").replace("_", " ").lower() if name in CAMERAS else name
            row[caption] = Image.fromarray(cv2.resize(images[name], size, interpolation=cv2.INTER_AREA))
        rows.append(row)
    return rows


def _find_radar_cells(batch: BevBatch, grid: Grid) -> np.ndarray:
    mask = np.zeros((grid.cells, grid.cells), bool)
    if "voxel_coords" in batch.inputs:
        z, _, x = batch.inputs["voxel_coords"][0, : int(batch.inputs["voxel_count"][0])].cpu().numpy().T
        mask[z, x] = True
    elif "radar_grid" in batch.inputs:
        mask |= batch.inputs["radar_grid"][0].any(0).any(1).cpu().numpy()
    return mask


def _draw_top_down(masks: Sequence[np.ndarray], colors: Sequence[Color], grid: Grid) -> Image.Image:
    """Draw the masks in order, then an arrowhead at the grid's origin and a scale bar."""
    pixels = np.full((grid.cells, grid.cells, 3), BACKGROUND_COLOR, np.uint8)
    for mask, color in zip(masks, colors, strict=True):
        pixels[mask] = color
    panel = Image.fromarray(pixels[::-1]).resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(panel)
    center = PANEL_SIZE // 2
    draw.polygon([(center, center - 8), (center - 6, center + 7), (center + 6, center + 7)], EGO_COLOR)
    bar_meters = 10 ** int(np.floor(np.log10(grid.reach)))
    draw.line([(10, PANEL_SIZE - 10), (10 + bar_meters * center / grid.reach, PANEL_SIZE - 10)], TEXT_COLOR, 3)
    draw.text((10, PANEL_SIZE - 28), f"{bar_meters:g} m", TEXT_COLOR, ImageFont.load_default(13))
    return panel
