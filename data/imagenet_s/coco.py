"""Read COCO JSON: polygons and run-length encodings, as COCO, Roboflow, CVAT and LabelMe write them."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from segwright.common.errors import UserError, check_size, format_list, report_data_error, wrap_read_errors
from segwright.common.logging import log
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.directories import SPLIT_PLACEHOLDER, find_list_file
from segwright.data.imagenet_s.label_tables import IGNORED_VALUE, create_shape_table, locate_class_file
from segwright.data.imagenet_s.pairing import select_listed_pairs
from segwright.data.imagenet_s.samples import FULL_DATASET_DESCRIPTION, ImageMaskPair, Split
from segwright.data.io.images import MAX_PIXELS, read_image_header
from segwright.data.listing import has_signature
from segwright.data.splits import SPLIT_NAMES, get_split_aliases

MAX_JSON_BYTES = 2**31
_SIGNATURE = re.compile(rb'"(?:images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]')
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_SCHEMA_ERRORS = (KeyError, TypeError, AttributeError, IndexError)
_FILE_TYPE = "COCO annotations"


@dataclass(frozen=True)
class CocoShapes:
    """The annotations of one image."""

    path: Path
    height: int
    width: int
    regions: str  # JSON of [mask value, is crowd, segmentation] lists, which is far smaller than Python floats

    def rasterize(self) -> np.ndarray:
        """Draw ignored regions first, then crowds, then the objects from the largest to the smallest."""
        from pycocotools import mask as coco_mask

        values = np.zeros((self.height, self.width), np.uint16, order="F")  # the order of the decoded masks
        with wrap_read_errors(self.path, _FILE_TYPE, *_SCHEMA_ERRORS):
            regions = []
            for value, is_crowd, segmentation in json.loads(self.regions):
                encoding = self._encode_region(segmentation)
                order = (value != IGNORED_VALUE, not is_crowd, -int(coco_mask.area(encoding)))
                regions.append((order, value, encoding))
            for _, value, encoding in sorted(regions, key=lambda region: region[0]):
                np.copyto(values, value, where=coco_mask.decode(encoding) > 0)
        return np.ascontiguousarray(values)

    def _encode_region(self, segmentation: Any) -> Any:
        """Return polygons or a run-length encoding as a compressed run-length encoding."""
        from pycocotools import mask as coco_mask

        if isinstance(segmentation, list):
            # pycocotools allocates memory in proportion to the length of the outline.
            limit = 100 * max(self.height, self.width)
            if not all((np.abs(polygon) <= limit).all() for polygon in segmentation):
                raise ValueError(f"a polygon lies far outside its image of {self.width}×{self.height}")
            return coco_mask.merge(coco_mask.frPyObjects(segmentation, self.height, self.width))
        if segmentation["size"] != [self.height, self.width]:
            raise ValueError(f"an RLE has the size {segmentation['size']}, not [{self.height}, {self.width}]")
        if isinstance(segmentation["counts"], str):
            return segmentation
        if sum(segmentation["counts"]) != self.height * self.width:
            raise ValueError(f"the counts of an RLE do not add up to {self.width}×{self.height} pixels")
        return coco_mask.frPyObjects(segmentation, self.height, self.width)


def list_coco_files(config: DataConfig, root: Path) -> list[Path]:
    """Return the COCO files of `data.masks`, or else those in `root`, `annotations` and the splits' directories."""
    if config.masks.lower().endswith(".json"):
        pattern = root / config.masks.replace(SPLIT_PLACEHOLDER, "*")
        anchor = Path(pattern.anchor) if Path(config.masks).is_absolute() else root
        paths = sorted(anchor.glob(str(pattern.relative_to(anchor))))
        if paths:
            return paths
    directories = {"", "annotations", *(alias for name in SPLIT_NAMES for alias in get_split_aliases(name))}
    paths = sorted(path for directory in directories for path in (root / directory).glob("[!.]*.json"))
    paths = [path for path in paths if not path.name.startswith(_OTHER_TASK_PREFIXES)]
    return [path for path in paths if has_signature(path, _SIGNATURE, _FILE_TYPE)]


