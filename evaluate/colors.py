"""Generate class colors that are easy to tell apart."""

from collections.abc import Sequence
from itertools import cycle, islice, product

import numpy as np

type RGB = tuple[int, int, int]

# Colors with different names come first, since a large distance in CIELAB alone still allows several greens.
_NAMED_COLORS: tuple[RGB, ...] = (
    (30, 110, 255),  # blue
    (230, 30, 40),  # red
    (255, 235, 0),  # yellow
    (110, 30, 160),  # purple
    (255, 175, 200),  # pink
    (20, 170, 50),  # green
    (255, 140, 0),  # orange
    (120, 70, 20),  # brown
    (0, 235, 235),  # cyan
    (255, 30, 230),  # magenta
    (0, 105, 110),  # teal
    (205, 255, 170),  # pale green
)
_CHANNEL_LEVELS = range(0, 256, 17)
_MIN_DISTANCE = 25  # in CIELAB, between a named color and a reserved one
_MIN_CHROMA = 25  # overlays are drawn on a gray image
_MIN_LIGHTNESS = 25
# Linear sRGB to CIE XYZ. The row sums are the white point D65.
_XYZ_FROM_RGB = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def create_distinct_colors(count: int, reserved_colors: Sequence[Sequence[int]] = ()) -> list[RGB]:
    """Return `count` RGB colors that are far from each other and from `reserved_colors`.

    After the named colors, each is the candidate that is farthest from all earlier ones. So a longer result starts with
    the shorter one. Beyond about 3,000, the colors repeat.
    """
    candidates = [*_NAMED_COLORS, *product(_CHANNEL_LEVELS, _CHANNEL_LEVELS, _CHANNEL_LEVELS)]
    lab_colors = _convert_to_lab(candidates)
    is_visible = (lab_colors[:, 0] >= _MIN_LIGHTNESS) & (np.linalg.norm(lab_colors[:, 1:], axis=1) >= _MIN_CHROMA)
    is_visible[: len(_NAMED_COLORS)] = True
    distances = np.where(is_visible, np.inf, 0)
    for color in reserved_colors:
        distances = np.minimum(distances, np.linalg.norm(lab_colors - _convert_to_lab([color]), axis=1))
    colors: list[RGB] = []
    while len(colors) < count and distances.any():
        named_indices = np.flatnonzero(distances[: len(_NAMED_COLORS)] >= _MIN_DISTANCE)
        index = named_indices[0] if len(named_indices) else distances.argmax()
        colors.append(candidates[index])
        distances = np.minimum(distances, np.linalg.norm(lab_colors - lab_colors[index], axis=1))
    return list(islice(cycle(colors or _NAMED_COLORS), count))


def _convert_to_lab(colors: Sequence[Sequence[int]]) -> np.ndarray:
    """Return CIELAB values (N, 3). OpenCV's conversion first builds a table, which takes a tenth of a second."""
    srgb = np.array(colors) / 255
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    xyz = linear @ _XYZ_FROM_RGB.T / _XYZ_FROM_RGB.sum(1)
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz * (29 / 6) ** 2 / 3 + 4 / 29).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)
