"""Draw count images. By default, positive events are green and negative events are red, on black."""

from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from segwright.evaluate.esr.config import ColorStyle
from segwright.evaluate.visualize import make_image_grid

PANEL_LENGTH = 320  # pixels along the longer axis
LEGEND = {"brighter": (0, 255, 0), "darker": (255, 0, 0)}


def colorize_counts(counts: np.ndarray, style: ColorStyle = "green") -> np.ndarray:
    """Convert counts (2, H, W) to uint8 RGB (H, W, 3), normalized between percentiles as in the upstream images."""
    sorted_counts = np.sort(counts.reshape(2, -1))
    high = _get_percentile(sorted_counts, 99).max()
    positive, negative = (
        (channel if low == high else (channel - low) / (high - low)).clip(0, 1)
        for channel, low in zip(counts, _get_percentile(sorted_counts, 1), strict=True)
    )
    positive_channel = 1 if style.startswith("green") else 2
    if style.endswith("white"):
        background = (255 * (1 - np.maximum(positive, negative))).astype(np.uint8)
        planes = [background] * 3
        planes[positive_channel] = np.where(positive >= negative, np.uint8(255), background)
        planes[0] = np.where(positive < negative, np.uint8(255), background)
    else:
        planes = [np.zeros(positive.shape, np.uint8)] * 3
        planes[positive_channel] = (255 * positive).astype(np.uint8)
        planes[0] = (255 * negative).astype(np.uint8)
    image: np.ndarray = cv2.merge(planes)
    return image


def _get_percentile(sorted_rows: np.ndarray, percent: int) -> np.ndarray:
    """Return `np.percentile` of each row as float32. Its partition is far slower than a sort if most values are 0."""
    index, fraction = divmod((sorted_rows.shape[1] - 1) * (percent / 100), 1)
    return np.asarray(np.quantile(sorted_rows[:, int(index) : int(index) + 2], fraction, axis=1), np.float32)


def draw_count_image(counts: np.ndarray) -> Image.Image:
    """Return counts (2, H, W) as an RGB image of the same size."""
    return Image.fromarray(colorize_counts(counts)) if counts.size else Image.new("RGB", (0, 0))


def draw_tensor_panels(counts: Mapping[str, Tensor], frame: np.ndarray | None = None) -> Image.Image:
    """Like `draw_panels`, for count tensors on any device and an optional RGB frame."""
    arrays = {caption: tensor.float().cpu().numpy() for caption, tensor in counts.items()}
    return draw_panels({**arrays, "frame": frame})


def draw_panels(arrays: Mapping[str, np.ndarray | None], panel_length: int = PANEL_LENGTH) -> Image.Image:
    """Return one row of equally sized panels, with a legend.

    Args:
        arrays: By caption: float counts (2, H, W), a uint8 frame (H, W, 3), or None to omit the panel.
        panel_length: The panels' length along their longer axis.
    """
    images = {
        caption: Image.fromarray(array) if array.dtype == np.uint8 else draw_count_image(array)
        for caption, array in arrays.items()
        if array is not None
    }
    first_size = next(iter(images.values())).size
    panel_size = [max(round(length * panel_length / max(first_size)), 1) for length in first_size]
    is_enlarged = all(max(image.size) <= panel_length for image in images.values())
    resampling = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BOX
    panels = {caption: image.resize(panel_size, resampling) for caption, image in images.items()}
    return make_image_grid([panels], LEGEND)
