"""Render top-down maps as images. Seen from above, x points right and z points down."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from segwright.common.io import atomic_write
from segwright.data.smnet.classes import PUBLISHED_CLASSES
from segwright.evaluate.visualize import Color, create_class_colors, make_image_grid
from segwright.models.smnet.mapper import TopDownMap

UNOBSERVED_COLOR: Color = (225, 225, 225)
UNOBSERVED_INDEX = 255  # palette entry
MAP_IMAGE_FILES = ("labels.png", "heights.png", "colours.png", "overview.png")
MAX_LEGEND_CLASSES = 40  # of a longer class list, the legend has only the most frequent classes in the map
PANEL_SIZE = 640  # pixels along a panel's longer edge


def create_palette(class_names: Sequence[str]) -> np.ndarray:
    """Return at least 256 uint8 colors, the published ones if all classes have one. The last is UNOBSERVED_COLOR."""
    palette = np.full((max(len(class_names), UNOBSERVED_INDEX) + 1, 3), UNOBSERVED_COLOR, np.uint8)
    if all(name in PUBLISHED_CLASSES for name in class_names):
        palette[: len(class_names)] = [PUBLISHED_CLASSES[name].color for name in class_names]
    else:
        palette[: len(class_names)] = create_class_colors(len(class_names))
    return palette


def render_map(values: np.ndarray, observed: np.ndarray, palette: np.ndarray) -> Image.Image:
    """Return an image with one pixel per cell, from (H, W) indices into `palette` or from (H, W, 3) colors."""
    if values.ndim == 2 and len(palette) > UNOBSERVED_INDEX + 1:  # too many colors for an indexed image
        values = palette[values]
    if values.ndim == 3:
        return Image.fromarray(np.where(observed[..., None], values, np.array(UNOBSERVED_COLOR, np.uint8)))
    image = Image.fromarray(np.where(observed, values, np.uint8(UNOBSERVED_INDEX)))
    image.putpalette(palette.tobytes())
    return image


def render_comparison(maps: Mapping[str, np.ndarray], observed: np.ndarray, class_names: Sequence[str]) -> Image.Image:
    """Return one row of captioned panels with a legend, cropped to the observed cells.

    Args:
        maps: (H, W) labels or (H, W, 3) colors, by caption.
        observed: (H, W) boolean mask.
        class_names: The legend's entries.
    """
    palette = create_palette(class_names)
    crop = (_find_true_range(observed.any(1)), _find_true_range(observed.any(0)))
    panels = {
        caption: _create_panel(render_map(values[crop], observed[crop], palette)) for caption, values in maps.items()
    }
    return make_image_grid([panels], _create_legend(class_names, palette))


def write_map_images(directory: Path, top_down_map: TopDownMap, class_names: Sequence[str]) -> None:
    """Write MAP_IMAGE_FILES: labels, heights and colors at one pixel per cell, and an overview of all three."""
    palette = create_palette(class_names)
    observed = top_down_map.observed
    heights = top_down_map.heights
    min_height, max_height = np.percentile(heights[observed], [0.5, 99.5])
    height_range = max_height - min_height
    normalized_heights = (np.nan_to_num(heights - min_height) / max(height_range, 0.01)).clip(0, 1)
    max_level = UNOBSERVED_INDEX - 1
    colormap = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1].copy()
    colormap[UNOBSERVED_INDEX] = UNOBSERVED_COLOR
    images = {
        "labels": render_map(top_down_map.labels, observed, palette),
        "heights": render_map((max_level * normalized_heights).round().astype(np.uint8), observed, colormap),
        "colours": render_map(top_down_map.colours, observed, palette),
    }

    legend = _create_legend(class_names, palette, top_down_map.labels[observed])
    for level in range(0, max_level + 1, 50):
        legend[f"{min_height + height_range * level / max_level:.2f} m"] = tuple(colormap[level].tolist())
    row_count, column_count = top_down_map.labels.shape
    extent = f"{column_count * top_down_map.cell:.1f} by {row_count * top_down_map.cell:.1f} m"
    panels = {f"{name}, {extent}": _create_panel(image) for name, image in images.items()}
    images["overview"] = make_image_grid([panels], legend)
    for name, image in images.items():
        write_image(directory / f"{name}.png", image)


def write_image(path: Path, image: Image.Image) -> None:
    """Write a PNG file atomically, with fast compression."""
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, compress_level=1)


def _find_true_range(mask: np.ndarray) -> slice:
    indices = np.flatnonzero(mask)
    return slice(indices[0], indices[-1] + 1) if len(indices) > 0 else slice(None)


def _create_panel(image: Image.Image) -> Image.Image:
    width, height = (max(round(length * PANEL_SIZE / max(image.size)), 1) for length in image.size)
    panel = Image.new("RGB", (max(width, PANEL_SIZE // 3), height), "white")  # wide enough for the caption
    panel.paste(image.resize((width, height), Image.Resampling.NEAREST).convert("RGB"))
    return panel


def _create_legend(
    class_names: Sequence[str], palette: np.ndarray, labels: np.ndarray | None = None
) -> dict[str, Color]:
    indices = list(range(len(class_names)))
    if labels is not None and len(class_names) > MAX_LEGEND_CLASSES:
        present_indices, cell_counts = np.unique(labels, return_counts=True)
        indices = present_indices[np.argsort(-cell_counts, kind="stable")[:MAX_LEGEND_CLASSES]].tolist()
    legend: dict[str, Color] = {class_names[index]: tuple(palette[index].tolist()) for index in indices}
    legend["not observed"] = UNOBSERVED_COLOR
    return legend
