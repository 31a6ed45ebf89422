"""The names of splits, and what a sample's name says about its split and its sequence."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

SPLIT_NAMES = {
    "train": ("train-semi", "train", "training", "trainval"),
    "val": ("validation", "val", "valid"),
    "test": ("test", "testing"),
}
MIN_SEQUENCE_LENGTH = 5  # fewer names with one prefix are views of one item, such as scan7_0 and scan7_1
MIN_TIMESTAMP_LENGTH = 9  # characters
_CANONICAL_NAMES = {alias: split for split, aliases in SPLIT_NAMES.items() for alias in aliases}
_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")


class NameKeys(NamedTuple):
    sequence: str  # the directory and the name prefix
    item: str  # equal for names that must be in one split


def get_split_aliases(split: str) -> list[str]:
    """Return the names that the directory or the list file of `split` may have, in order of preference."""
    aliases = []
    for name in SPLIT_NAMES.get(split, (split,)):
        aliases += [name, name.capitalize(), name.upper()]
    return aliases


def get_canonical_name(split: str) -> str:
    """Return "train", "val" or "test" for one of their aliases in any case, and otherwise `split`."""
    return _CANONICAL_NAMES.get(split.lower(), split)


def find_directory_split(sample_name: str) -> str | None:
    """Return "train", "val" or "test" for the outermost directory of `sample_name` that has such a name, or None."""
    directories = sample_name.lower().split("/")[:-1]
    return next((_CANONICAL_NAMES[name] for name in directories if name in _CANONICAL_NAMES), None)


def parse_name_keys(stems: Sequence[str]) -> list[NameKeys]:
    """Return the keys of each of `stems`, which are relative paths without a suffix.

    The sequence is the longest text before a number that enough names share: `clip3_` for clip3_0017, and `frame_` for
    frame_0017_cam2.
    """
    prefixes_by_stem = {stem: _list_prefixes(stem) for stem in stems}
    counts = Counter(prefix for prefixes in prefixes_by_stem.values() for prefix in prefixes)
    keys = []
    for stem in stems:
        prefixes = prefixes_by_stem[stem]
        min_count = min(MIN_SEQUENCE_LENGTH, counts[prefixes[0]])
        sequence_index = max(index for index, prefix in enumerate(prefixes) if counts[prefix] >= min_count)
        keys.append(NameKeys(prefixes[sequence_index], [*prefixes, stem][sequence_index + 1]))
    return keys


def _list_prefixes(stem: str) -> list[str]:
    """Return the text before each number of the file name, up to the first timestamp; or `stem` if it has none."""
    prefixes = []
    for match in _NUMBER_PATTERN.finditer(stem, stem.rfind("/") + 1):
        prefixes.append(stem[: match.start()])
        if len(match[0]) >= MIN_TIMESTAMP_LENGTH:
            break
    return prefixes or [stem]
