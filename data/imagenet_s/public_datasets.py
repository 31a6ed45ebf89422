"""The directories and classes of CamVid, Pascal VOC, Cityscapes and ADE20K, and of exports in their formats."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from segwright.common.errors import UserError
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.directories import DirectoryLayout
from segwright.data.imagenet_s.label_tables import (
    CLASS_LIST_NAMES,
    COLOR_TABLE_NAMES,
    VOID,
    create_label_table,
    locate_class_file,
    read_label_table,
)
from segwright.data.imagenet_s.samples import ImageMaskPair, LabelTable
from segwright.data.io.class_list import read_class_list

# The directories into which the archives unpack
ARCHIVE_DIRECTORIES = ("VOCdevkit/VOC20[0-9][0-9]", "VOC20[0-9][0-9]", "ADEChallengeData2016")

_CAMVID_STEM = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")
_CAMVID_LABELS = (
    *("sky", "building", "pole", "road", "pavement", "tree", "sign_symbol", "fence", "car", "pedestrian"),
    *("bicyclist", VOID),
)
_CAMVID_UNKNOWN_COLOR_FRACTION = 0.001  # allows stray pixels in its color masks

_VOC_STEM = re.compile(r"20\d\d_\d{6}$")
_VOC_LABELS = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_VOC_VOID_VALUE = 255
_VOC_VOID_COLOR = 0xE0E0C0

_CITYSCAPES_LABEL_ID_COUNT = 34
_CITYSCAPES_CLASSES = {  # by label id, in the order of the train ids
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}

_ADE20K_CLASS_FILE = "objectInfo150.txt"
_ADE20K_CLASS_COUNT = 150


def list_public_layouts(config: DataConfig, root: Path) -> list[DirectoryLayout]:
    """Return the layouts to look for if `root` does not have the directories that `config` names."""
    create_table = partial(_create_table, config, root)
    layouts = [
        DirectoryLayout(root, [("{split}", "{split}annot"), ("default", "defaultannot")], create_table),
        DirectoryLayout(root, [("701_StillsRaw_full", "LabeledApproved_full")], create_table, mask_suffix="_L"),
        DirectoryLayout(
            root,
            [("{split}", "{split}_labels")],
            create_table,
            mask_suffix="_L" if any(root.glob("*_labels/*_L.*")) else config.mask_suffix,
        ),
        DirectoryLayout(
            root,
            [("JPEGImages", "SegmentationClass"), (config.images, "SegmentationClass")],
            create_table,
            list_directory="ImageSets/Segmentation",
            has_unlabeled_images=True,
        ),
    ]
    if (root / "gtFine").is_dir():
        layouts.append(_create_cityscapes_layout(root))
    if (root / _ADE20K_CLASS_FILE).is_file() or any(root.glob("annotations/*/ADE_*.png")):
        layouts.append(DirectoryLayout(root, [("images/{split}", "annotations/{split}")], partial(_read_ade20k, root)))
    if config.class_file is not None:
        return [replace(layout, create_label_table=create_table) for layout in layouts]
    return layouts


def check_images_present(root: Path) -> None:
    """Raise `UserError` if `root` has the masks of a known layout, whose images are a separate download."""
    if (root / "gtFine").is_dir() and not (root / "leftImg8bit").is_dir():
        raise UserError(f"{root}: has Cityscapes' gtFine, but no leftImg8bit. Unpack the images here too.")
    if (root / "SegmentationClass").is_dir():
        raise UserError(
            f"{root}: has masks in SegmentationClass, but no JPEGImages. Export the dataset with its images, or set "
            "data.images to their directory."
        )


def _create_table(config: DataConfig, root: Path, pairs: Sequence[ImageMaskPair]) -> LabelTable | None:
    """Return the table in the class file. Without one, CamVid and Pascal VOC are recognized by their file names."""
    stems = [pair.image_path.stem for pair in pairs]
    is_camvid = all(map(_CAMVID_STEM.match, stems))
    class_file = locate_class_file(config, root, (*COLOR_TABLE_NAMES, *CLASS_LIST_NAMES))
    if class_file is not None:
        table = read_label_table(class_file, pairs)
        if is_camvid:
            return replace(table, max_unknown_fraction=_CAMVID_UNKNOWN_COLOR_FRACTION)
        if table.colors and (root / "SegmentationClass").is_dir():
            return replace(table, colors={_VOC_VOID_COLOR: _VOC_VOID_VALUE, **table.colors})
        return table
    if is_camvid and all(pair.mask_path.parent.name.endswith("annot") for pair in pairs):
        return create_label_table("CamVid", dict(enumerate(_CAMVID_LABELS)))
    # Custom datasets often copy the directory name VOC2007, but not the lists of the person layout task.
    is_voc = all(map(_VOC_STEM.match, stems)) or (root / "ImageSets/Layout/train.txt").is_file()
    return create_label_table("Pascal VOC", dict(enumerate(_VOC_LABELS))) if is_voc else None


def _create_cityscapes_layout(root: Path) -> DirectoryLayout:
    mask_suffix = "_gtFine_labelIds"
    labels = dict.fromkeys(range(_CITYSCAPES_LABEL_ID_COUNT), VOID) | _CITYSCAPES_CLASSES
    if not any(root.glob(f"gtFine/*/*/*{mask_suffix}.png")) and any(root.glob("gtFine/*/*/*_labelTrainIds.png")):
        mask_suffix = "_gtFine_labelTrainIds"
        labels = dict(enumerate(_CITYSCAPES_CLASSES.values()))
    table = create_label_table("Cityscapes", labels)
    directories = [("leftImg8bit/{split}", "gtFine/{split}")]
    return DirectoryLayout(root, directories, lambda _: table, "_leftImg8bit", mask_suffix)


def _read_ade20k(root: Path, _pairs: Sequence[ImageMaskPair]) -> LabelTable:
    """Return the table in which 0 is ignored. Each class is named by its first synonym."""
    path = root / _ADE20K_CLASS_FILE
    if not path.is_file():
        labels = {class_id + 1: f"class_{class_id}" for class_id in range(_ADE20K_CLASS_COUNT)}
        return create_label_table("ADE20K", {0: VOID, **labels})
    entries = read_class_list(path)
    short_names = [re.split("[,;]", entry.name)[0].strip() for entry in entries]
    name_counts = Counter(short_names)
    labels = {
        entry.class_id: name if name_counts[name] == 1 else entry.name
        for entry, name in zip(entries, short_names, strict=True)
    }
    return create_label_table(path, {0: VOID, **labels})
