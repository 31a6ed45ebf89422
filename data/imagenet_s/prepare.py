"""Build the ImageNet-S split directories from a copy of ImageNet and the downloaded masks."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from segwright.common.config import Config
from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.logging import log
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.imagenet_s.benchmark import SUBSETS, detect_subset
from segwright.data.io.images import IMAGE_SUFFIXES
from segwright.data.listing import list_files, read_lines
from segwright.data.preparation import PreparationJob, run_preparation_jobs

MAX_MASK_BYTES = 100_000_000
_MASK_PATTERN = re.compile(r"(?:^|/)(train-semi|validation)-segmentation/(n\d{8})/(\w+)\.png$")
_TEST_IMAGE_PATTERN = re.compile(r"(n\d{8})/(\w+)\.JPEG$")


class PrepareConfig(Config):
    masks: Path | None = None
    """The downloaded zip file of masks, or its extracted directory. `null` means the one in the source."""
    test_list: Path | None = None
    """The file `ImageNetS_im*_mapping_test.txt`. `null` means the one in the source."""
    link: bool = False
    """Whether to create symbolic links to the images instead of copies."""


class _ImageEntry(NamedTuple):
    split: str
    wordnet_id: str
    stem: str


def prepare_dataset(imagenet_root: Path, outputs: OutputDirectory, config: PrepareConfig) -> str:
    """Write one ImageNet-S subset. Nothing is written unless every image exists, and an interrupted call is resumed.

    Args:
        imagenet_root: ImageNet-1k, with the directories `train` and `val`.
        outputs: The directory `ImageNetS<subset>`, or its parent.
        config: The locations of the downloaded files.

    Returns:
        A summary line with the image count of each split.
    """
    mask_source = (config.masks or _find_mask_source(imagenet_root)).expanduser()
    with _open_masks(mask_source) as mask_readers:
        subset = _identify_subset(mask_source, list(mask_readers))
        subset_name = f"ImageNetS{subset}"
        subset_root = outputs.path if outputs.path.name == subset_name else outputs.path / subset_name
        mask_entries = {name: _parse_mask_name(name) for name in mask_readers}
        image_entries = list(mask_entries.values())
        test_list_name = f"ImageNetS_im{subset}_mapping_test.txt"
        test_list = config.test_list or next(imagenet_root.glob(test_list_name), None)
        if test_list is not None:
            image_entries += _read_test_list(test_list.expanduser())
        source_paths = _find_source_images(imagenet_root, image_entries)

        jobs = []
        for name, entry in mask_entries.items():
            path = subset_root / f"{entry.split}-segmentation" / entry.wordnet_id / f"{entry.stem}.png"
            mask_path = mask_source / name if mask_source.is_dir() else mask_source
            jobs.append(PreparationJob(path, [mask_path], partial(_copy_file, mask_readers[name], mask_path)))
        for entry, source_path in zip(image_entries, source_paths, strict=True):
            path = subset_root / entry.split / entry.wordnet_id / f"{entry.stem}.JPEG"
            jobs.append(_plan_image(source_path, path, outputs, is_link=config.link))
        run_preparation_jobs(jobs, outputs, Origin("prepare imagenet_s", imagenet_root))
    if test_list is None:
        log.warning(f"no test split: set test_list to the dataset's {test_list_name}.")
    image_counts = Counter(entry.split for entry in image_entries)
    split_summaries = [f"{count:,} {split}" for split, count in image_counts.items()]
    return f"{subset_root}: {', '.join(split_summaries)} images"


def _find_mask_source(imagenet_root: Path) -> Path:
    candidates = sorted(imagenet_root.glob("ImageNetS*.zip")) or sorted(imagenet_root.glob("ImageNetS*/"))
    if len(candidates) != 1:
        raise UserError(
            f"{imagenet_root}: expected one mask download, found {len(candidates)}. "
            "Set masks=/path/to/ImageNetS50-….zip"
        )
    return candidates[0]


@contextmanager
def _open_masks(mask_source: Path) -> Iterator[dict[str, Callable[[], bytes]]]:
    """Yield a function that reads each mask, by the mask's path inside the zip file or directory `mask_source`."""
    if mask_source.is_dir():
        names = (path.as_posix() for path in list_files(mask_source, [".png"]))
        yield {name: (mask_source / name).read_bytes for name in names if _MASK_PATTERN.search(name)}
        return
    with wrap_read_errors(mask_source, "a zip file of masks"):
        archive = zipfile.ZipFile(mask_source)
    with archive:
        members = [member for member in archive.infolist() if _MASK_PATTERN.search(member.filename)]
        if any(member.file_size > MAX_MASK_BYTES for member in members):
            raise UserError(f"{mask_source}: contains a mask of over {MAX_MASK_BYTES:,} bytes. Download it again.")
        yield {member.filename: partial(archive.read, member) for member in members}