def find_coco_split(config: DataConfig, root: Path, paths: Sequence[Path], name: str) -> Split | None:
    """Return the split `name` from `paths`, the result of `list_coco_files`, or None."""
    if name.lower().endswith(".json") and (root / name).is_file():
        return Split(name, _read_pairs(config, root, [root / name]))
    for alias in get_split_aliases(name):
        split_paths = [path for path in paths if alias.lower() in _list_split_words(path, root)]
        if split_paths:
            pairs = _read_pairs(config, root, split_paths, may_be_unlabeled=alias.lower() in SPLIT_NAMES["test"])
            return Split(alias, pairs) if pairs else None
    standard_names = {alias for aliases in SPLIT_NAMES.values() for alias in aliases}
    other_paths = [path for path in paths if standard_names.isdisjoint(_list_split_words(path, root))]
    list_path = find_list_file(root, name)
    if other_paths and list_path:
        return Split(list_path.name, select_listed_pairs(list_path, root, _read_pairs(config, root, other_paths)))
    if other_paths and name in ("train", "all"):
        return Split(FULL_DATASET_DESCRIPTION, _read_pairs(config, root, other_paths))
    return None


def _list_split_words(path: Path, root: Path) -> list[str]:
    """Return the parts of a file's name and directory that may name a split: `train` and `train2017`."""
    text = (path.stem if path.parent == root else f"{path.parent.name}/{path.stem}").lower()
    return re.findall(r"[a-z]+", text) + re.findall(r"[a-z0-9]+", text)


def _read_pairs(
    config: DataConfig, root: Path, paths: Sequence[Path], *, may_be_unlabeled: bool = False
) -> list[ImageMaskPair]:
    """Return the samples of the only file in `paths`, or [] if it has no annotations and `may_be_unlabeled`."""
    if len(paths) > 1:
        raise UserError(
            f"{root}: has several COCO files for one split: {format_list(paths)}. Select them with data.masks, "
            "such as 'data.masks=annotations/instances_{split}2017.json'."
        )
    path = paths[0]
    if find_spec("pycocotools") is None:
        raise UserError(f"{path}: COCO annotations need an extra. Run `pip install 'segwright[coco]'`.")
    directories = _list_image_directories(config, root, path)
    pairs: dict[Path, ImageMaskPair] = {}
    missing_names = []
    with wrap_read_errors(path, _FILE_TYPE, *_SCHEMA_ERRORS):
        check_size(path.stat().st_size, MAX_JSON_BYTES, "bytes")
        contents = json.loads(path.read_bytes())
        if may_be_unlabeled and not contents.get("annotations"):
            return []
        category_names = _get_category_names(contents)
        table = create_shape_table(config, path, locate_class_file(config, root), list(category_names.values()))
        regions = _group_regions(path, contents, list(category_names))
        for image in contents["images"]:
            file_name = PurePosixPath(image["file_name"].replace("\\", "/"))
            location = _locate_image(file_name, directories)
            if location is None:
                missing_names.append(file_name)
                continue
            name, image_path = location
            if image_path in pairs:
                raise ValueError(f"it lists the image {image_path} twice")
            size = (int(image.get("height") or 0), int(image.get("width") or 0))
            height, width = size if min(size) > 0 else read_image_header(image_path)[0]
            check_size(height * width, MAX_PIXELS, f"pixels in {file_name}")
            shapes = CocoShapes(path, height, width, json.dumps(regions[str(image["id"])], separators=(",", ":")))
            pairs[image_path] = ImageMaskPair(name, image_path, path, table, shapes)
    if missing_names:
        message = (
            f"{path}: {len(missing_names):,} of its images are missing: {format_list(missing_names, 3)}. Expected them "
            f"in {format_list(directories)}. Restore them, or set data.images to their directory."
        )
        if not pairs:
            raise UserError(message)
        report_data_error(message)
    return sorted(pairs.values(), key=lambda pair: pair.name)


