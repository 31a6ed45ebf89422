"""Synthetic images in the ImageNet-S layout. Colors are random, so the classes differ only in shape."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from segwright.common.errors import UserError
from segwright.common.io import create_empty_directory
from segwright.common.progress import ProgressBar
from segwright.data.imagenet_s.benchmark import BENCHMARK_IGNORE_VALUE
from segwright.data.io.images import encode_rgb_mask

DEFAULT_IMAGE_COUNT = 1200
MAX_IMAGE_COUNT = 1_000_000
VALIDATION_INTERVAL = 6
SHORT_SIDE = 96
MAX_SHAPES_PER_IMAGE = 3
PLACEMENT_ATTEMPTS = 6
MIN_COLOR_DISTANCE = 100  # between a shape and the background, in RGB space
# The distance of each polygon vertex from the center, relative to the shape's radius. Angles are evenly spaced.
VERTEX_RADII = {"disc": [0.85] * 32, "triangle": [1.15] * 3, "square": [1.05] * 4, "star": [1.15, 0.5] * 5}
CLASS_NAMES = ("background", *VERTEX_RADII)


class _Shape(NamedTuple):
    class_name: str
    center: np.ndarray  # x and y
    radius: float


def write_synthetic_dataset(root: Path, seed: int = 0, image_count: int = DEFAULT_IMAGE_COUNT) -> None:
    """Write images, masks and classes.txt into the new directory `root`.

    Every sixth image, starting with the first, belongs to the validation split.
    """
    if not 2 <= image_count <= MAX_IMAGE_COUNT:
        raise UserError(f"Cannot generate {image_count} images. Set a count between 2 and {MAX_IMAGE_COUNT:,}.")
    rng = np.random.default_rng(seed)
    with create_empty_directory(root) as temporary_root, ProgressBar("generating", image_count) as progress_bar:
        for index in range(image_count):
            split = "validation" if index % VALIDATION_INTERVAL == 0 else "train-semi"
            image, mask, class_name = _generate_sample(rng)
            image_directory = temporary_root / split / class_name
            mask_directory = temporary_root / f"{split}-segmentation" / class_name
            image_directory.mkdir(parents=True, exist_ok=True)
            mask_directory.mkdir(parents=True, exist_ok=True)
            image.save(image_directory / f"{index:06d}.JPEG", quality=90)
            mask.save(mask_directory / f"{index:06d}.png")
            progress_bar.advance()
        (temporary_root / "classes.txt").write_text("\n".join(CLASS_NAMES) + "\n", encoding="utf-8")


def _generate_sample(rng: np.random.Generator) -> tuple[Image.Image, Image.Image, str]:
    """Return an image of one to three shapes on a textured background, its mask, and the first shape's class name."""
    long_side = rng.choice([SHORT_SIDE, SHORT_SIDE * 4 // 3])
    size = rng.permutation([SHORT_SIDE, long_side])  # width and height
    background_color = rng.uniform(40, 215, 3)
    texture = background_color + rng.normal(0, 14, (5, 5, 3))
    pixels = cv2.resize(texture, size.tolist(), interpolation=cv2.INTER_CUBIC)
    mask_values = np.zeros(pixels.shape[:2], np.uint16)
    shapes: list[_Shape] = []
    for _ in range(PLACEMENT_ATTEMPTS):
        radius = rng.uniform(17, 30)
        class_name = str(rng.choice(list(VERTEX_RADII)))
        center = rng.uniform(radius, size - radius)
        overlaps = any(np.linalg.norm(center - shape.center) < radius + shape.radius for shape in shapes)
        if overlaps or len(shapes) == MAX_SHAPES_PER_IMAGE:
            continue
        shapes.append(_Shape(class_name, center, radius))
        color = _sample_contrasting_color(background_color, rng)
        polygons = [_sample_rotated_polygon(shapes[-1], rng)]
        cv2.fillPoly(pixels, polygons, color.tolist())
        cv2.fillPoly(mask_values, polygons, [CLASS_NAMES.index(class_name)])
        cv2.polylines(mask_values, polygons, isClosed=True, color=[BENCHMARK_IGNORE_VALUE])
    noisy_pixels = pixels + rng.normal(0, 5, pixels.shape)
    image = Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))
    return image, encode_rgb_mask(mask_values), shapes[0].class_name


def _sample_contrasting_color(background_color: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    while True:
        color = rng.uniform(0, 255, 3)
        if np.linalg.norm(color - background_color) >= MIN_COLOR_DISTANCE:
            return color


def _sample_rotated_polygon(shape: _Shape, rng: np.random.Generator) -> np.ndarray:
    """Return the vertices of `shape` at a random angle, as int32 pixel coordinates of shape (vertex_count, 2)."""
    vertex_radii = np.array(VERTEX_RADII[shape.class_name])
    revolutions = rng.random() + np.arange(len(vertex_radii)) / len(vertex_radii)
    offsets = shape.radius * vertex_radii * np.exp(2j * np.pi * revolutions)
    vertices: np.ndarray = np.rint(shape.center + np.stack([offsets.real, offsets.imag], 1))
    return vertices.astype(np.int32)
