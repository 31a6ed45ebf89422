"""Find a split in directories of image and mask files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.common.errors import collect_errors, skip_on_data_error
from segwright.data.imagenet_s.pairing import FileSet, pair_images_with_masks, read_two_column_list
from segwright.data.imagenet_s.samples import FULL_DATASET_DESCRIPTION, ImageMaskPair, LabelTable, Split
from segwright.data.splits import SPLIT_NAMES, get_split_aliases

SPLIT_PLACEHOLDER = "{split}"
BENCHMARK_DIRECTORIES = ("{split}", "{split}-segmentation")


@dataclass(frozen=True)
class DirectoryLayout:
    """Where the images, masks and list files of a dataset are.

    Attributes:
        directories: The candidates for the image and mask directories under `root`, which may contain `{split}`.
        create_label_table: Returns the meaning of the mask values of some pairs, or None if they are class ids.
        list_directory: The directory of the splits' list files under `root`.
        has_unlabeled_images: Whether images without a mask are expected, and are then no part of the dataset.
    """

    root: Path
    directories: Sequence[tuple[str, str]]
    create_label_table: Callable[[Sequence[ImageMaskPair]], LabelTable | None]
    image_suffix: str = ""
    mask_suffix: str = ""
    list_directory: str = ""
    has_unlabeled_images: bool = False

    def exists(self, split_name: str) -> bool:
        """Return whether `root` has this layout's directories, for `split_name` or for any usual split."""
        return bool(self.list_file_sets(split_name))

    def list_file_sets(self, split_name: str) -> set[tuple[FileSet, FileSet]]:
        """Return the existing images and masks of `split_name` and of the usual splits."""
        aliases = [alias for name in (split_name, *SPLIT_NAMES) for alias in get_split_aliases(name)]
        file_sets = (self._get_file_sets(templates, alias) for templates in self.directories for alias in aliases)
        return set(filter(None, file_sets))

    def find_split(self, name: str) -> Split | None:
        """Return the split `name`, or None. Split directories take precedence over list files.

        Without either, `train` and `all` select every image.
        """
        split = self._find_split_directory(name) or self._find_listed_split(name)
        if split is None:
            return None
        label_table = self.create_label_table(split.pairs)
        return replace(split, pairs=[pair._replace(label_table=label_table) for pair in split.pairs])

    def _find_split_directory(self, name: str) -> Split | None:
        for alias in get_split_aliases(name):
            for templates in self.directories:
                file_sets = self._get_file_sets(templates, alias)
                if file_sets and SPLIT_PLACEHOLDER in "".join(templates):
                    pairs = pair_images_with_masks(
                        *file_sets,
                        allow_unused_masks=SPLIT_PLACEHOLDER not in templates[1],
                        allow_unused_images=SPLIT_PLACEHOLDER not in templates[0],
                    )
                    return Split(alias, pairs, is_benchmark=templates == BENCHMARK_DIRECTORIES)
        return None

    def _find_listed_split(self, name: str) -> Split | None:
        shared_templates = [templates for templates in self.directories if SPLIT_PLACEHOLDER not in "".join(templates)]
        file_sets = next(filter(None, (self._get_file_sets(templates, "") for templates in shared_templates)), None)
        list_path = find_list_file(self.root / self.list_directory, name) or find_list_file(self.root, name)
        if list_path is None:
            if file_sets is None or name not in ("train", "all"):
                return None
            pairs = pair_images_with_masks(*file_sets, allow_unused_images=self.has_unlabeled_images)
            return Split(FULL_DATASET_DESCRIPTION, pairs)
        if file_sets is None:
            pairs = read_two_column_list(list_path, self.root)
        else:
            pairs = _read_list_with_directories(list_path, self.root, *file_sets)
        return Split(list_path.name, pairs) if pairs else None

    def _get_file_sets(self, templates: tuple[str, str], alias: str) -> tuple[FileSet, FileSet] | None:
        images, masks = (self.root / template.replace(SPLIT_PLACEHOLDER, alias) for template in templates)
        if not (images.is_dir() and masks.is_dir()):
            return None
        return FileSet(images, self.image_suffix), FileSet(masks, self.mask_suffix)


def find_list_file(directory: Path, split_name: str) -> Path | None:
    """Return the list file of a split, or None. `split_name` may be its path."""
    for alias in get_split_aliases(split_name):
        for path in (directory / alias, directory / f"{alias}.txt"):
            if path.is_file():
                return path
    return None


def _read_list_with_directories(list_path: Path, root: Path, images: FileSet, masks: FileSet) -> list[ImageMaskPair]:
    """Pair by the list's second column if it names files in `masks`, and otherwise by the file names."""
    errors: list[str] = []
    with collect_errors(errors), skip_on_data_error():
        pairs = read_two_column_list(list_path, root)
        if pairs and not errors and all(_is_inside(pair, images, masks) for pair in pairs):
            names = [pair.image_path.relative_to(images.directory).with_suffix("").as_posix() for pair in pairs]
            pairs = [pair._replace(name=name) for pair, name in zip(pairs, names, strict=True)]
            return sorted(pairs, key=lambda pair: pair.image_path)
    return pair_images_with_masks(images, masks, list_path, allow_unused_masks=True)


def _is_inside(pair: ImageMaskPair, images: FileSet, masks: FileSet) -> bool:
    return pair.image_path.is_relative_to(images.directory) and pair.mask_path.is_relative_to(masks.directory)
