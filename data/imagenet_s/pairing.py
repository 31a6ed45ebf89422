"""Pair images with masks by their file names, or by the two columns of a list file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from segwright.common.errors import UserError, format_list, report_data_error, skip_on_data_error
from segwright.common.logging import log
from segwright.data.imagenet_s.samples import ImageMaskPair
from segwright.data.io.images import IMAGE_SUFFIXES, MASK_SUFFIXES
from segwright.data.listing import list_files, read_lines
from segwright.data.unsupported_files import IMAGE_FORMATS, list_data_files

_UNSUPPORTED_MASK_SUFFIXES = {".npy", ".npz", ".mat", ".h5", ".xml", ".txt"}


class FileSet(NamedTuple):
    """The image files under a directory whose names end with `suffix`, which may include the extension."""

    directory: Path
    suffix: str = ""

    def get_sample_name(self, relative_path: Path) -> str | None:
        """Return `relative_path` without `suffix` and the extension, or None if it does not end with `suffix`."""
        name = relative_path.with_suffix("").as_posix()
        if _remove_image_suffix(self.suffix) != self.suffix:
            name = relative_path.as_posix()
        if not name.lower().endswith(self.suffix.lower()):
            return None
        return name[: len(name) - len(self.suffix)]

    def list_sample_names(self) -> dict[Path, str]:
        """Return the sample name of each file, by its relative path."""
        names = {
            path: self.get_sample_name(path) for path in list_data_files(self.directory, IMAGE_SUFFIXES, IMAGE_FORMATS)
        }
        return {path: name for path, name in names.items() if name}


class _FileIndex:
    """Finds files by their sample name, or by its last component, the stem."""

    def __init__(self, directory: Path, names: dict[Path, str]) -> None:
        self.directory = directory
        self.names = names
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path, name in names.items():
            self._paths_by_name[name].append(path)
            self._paths_by_stem[_get_stem(name)].append(path)

    def has_unique_stem(self, name: str) -> bool:
        return len(self._paths_by_stem[_get_stem(name)]) == 1

    def find_file(self, names: Iterable[str], *, match_stem: bool = True) -> Path | None:
        """Return the path for the first of `names` that matches a file, or None."""
        for name in names:
            matches = self._paths_by_name.get(name)
            if not matches and match_stem:
                matches = self._paths_by_stem.get(_get_stem(name))
            if not matches:
                continue
            if len(matches) > 1:
                raise UserError(
                    f"{self.directory}: {format_list(matches)} have the same stem. Rename or remove all but one."
                )
            return matches[0]
        return None


def is_mask(relative_path: Path, image_files: FileSet, mask_files: FileSet) -> bool:
    """Return whether a file in the mask directory is a mask. Among images, the longer suffix that it has decides."""
    if image_files.directory != mask_files.directory:
        return True
    has_image_suffix = image_files.get_sample_name(relative_path) is not None
    if has_image_suffix and len(image_files.suffix) > len(mask_files.suffix):
        return False
    return mask_files.get_sample_name(relative_path) is not None


def pair_images_with_masks(
    image_files: FileSet,
    mask_files: FileSet,
    list_path: Path | None = None,
    *,
    allow_unused_masks: bool = False,
    allow_unused_images: bool = False,
) -> list[ImageMaskPair]:
    """Return a pair for each of `image_files`, or for each one that the file `list_path` names."""
    image_names = image_files.list_sample_names()
    mask_names = mask_files.list_sample_names()
    if image_files.directory == mask_files.directory:
        mask_names = {path: name for path, name in mask_names.items() if is_mask(path, image_files, mask_files)}
        image_names = {path: name for path, name in image_names.items() if path not in mask_names}
    images = _FileIndex(image_files.directory, image_names)
    masks = _FileIndex(mask_files.directory, mask_names)
    selected_images = list(image_names) if list_path is None else _read_image_list(list_path, images, image_files)
    if not selected_images:
        condition = f" whose names end with {image_files.suffix}" if image_files.suffix else ""
        raise UserError(f"{list_path or images.directory}: has no images{condition}. Expected at least one.")

    pairs_by_mask: dict[Path, ImageMaskPair] = {}
    unpaired_images = []
    for relative_image_path in selected_images:
        with skip_on_data_error():
            name = image_names[relative_image_path]
            image_path = images.directory / relative_image_path
            relative_mask_path = masks.find_file([name], match_stem=images.has_unique_stem(name))
            if relative_mask_path is None:
                unpaired_images.append(relative_image_path)
                continue
            mask_path = masks.directory / relative_mask_path
            if relative_mask_path in pairs_by_mask:
                raise UserError(
                    f"{mask_path}: matches both {pairs_by_mask[relative_mask_path].image_path} and {image_path}. "
                    "Rename or remove one of the images."
                )
            pairs_by_mask[relative_mask_path] = ImageMaskPair(name, image_path, mask_path)
    if not pairs_by_mask:
        if not mask_names:
            _check_mask_formats(masks.directory)
        remedy = _suggest_mask_suffix(image_names[selected_images[0]], mask_names)
        raise UserError(f"{images.directory}: none of its images has a mask in {masks.directory}. {remedy}")
    if not allow_unused_images:
        for path in unpaired_images:
            expected_path = f"{masks.directory / image_names[path]}{_remove_image_suffix(mask_files.suffix)}.png"
            report_data_error(f"{images.directory / path}: has no mask. Expected {expected_path}")
    unused_masks = [path for path in mask_names if path not in pairs_by_mask]
    if unused_masks and not allow_unused_masks:
        log.warning(f"{masks.directory}: skipping the masks that have no image: {format_list(unused_masks)}.")
    return list(pairs_by_mask.values())


def select_listed_pairs(list_path: Path, root: Path, pairs: Sequence[ImageMaskPair]) -> list[ImageMaskPair]:
    """Return those of `pairs` that a list file names."""
    images = _FileIndex(root, {pair.image_path: pair.name for pair in pairs})
    selected_images = set(_read_image_list(list_path, images, FileSet(root)))
    if not selected_images:
        raise UserError(f"{list_path}: has no images. Expected at least one.")
    return [pair for pair in pairs if pair.image_path in selected_images]


def read_two_column_list(list_path: Path, root: Path) -> list[ImageMaskPair]:
    """Return the pairs of a list whose lines are an image path and a mask path, or [] for any other list."""
    lines = [line for line in read_lines(list_path, "a list of images") if not line.startswith("#")]
    if lines and not any(suffix in lines[0].lower() for suffix in IMAGE_SUFFIXES):
        del lines[0]  # a header
    if not lines or _split_columns(lines[0]) is None:
        return []
    pairs: dict[Path, ImageMaskPair] = {}
    for line in lines:
        with skip_on_data_error():
            columns = _split_columns(line)
            if columns is None:
                raise UserError(f"{list_path}: the line `{line}` is not an image path and a mask path. Correct it.")
            image_path, mask_path = (_resolve_listed_path(column, list_path, root) for column in columns)
            relative_path = image_path.relative_to(root) if image_path.is_relative_to(root) else image_path
            name = relative_path.with_suffix("").as_posix().lstrip("/")
            pair = ImageMaskPair(name, image_path, mask_path)
            if pairs.setdefault(image_path, pair) != pair:
                raise UserError(f"{list_path}: gives {image_path} two masks. Remove one of its lines.")
    if not pairs:
        raise UserError(f"{list_path}: none of its files exists. Write their paths relative to {root}.")
    return sorted(pairs.values(), key=lambda pair: pair.name)


def _split_columns(line: str) -> tuple[str, str] | None:
    """Return the two image paths of `line`, which may contain spaces. The first one ends at its extension."""
    extensions = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
    columns = re.findall(rf'"?([^",;\s].*?(?:{extensions}))"?(?:[,;\s]+|$)', line[:4096], re.IGNORECASE)
    return (columns[0], columns[1]) if len(columns) == 2 else None


def _resolve_listed_path(entry: str, list_path: Path, root: Path) -> Path:
    """Return the longest end of `entry` that exists under `root` or beside the list. Its start may be stale."""
    path = PurePosixPath(entry.replace("\\", "/"))
    components = path.parts[1:] if path.is_absolute() else path.parts
    # The last directory stays, because it may be all that distinguishes an image from its mask.
    for start in range(max(len(components) - 1, 1)):
        for directory in (root, list_path.parent):
            if directory.joinpath(*components[start:]).is_file():
                return directory.joinpath(*components[start:])
    if path.is_absolute() and Path(path).is_file():
        return Path(path)
    raise UserError(f"{list_path}: names {entry}, which does not exist under {root}. Correct or remove the line.")


def _read_image_list(list_path: Path, images: _FileIndex, image_files: FileSet) -> list[Path]:
    """Return the sorted paths of the images that a list file names.

    A line starts with an image's stem, file name or path. Further columns, and lines that start with #, are ignored.
    """
    selected_images = set()
    stem_suffix = _remove_image_suffix(image_files.suffix)
    for line in read_lines(list_path, "a list of images"):
        if line.startswith("#"):
            continue
        entry = line.replace("\\", "/").split(f"{images.directory.name}/", 1)[-1]
        with skip_on_data_error():
            path = images.find_file(_get_candidate_names(entry, stem_suffix))
            if path is None:
                raise UserError(
                    f"{list_path}: {images.directory} has no image for the line `{entry}`. Correct or remove the line."
                )
            selected_images.add(path)
    return sorted(selected_images)


def _get_candidate_names(entry: str, stem_suffix: str) -> list[str]:
    """Return the sample names that a list entry can mean. A name may contain separators, so the longest comes first."""
    columns = _split_columns(entry) or (entry,)
    names = []
    for column in (columns[0], re.split("[,;\t]", entry)[0], re.split(r"\s", entry)[0]):
        name = column.strip('"')
        names += [name, _remove_image_suffix(name).removesuffix(stem_suffix)]
    return names


def _check_mask_formats(directory: Path) -> None:
    """Raise `UserError` if `directory` has files in which other tools store labels."""
    if paths := list_files(directory, _UNSUPPORTED_MASK_SUFFIXES):
        raise UserError(
            f"{directory / paths[0]}: unsupported mask format {paths[0].suffix} ({len(paths):,} files). Convert the "
            f"masks to one of {', '.join(sorted(MASK_SUFFIXES))}, or export COCO JSON or LabelMe JSON."
        )


def _suggest_mask_suffix(image_name: str, mask_names: dict[Path, str]) -> str:
    stem = _get_stem(image_name)
    for path in mask_names:
        match = re.fullmatch(rf"{re.escape(stem)}(\D.*)", path.stem)
        if match:
            return f"The mask of {stem} appears to be {path.name}: set data.mask_suffix={match[1]}."
    return "Check data.masks, data.image_suffix and data.mask_suffix."


def _get_stem(name: str) -> str:
    return name.rpartition("/")[2]


def _remove_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in IMAGE_SUFFIXES else name
