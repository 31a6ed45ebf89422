"""Read LabelMe's JSON files, one for each image."""

import base64
import hashlib
import io
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segwright.common.errors import UserError, check_size, format_list, skip_on_data_error, wrap_read_errors
from segwright.common.io import atomic_write, get_cache_directory
from segwright.common.logging import log
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.directories import find_list_file
from segwright.data.imagenet_s.label_tables import CLASS_LIST_NAMES, create_shape_table, locate_class_file
from segwright.data.imagenet_s.pairing import select_listed_pairs
from segwright.data.imagenet_s.samples import FULL_DATASET_DESCRIPTION, ImageMaskPair, Split
from segwright.data.imagenet_s.sizes import read_image_size
from segwright.data.io.images import IMAGE_SUFFIXES, MAX_PIXELS
from segwright.data.listing import has_signature, list_files
from segwright.data.splits import SPLIT_NAMES, get_split_aliases

MAX_JSON_BYTES = 2**28
# In pixels, as in LabelMe's own conversion to masks
LINE_WIDTH = 10
POINT_RADIUS = 5
_SIGNATURE = re.compile(rb'"shapes"\s*:\s*\[|"imageData"\s*:')
_SCHEMA_ERRORS = (KeyError, TypeError, AttributeError, IndexError, Image.DecompressionBombError)
_FILE_TYPE = "LabelMe annotations"


@dataclass(frozen=True)
class LabelMeShapes:
    """The annotations of one image."""

    path: Path
    height: int
    width: int
    shapes: str  # JSON, which is far smaller than Python floats
    values: Mapping[str, int]  # the mask value of each label

    def rasterize(self) -> np.ndarray:
        """Draw the shapes in the order of the file, so that a later one covers an earlier one."""
        canvas = Image.new("I", (self.width, self.height))
        with wrap_read_errors(self.path, _FILE_TYPE, *_SCHEMA_ERRORS):
            for shape in json.loads(self.shapes):
                _draw_shape(canvas, shape, self.values[str(shape["label"])])
        return np.asarray(canvas).astype(np.uint16)


def list_labelme_files(root: Path) -> list[Path]:
    """Return the relative paths of the LabelMe files at any depth under `root`."""
    return [path for path in list_files(root, {".json"}) if has_signature(root / path, _SIGNATURE, _FILE_TYPE)]


def find_labelme_split(config: DataConfig, root: Path, paths: Sequence[Path], name: str) -> Split | None:
    """Return the split `name` from `paths`, the result of `list_labelme_files`, or None."""
    for alias in get_split_aliases(name):
        split_paths = [path for path in paths if alias in path.parts[:-1]]
        if split_paths:
            return Split(alias, _read_pairs(config, root, split_paths))
    list_path = find_list_file(root, name)
    if list_path:
        return Split(list_path.name, select_listed_pairs(list_path, root, _read_pairs(config, root, paths)))
    if name == "train":
        other_aliases = {alias for split_name in SPLIT_NAMES for alias in get_split_aliases(split_name)}
        paths = [path for path in paths if other_aliases.isdisjoint(path.parts[:-1])]
    if paths and name in ("train", "all"):
        return Split(FULL_DATASET_DESCRIPTION, _read_pairs(config, root, paths))
    return None


def _read_pairs(config: DataConfig, root: Path, relative_paths: Sequence[Path]) -> list[ImageMaskPair]:
    pairs: dict[Path, ImageMaskPair] = {}
    labels: set[str] = set()
    values: dict[str, int] = {}  # shared by all files, and filled when every label is known
    for relative_path in relative_paths:
        path = root / relative_path
        with skip_on_data_error(), wrap_read_errors(path, _FILE_TYPE, *_SCHEMA_ERRORS):
            check_size(path.stat().st_size, MAX_JSON_BYTES, "bytes")
            contents = json.loads(path.read_bytes())
            image_path = _locate_image(config, root, path, contents)
            if image_path in pairs:
                raise UserError(f"{path}: annotates {image_path}, as {pairs[image_path].mask_path} does. Remove one.")
            size = (int(contents.get("imageHeight") or 0), int(contents.get("imageWidth") or 0))
            height, width = size if min(size) > 0 else read_image_size(image_path, config.should_apply_exif(False))
            check_size(height * width, MAX_PIXELS, "pixels")
            labels.update(str(shape["label"]) for shape in contents["shapes"])
            shapes = LabelMeShapes(path, height, width, json.dumps(contents["shapes"]), values)
            pairs[image_path] = ImageMaskPair(relative_path.with_suffix("").as_posix(), image_path, path, None, shapes)
    if not pairs:
        raise UserError(f"{root}: none of its {len(relative_paths):,} LabelMe files can be read with its image.")
    values.update({label: index + 1 for index, label in enumerate(sorted(labels))})
    table = create_shape_table(config, root, _locate_labels(config, root), sorted(labels))
    _warn_about_unlabeled_images(root, list(pairs.values()))
    return [pair._replace(label_table=table) for pair in pairs.values()]


