"""Draw label maps over their images, always in upright orientation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from segwright.data.imagenet_s.dataset_info import create_numbered_class_names
from segwright.data.imagenet_s.label_tables import BACKGROUND, normalize_label
from segwright.data.imagenet_s.palette import ClassColors
from segwright.data.io.images import apply_exif_orientation, read_image, read_image_header
from segwright.data.io.value_range import ValueRange
from segwright.evaluate.colors import create_distinct_colors
from segwright.evaluate.visualize import LINE_HEIGHT, Color, make_image_grid

# Lengths of the long side, in pixels
PANEL_SIZE = 280
MIN_OVERLAY_SIZE = 320
MAX_OVERLAY_SIZE = 1600
MAX_VIDEO_SIZE = 1280

MIN_THIN_OBJECT_REDUCTION = 2  # a smaller reduction of a label map keeps lines of two pixels
MAX_LEGEND_ENTRIES = 20
MAX_FILE_NAME_LENGTH = 28  # characters that fit above a panel
IGNORED_COLOR = (255, 255, 255)
OVERLAY_OPACITY = 0.6
VIDEO_LEGEND_LINES = 4  # if the legend differs between frames
# Besides "background", the names with which class 0 is the background. ImageNet-S calls it "other".
_BACKGROUND_NAMES = ("other", "bg", "unlabeled", "unlabelled", "none", "empty", "void")


class LabeledExample(NamedTuple):
    image_path: Path
    target: np.ndarray
    prediction: np.ndarray


class _Rendering(NamedTuple):
    image: Image.Image
    overlays: dict[str, Image.Image]  # by caption
    visible_labels: list[np.ndarray]  # of each overlay, flattened


def find_background_id(class_names: Sequence[str]) -> int | None:
    """Return the class that overlays leave gray, if any. Of two classes without names, it is the first."""
    labels = list(map(normalize_label, class_names))
    if BACKGROUND in labels:
        return labels.index(BACKGROUND)
    is_binary = tuple(class_names) == create_numbered_class_names(2)
    return 0 if is_binary or labels[0] in _BACKGROUND_NAMES else None


def create_palette(class_names: Sequence[str], class_colors: ClassColors) -> np.ndarray:
    """Return uint8 RGB colors of shape (num_classes, 3): `class_colors`, and distinct ones for the other classes."""
    fixed_colors = {index: ImageColor.getrgb(color)[:3] for index, color in enumerate(class_colors) if color}
    background_id = find_background_id(class_names)
    if background_id is not None:
        fixed_colors.setdefault(background_id, (0, 0, 0))
    generated_colors = iter(create_distinct_colors(len(class_names) - len(fixed_colors), list(fixed_colors.values())))
    return np.array([fixed_colors.get(index) or next(generated_colors) for index in range(len(class_names))], np.uint8)


def compute_video_panel_size(frame_size: tuple[int, int], pixel_aspect: float) -> tuple[int, int]:
    """Return the (width, height) at which an overlay video shows frames of `frame_size`, which is (width, height)."""
    width, height = frame_size
    displayed_size = (width * pixel_aspect, height)
    return _fit_long_side(displayed_size, min(max(*displayed_size, MIN_OVERLAY_SIZE), MAX_VIDEO_SIZE))


def _fit_long_side(size: tuple[float, float], long_side: float) -> tuple[int, int]:
    width, height = (max(1, int(length * long_side // max(size))) for length in size)
    return width, height


def _resize_labels(label_image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Return the nearest label for each pixel of `size` (width, height), and keep thin objects in a strong reduction.

    A pixel of the most frequent label shows another class if that covers at least a line through half of the pixel.
    """
    resized_labels = np.asarray(label_image.resize(size, Image.Resampling.NEAREST))
    width, height = size
    reduction = min(label_image.width / width, label_image.height / height)
    if reduction < MIN_THIN_OBJECT_REDUCTION:
        return resized_labels
    labels = np.asarray(label_image)
    row_starts = np.arange(height) * label_image.height // height
    column_starts = np.arange(width) * label_image.width // width

    def pool_values(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(operation.reduceat(values, column_starts, 1, np.int16), row_starts, 0, np.int32)

    dominant_label = np.bincount(resized_labels.ravel() + 1).argmax() - 1
    is_object = (labels != dominant_label) & (labels >= 0)
    has_object = (resized_labels == dominant_label) & (pool_values(np.add, is_object) >= reduction / 2)
    return np.where(has_object, pool_values(np.maximum, labels * is_object), resized_labels)


class MaskVisualizer:
    """Draws label maps of shape (H, W), in which -1 is ignored. The background is not colored.

    Args:
        class_names: The names by class id.
        class_colors: See `create_palette`.
        apply_exif: Whether the label maps are upright. If not, they are aligned with the image file's stored pixels.
        value_range: The values of black and white in image files of more than 8 bits.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        class_colors: ClassColors,
        apply_exif: bool,
        value_range: ValueRange | None = None,
    ) -> None:
        # The label -1 indexes the appended entries.
        self._names = [*class_names, "ignored"]
        self._colors = np.vstack([create_palette(class_names, class_colors), IGNORED_COLOR]).astype(np.uint8)
        self._background_id = find_background_id(class_names)
        self._apply_exif = apply_exif
        self._value_range = value_range

    def draw_overlay(self, source: Path | Image.Image, labels: np.ndarray) -> Image.Image:
        """Return `labels` over the image, at about its original size."""
        long_side = min(max(*labels.shape, MIN_OVERLAY_SIZE), MAX_OVERLAY_SIZE)
        caption = source.name if isinstance(source, Path) else "prediction"
        rendering = self._render(source, {caption: labels}, long_side)
        return make_image_grid([rendering.overlays], self._create_legend(rendering.visible_labels))

    def draw_video_frame(
        self, frame: Image.Image, labels: np.ndarray, caption: str, panel_size: tuple[int, int], pixel_aspect: float
    ) -> Image.Image:
        """Return `labels` over an upright frame, in an image whose size depends only on `panel_size`.

        Args:
            frame: In mode RGB. If its shape differs from the panel's, it gets margins.
            labels: Of the frame's height and width.
            caption: The text above the panel.
            panel_size: The result of `compute_video_panel_size` for the first frame.
            pixel_aspect: A pixel's displayed width divided by its height.
        """
        displayed_size = (frame.width * pixel_aspect, frame.height)
        scale = min(panel_size[0] / displayed_size[0], panel_size[1] / displayed_size[1])
        size = (max(1, round(scale * displayed_size[0])), max(1, round(scale * displayed_size[1])))
        rendering = self._draw_labels(frame.resize(size, Image.Resampling.BILINEAR), {caption: labels})
        panel = Image.new("RGB", panel_size, "white")
        panel.paste(rendering.overlays[caption])
        class_count = len(self._names) - 1
        if class_count <= MAX_LEGEND_ENTRIES:  # a constant legend does not flicker
            return make_image_grid([{caption: panel}], self._create_legend([np.arange(class_count)]))
        grid = make_image_grid([{caption: panel}], self._create_legend(rendering.visible_labels))
        canvas = Image.new("RGB", (grid.width, panel.height + (1 + VIDEO_LEGEND_LINES) * LINE_HEIGHT), "white")
        canvas.paste(grid)
        return canvas

    def draw_comparison(self, example: LabeledExample) -> Image.Image:
        """Return the image, its target and its prediction in one row."""
        return self._draw_row(example.image_path, {"truth": example.target, "prediction": example.prediction})

    def draw_sample(self, pixels: np.ndarray, target: np.ndarray) -> Image.Image:
        """Return a uint8 image of shape (H, W, 3) and its target in one row."""
        return self._draw_row(Image.fromarray(pixels), {"truth": target})

    def draw_overview(self, examples: Sequence[LabeledExample]) -> Image.Image:
        """Return one column for each example: the image, its target and its prediction."""
        image_row = {}
        target_row = {}
        prediction_row = {}
        visible_labels = []
        for number, example in enumerate(examples, 1):
            label_maps = {"target": example.target, "prediction": example.prediction}
            rendering = self._render(example.image_path, label_maps, PANEL_SIZE)
            image_row[f"{number}: {example.image_path.name[-MAX_FILE_NAME_LENGTH:]}"] = rendering.image
            target_row[f"truth {number}"] = rendering.overlays["target"]
            prediction_row[f"prediction {number}"] = rendering.overlays["prediction"]
            visible_labels += rendering.visible_labels
        return make_image_grid([image_row, target_row, prediction_row], self._create_legend(visible_labels))

    def _draw_row(self, source: Path | Image.Image, label_maps: Mapping[str, np.ndarray]) -> Image.Image:
        rendering = self._render(source, label_maps, PANEL_SIZE)
        row = {"image": rendering.image, **rendering.overlays}
        return make_image_grid([row], self._create_legend(rendering.visible_labels))

    def _render(self, source: Path | Image.Image, label_maps: Mapping[str, np.ndarray], long_side: int) -> _Rendering:
        """Resize the image to `long_side`, and draw each of `label_maps` over it."""
        label_orientation = 1
        if isinstance(source, Path):
            image = read_image(source, True, self._value_range)
            if not self._apply_exif:
                _, label_orientation = read_image_header(source)
        else:
            image = source
        image = image.resize(_fit_long_side(image.size, long_side), Image.Resampling.BILINEAR)
        return self._draw_labels(image, label_maps, label_orientation)

    def _draw_labels(
        self, image: Image.Image, label_maps: Mapping[str, np.ndarray], label_orientation: int = 1
    ) -> _Rendering:
        """Resize each of `label_maps`, which have the EXIF `label_orientation`, to the image and draw it over that."""
        gray_image = image.convert("L").convert("RGB")  # so that every color denotes a class
        overlays = {}
        visible_labels = []
        for caption, labels in label_maps.items():
            upright_labels = apply_exif_orientation(Image.fromarray(labels.astype(np.int32)), label_orientation)
            resized_labels = _resize_labels(upright_labels, image.size)
            class_colors = Image.fromarray(self._colors.take(resized_labels, 0))
            blended_image = Image.blend(gray_image, class_colors, OVERLAY_OPACITY)
            if self._background_id is not None:
                blended_image.paste(gray_image, mask=Image.fromarray(resized_labels == self._background_id))
            overlays[caption] = blended_image
            visible_labels.append(resized_labels.ravel())
        return _Rendering(image, overlays, visible_labels)

    def _create_legend(self, visible_labels: Sequence[np.ndarray]) -> dict[str, Color]:
        """Return the colors of the classes with the largest areas."""
        areas = np.bincount(np.concatenate(visible_labels) % len(self._names))
        visible_ids = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist()
        class_ids = [class_id for class_id in visible_ids if class_id != self._background_id]
        if not class_ids:
            return {f"only {self._names[visible_ids[0]]}, which is left grey": IGNORED_COLOR}
        legend: dict[str, Color] = {}
        for class_id in class_ids[:MAX_LEGEND_ENTRIES]:
            red, green, blue = self._colors[class_id].tolist()
            legend[self._names[class_id]] = (red, green, blue)
        if len(class_ids) > MAX_LEGEND_ENTRIES:
            legend[f"and {len(class_ids) - MAX_LEGEND_ENTRIES} smaller classes"] = IGNORED_COLOR
        return legend