def _get_category_names(contents: dict[str, Any]) -> dict[int, str]:
    """Return the names by ascending category id, without the unused parent category that Roboflow adds."""
    used_ids = {int(annotation["category_id"]) for annotation in contents["annotations"]}
    parent_names = {category.get("supercategory") for category in contents["categories"]}
    names = {}
    for category in sorted(contents["categories"], key=lambda category: int(category["id"])):
        category_id = int(category["id"])
        is_roboflow_parent = category.get("supercategory") == "none" and category["name"] in parent_names
        if category_id in used_ids or not is_roboflow_parent:
            names[category_id] = str(category["name"])
    if used_ids - names.keys():
        raise ValueError(f"annotations have the undefined category_id {format_list(sorted(used_ids - names.keys()))}")
    return names


def _group_regions(path: Path, contents: dict[str, Any], category_ids: Sequence[int]) -> dict[str, list[Any]]:
    """Return the `regions` of `CocoShapes` by image id. The box of an object without an outline is ignored."""
    values = {category_id: index + 1 for index, category_id in enumerate(category_ids)}
    regions: dict[str, list[Any]] = {str(image["id"]): [] for image in contents["images"]}
    if len(regions) < len(contents["images"]):
        raise ValueError("several images have the same id")
    counts: Counter[str] = Counter()
    for annotation in contents["annotations"]:
        if str(annotation["image_id"]) not in regions:
            raise ValueError(f"an annotation has the undefined image_id {annotation['image_id']}")
        image_regions = regions[str(annotation["image_id"])]
        segmentation = annotation.get("segmentation") or []
        if isinstance(segmentation, list) and segmentation:
            polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
            segmentation = [polygon for polygon in polygons if len(polygon) >= 6]  # fewer points enclose no area
        if segmentation:
            image_regions.append([values[int(annotation["category_id"])], annotation.get("iscrowd"), segmentation])
            counts["outline"] += 1
        elif annotation.get("bbox"):
            x, y, width, height = map(float, annotation["bbox"])
            corners = [x, y, x + width, y, x + width, y + height, x, y + height]
            image_regions.append([IGNORED_VALUE, False, [corners]])
            counts["box"] += 1
    if not regions or (counts["box"] and not counts["outline"]):
        raise UserError(
            f"{path}: has {len(regions):,} images and {counts['box']:,} bounding boxes, but no polygon or RLE. "
            "Export the dataset for segmentation, not for object detection."
        )
    if counts["box"]:
        log.warning(f"{path}: {counts['box']:,} annotations have only a bounding box, whose pixels are ignored.")
    return regions


def _list_image_directories(config: DataConfig, root: Path, path: Path) -> list[Path]:
    """Return the directories to which the `file_name` of an image may be relative, the most specific first."""
    words = [path.stem.removeprefix("instances_"), path.parent.name, *reversed(_list_split_words(path, root))]
    words = [word for word in dict.fromkeys(words) if word]
    candidates = []
    if path.parent != root and path.parent.name != "annotations":
        candidates += [path.parent, path.parent / "images", path.parent / "data"]
    for template in (config.images, "images"):
        if SPLIT_PLACEHOLDER not in template:
            template += f"/{SPLIT_PLACEHOLDER}"
        candidates += [root / template.replace(SPLIT_PLACEHOLDER, word) for word in words]
    candidates += [root / word / subdirectory for word in words for subdirectory in ("images", "")]
    candidates += [root / config.images, root / "images", root, root / "JPEGImages", root / "data"]
    return [directory for directory in dict.fromkeys(candidates) if directory.is_dir()]


def _locate_image(file_name: PurePosixPath, directories: Sequence[Path]) -> tuple[str, Path] | None:
    """Return an image's sample name and path. Leading directories of `file_name` that do not exist are dropped."""
    components = [name for name in file_name.parts if name not in ("/", "..")]
    for start in range(len(components)):
        relative_path = Path(*components[start:])
        for directory in directories:
            if (directory / relative_path).is_file():
                return relative_path.with_suffix("").as_posix(), directory / relative_path
    return None