def _locate_labels(config: DataConfig, root: Path) -> Path | None:
    """Return the class file. LabelMe's examples keep labels.txt beside the directory of the annotations."""
    class_file = locate_class_file(config, root, CLASS_LIST_NAMES)
    parent_file = root.absolute().parent / "labels.txt"
    if class_file is None and root.absolute().name == "data_annotated" and parent_file.is_file():
        return parent_file
    return class_file


def _locate_image(config: DataConfig, root: Path, path: Path, contents: dict[str, Any]) -> Path:
    """Return the image of the JSON file `path`. An image that exists only inside that file is copied to the cache."""
    declared_path = Path(PureWindowsPath(contents.get("imagePath") or f"{path.stem}.jpg").as_posix())
    # After both files were renamed, imagePath may name the image of another file.
    candidates = [path.with_suffix(declared_path.suffix), Path(os.path.normpath(path.parent / declared_path))]
    candidates += [path.with_suffix(suffix) for suffix in sorted(IMAGE_SUFFIXES)]
    candidates += [directory / declared_path.name for directory in (path.parent, root / config.images, root)]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    if not contents.get("imageData"):
        raise UserError(
            f"{path}: its image {declared_path} is missing. Restore it, or set data.images to its directory."
        )
    image_bytes = base64.b64decode(contents["imageData"])
    cached_path = get_cache_directory() / "labelme" / hashlib.sha256(image_bytes).hexdigest() / declared_path.name
    if not cached_path.is_file():
        with atomic_write(cached_path) as temporary_path:
            temporary_path.write_bytes(image_bytes)
    return cached_path


def _warn_about_unlabeled_images(root: Path, pairs: Sequence[ImageMaskPair]) -> None:
    image_paths = {pair.image_path for pair in pairs}
    unlabeled_paths = []
    for directory in sorted({path.parent for path in image_paths}):
        paths = [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in IMAGE_SUFFIXES]
        unlabeled_paths += [path.name for path in paths if path not in image_paths]
    if unlabeled_paths:
        log.warning(f"{root}: skipping the images that have no LabelMe file: {format_list(unlabeled_paths)}.")


def _draw_shape(canvas: Image.Image, shape: dict[str, Any], value: int) -> None:
    draw = ImageDraw.Draw(canvas)
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not (np.abs(points) <= 100 * max(canvas.size)).all():
        raise ValueError(f"a shape of {shape['label']} lies far outside the image")
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type in ("polygon", "oriented_rectangle"):
        if len(points) >= 3:  # fewer points enclose no area
            draw.polygon(points, fill=value, outline=value)
    elif shape_type == "rectangle":
        columns, rows = zip(*points, strict=True)
        draw.rectangle((min(columns), min(rows), max(columns), max(rows)), fill=value)
    elif shape_type == "circle":
        draw.circle(points[0], math.dist(points[0], points[1]), fill=value)
    elif shape_type in ("line", "linestrip"):
        draw.line(points, fill=value, width=LINE_WIDTH, joint="curve")
    elif shape_type in ("point", "points"):
        for point in points:
            draw.circle(point, POINT_RADIUS, fill=value)
    elif shape_type == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as bitmap:
            is_set = Image.fromarray(np.asarray(bitmap.convert("L")) > 0)
        draw.bitmap((round(points[0][0]), round(points[0][1])), is_set, fill=value)
    else:
        raise ValueError(f"a shape of {shape['label']} has the unsupported shape_type {shape_type}")
