"""The class lists and conventions of ImageNet-S (Gao et al., 2022). WordNet ids and class names are ImageNet's."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

SUBSETS = (50, 300, 919)  # each is named after its number of foreground classes
BENCHMARK_IGNORE_VALUE = 1000


@cache
def read_subset_classes(subset: int) -> dict[str, str]:
    """Return the class name of each WordNet id, in the order of the class ids from 1 up.

    A name that occurs more than once has its WordNet id appended.
    """
    with Path(__file__).with_name("classes.tsv").open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t")
        names = {row["wnid"]: row["name"] for row in rows if row[f"id_{subset}"]}
    name_counts = Counter(names.values())
    return {
        wordnet_id: name if name_counts[name] == 1 else f"{name} ({wordnet_id})" for wordnet_id, name in names.items()
    }


def get_subset_class_names(subset: int) -> tuple[str, ...]:
    """Return the class names by id, starting with the background class."""
    return ("other", *read_subset_classes(subset).values())


def detect_subset(image_paths: Iterable[Path]) -> int | None:
    """Return the subset that the images belong to, or None.

    A subset matches if its WordNet ids equal the names of the images' directories, or if it includes those names and
    the images are under `ImageNetS<subset>/<split>/`.
    """
    directories = {path.parent for path in image_paths}
    wordnet_ids = {directory.name for directory in directories}
    root_names = {directory.absolute().parent.parent.name for directory in directories}
    for subset in SUBSETS:
        subset_ids = read_subset_classes(subset).keys()
        if wordnet_ids == subset_ids or (wordnet_ids <= subset_ids and root_names == {f"ImageNetS{subset}"}):
            return subset
    return None


def is_benchmark_image(path: Path) -> bool:
    """Return whether the directory of `path` is named after a WordNet id, as in ImageNet-S."""
    return re.fullmatch(r"n\d{8}", path.parent.name) is not None