def _identify_subset(mask_source: Path, mask_names: list[str]) -> int:
    """Return the subset that the masks' directories indicate, or else the one in the name of `mask_source`."""
    detected_subset = detect_subset(mask_source.absolute() / name for name in mask_names)
    if detected_subset is not None:
        return detected_subset
    for subset in SUBSETS:
        if mask_names and mask_source.name.startswith(f"ImageNetS{subset}"):
            return subset
    raise UserError(f"{mask_source}: does not contain the masks of one ImageNet-S subset. Check the download.")


def _parse_mask_name(name: str) -> _ImageEntry:
    match = _MASK_PATTERN.search(name)
    assert match is not None, "_open_masks yields only matching names"
    return _ImageEntry(*match.groups())


def _read_test_list(path: Path) -> Iterator[_ImageEntry]:
    for line in read_lines(path, "the mapping file of the test split"):
        match = _TEST_IMAGE_PATTERN.search(line)
        if match is None:
            raise UserError(f"{path}: the line `{line}` does not end in <WordNet id>/<name>.JPEG. Check the file.")
        yield _ImageEntry("test", *match.groups())


def _find_source_images(imagenet_root: Path, entries: list[_ImageEntry]) -> list[Path]:
    """Return each entry's ImageNet file. It is matched by stem, because ImageNet-S reassigns the class of some."""
    val_directory = imagenet_root / "val"
    if not val_directory.is_dir() and (imagenet_root / "validation").is_dir():
        val_directory = imagenet_root / "validation"
    # Validation images are either directly in that directory or in class directories.
    paths_by_stem = {path.stem: val_directory / path for path in list_files(val_directory, IMAGE_SUFFIXES)}
    for wordnet_id in {entry.stem.partition("_")[0] for entry in entries if entry.split == "train-semi"}:
        for path in (imagenet_root / "train" / wordnet_id).glob("*"):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                paths_by_stem[path.stem] = path
    missing_stems = [entry.stem for entry in entries if entry.stem not in paths_by_stem]
    if missing_stems:
        raise UserError(
            f"{imagenet_root}: lacks {len(missing_stems):,} images: {format_list(missing_stems)}. Expected "
            "ImageNet-1k, extracted into train/<WordNet id>/ and val/."
        )
    return [paths_by_stem[entry.stem] for entry in entries]


def _plan_image(source_path: Path, path: Path, outputs: OutputDirectory, *, is_link: bool) -> PreparationJob:
    """An image that exists stays a link or a copy."""
    if path.is_symlink() and not path.exists():  # its image has moved
        outputs.adopt([path], Origin("prepare imagenet_s"))
    if not (path.is_symlink() if path.exists() else is_link):
        return PreparationJob(path, [source_path], partial(_copy_file, source_path.read_bytes, source_path))
    target_path = source_path.absolute()
    return PreparationJob(path, [source_path], lambda link_path: link_path.symlink_to(target_path), [str(target_path)])


def _copy_file(read_contents: Callable[[], bytes], source_path: Path, path: Path) -> None:
    with wrap_read_errors(source_path, "a source file of ImageNet-S", zlib.error):
        contents = read_contents()
    path.write_bytes(contents)
