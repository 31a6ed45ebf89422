"""Detect the layout of a dataset, and return its splits."""

from functools import partial
from pathlib import Path

from segwright.common.errors import UserError, format_list
from segwright.data.imagenet_s.coco import find_coco_split, list_coco_files
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.directories import BENCHMARK_DIRECTORIES, SPLIT_PLACEHOLDER, DirectoryLayout
from segwright.data.imagenet_s.label_tables import find_label_table
from segwright.data.imagenet_s.labelme import find_labelme_split, list_labelme_files
from segwright.data.imagenet_s.pairing import is_mask
from segwright.data.imagenet_s.public_datasets import ARCHIVE_DIRECTORIES, check_images_present, list_public_layouts
from segwright.data.imagenet_s.samples import FULL_DATASET_DESCRIPTION, Split
from segwright.data.io.class_list import find_class_file
from segwright.data.splits import SPLIT_NAMES


def resolve_data_root(config: DataConfig) -> Path:
    """Return `config.root`, or the only directory inside it that is an ImageNet-S subset or an unpacked archive."""
    if config.root is None:
        raise UserError("This recipe needs --data: a directory of images and masks, or a subset of ImageNet-S.")
    root = config.root.expanduser()
    if not root.is_dir():
        raise UserError(f"{root}: no such directory. Expected a directory of images and masks.")
    subset_directories = sorted(path for path in root.glob(f"ImageNetS{config.subset or '*'}") if path.is_dir())
    if len(subset_directories) > 1:
        names = [path.name for path in subset_directories]
        raise UserError(
            f"{root}: contains several subsets: {format_list(names)}. Pass one of them, or set data.subset."
        )
    if subset_directories:
        return subset_directories[0]
    if _create_general_layout(config, root).exists(config.train_split):
        return root
    archive_directories = sorted(path for pattern in ARCHIVE_DIRECTORIES for path in root.glob(f"{pattern}/"))
    if len(archive_directories) > 1:
        raise UserError(f"{root}: contains several datasets: {format_list(archive_directories)}. Pass one of them.")
    return archive_directories[0] if archive_directories else root


def open_split(config: DataConfig, name: str) -> Split:
    """Return the split `name`. Raise a `UserError` that lists the supported layouts if it does not exist."""
    split = find_split(config, name)
    if split is not None:
        return split
    root = resolve_data_root(config)
    other_names = [other for other in SPLIT_NAMES if other != name and find_split(config, other) is not None]
    if other_names:
        raise UserError(
            f"{root}: has no split {name} with masks, only {format_list(other_names)}. Name a split's directory or "
            "list file with --split, data.train_split or data.val_split."
        )
    check_images_present(root)
    raise UserError(
        f"{root}: has no split {name} with masks in a supported layout. Expected the directories {config.images} "
        f"and {config.masks} (data.images, data.masks): alone, with a list file {name.removesuffix('.txt')}.txt, "
        "or as the parents or children of a directory for each split. Also supported are two-column lists, COCO JSON, "
        "LabelMe JSON, CamVid, Pascal VOC, Cityscapes, ADE20K, and the result of `segwright prepare imagenet_s`."
    )


def find_split(config: DataConfig, name: str) -> Split | None:
    """Return the split `name`, or None if it does not exist. `all` selects every image."""
    root = resolve_data_root(config)
    split = _find_split_in_layout(config, root, name)
    if split is None and name == "all":
        splits = filter(None, (_find_split_in_layout(config, root, split_name) for split_name in SPLIT_NAMES))
        pairs = {
            pair.image_path: pair._replace(name=f"{split.description}/{pair.name}")
            for split in splits
            for pair in split.pairs
        }
        return Split(FULL_DATASET_DESCRIPTION, list(pairs.values())) if pairs else None
    return split


def exclude_masks(config: DataConfig, directory: Path, relative_paths: list[Path]) -> list[Path]:
    """Return `relative_paths` without the masks of the dataset in `directory`, if it has a supported layout."""
    for layout in (_create_general_layout(config, directory), *list_public_layouts(config, directory)):
        for images, masks in layout.list_file_sets(config.train_split):
            if masks.directory != images.directory and images.directory.is_relative_to(masks.directory):
                continue
            relative_paths = [
                path
                for path in relative_paths
                if not ((directory / path).is_relative_to(masks.directory) and is_mask(path, images, masks))
            ]
    return relative_paths


def resolve_stored_class_file(config: DataConfig) -> DataConfig:
    """Return `config` without a checkpoint's `class_file` if that is missing, or if the dataset defines its classes."""
    if config.class_file is None:
        return config
    root = resolve_data_root(config)
    default_config = config.model_copy(update={"class_file": None})
    if not (root / config.class_file).is_file():
        return default_config
    if config.class_file.is_absolute():
        split = find_split(default_config, "val") or find_split(default_config, "all")
        if find_class_file(root) or (split is not None and split.pairs[0].label_table is not None):
            return default_config
    return config


def _find_split_in_layout(config: DataConfig, root: Path, name: str) -> Split | None:
    """Look for the split in the first layout that `root` has. The directories that `config` names come first."""
    general_layout = _create_general_layout(config, root)
    if not (config.masks.lower().endswith(".json") and list_coco_files(config, root)):
        for layout in (general_layout, *list_public_layouts(config, root)):
            if layout.exists(name):
                return layout.find_split(name)
    coco_paths = list_coco_files(config, root)
    if coco_paths:
        return find_coco_split(config, root, coco_paths, name)
    labelme_paths = list_labelme_files(root)
    if labelme_paths:
        return find_labelme_split(config, root, labelme_paths, name)
    return general_layout.find_split(name)  # a two-column list needs no particular directories


def _create_general_layout(config: DataConfig, root: Path) -> DirectoryLayout:
    images = config.images
    masks = config.masks
    directories = [BENCHMARK_DIRECTORIES, (images, masks)]
    if SPLIT_PLACEHOLDER not in images + masks:
        directories += [
            (f"{SPLIT_PLACEHOLDER}/{images}", f"{SPLIT_PLACEHOLDER}/{masks}"),
            (f"{images}/{SPLIT_PLACEHOLDER}", f"{masks}/{SPLIT_PLACEHOLDER}"),
            (f"{images}/{SPLIT_PLACEHOLDER}", masks),
        ]
    create_label_table = partial(find_label_table, config, root)
    return DirectoryLayout(root, directories, create_label_table, config.image_suffix, config.mask_suffix)
