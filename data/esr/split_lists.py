"""The lists of training, validation and test files, sampled as the upstream code samples them."""

import json
import os
import random
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from segwright.common.config import Config
from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.io import write_text
from segwright.common.logging import log
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.esr.splits import read_list_entries

NFS_TEST_SEQUENCES = (
    "airboard_2 airtable_5 basketball_3 billiard_11 book_2 bottle_6 bowling_3 bunny_2 car_7 car_rc_rotating "
    "car_white_7 cup_2 dollar_3 exit_2 iceskating_7 parkour person_scooter pingpong_3 shuffleboard_4 shuffletable_2 "
    "suv_4 walking_4"
)
LIST_FILES = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}
DRAWN_SPLITS_FILE = "drawn_splits.json"  # the `lists` settings and the lists, as `prepare` last computed them

type SplitLists = dict[str, list[Path]]  # by the keys of `LIST_FILES`


class SplitListConfig(Config):
    """The `lists` settings of `segwright prepare`."""

    portion: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The fraction of the files for training; the rest is for validation. NfS's published test sequences go to
    `test.txt` first."""
    num: PositiveInt | None = None
    """The number of training files, instead of `lists.portion`."""
    valid_num: PositiveInt | None = None
    """The number of validation files."""
    valid_from: Path | None = None
    """A directory of validation files, instead of the remaining files."""
    seed: int = 123
    """The seed of the draw."""


def sample_split_lists(
    contents: Mapping[Path, Hashable],
    config: SplitListConfig,
    explicit_splits: Mapping[str, list[Path]],
    previous_splits: Mapping[Path, str],
) -> SplitLists:
    """Return the files of each split.

    Args:
        contents: All files, each with a value that only its copies have too. Copies are sampled as one file.
        config: The sizes of the sampled splits, and the seed.
        explicit_splits: The files of "train", "val" or "test". The other splits are sampled.
        previous_splits: The split of each file that already has one, and keeps it.
    """

    def sample_paths(candidates: list[Path], count: int) -> list[Path]:
        if count > len(candidates):
            raise UserError(f"Cannot sample {count} of {len(candidates)} files. Lower lists.num or lists.valid_num.")
        return random.Random(config.seed).sample(sorted(candidates, key=str), max(count, 0))

    test_paths = explicit_splits.get("test", [])
    val_paths = explicit_splits.get("val", [])
    paths = explicit_splits.get("train") or sorted(set(contents) - {*test_paths, *val_paths})
    originals: dict[Hashable, Path] = {}
    precedence = ["test", "train", "val", None]  # of the previous splits of a file's copies
    for path in sorted(paths, key=lambda path: precedence.index(previous_splits.get(path))):
        originals.setdefault(contents[path], path)
    previous_lists: SplitLists = {name: [] for name in LIST_FILES}
    for path, name in previous_splits.items():
        is_sampled = originals.get(contents.get(path)) == path
        if is_sampled and not (name == "val" and (val_paths or config.valid_from)):
            previous_lists[name].append(path)
    candidates = sorted(set(originals.values()).difference(*previous_lists.values()))

    file_count = len(originals) - len(previous_lists["test"])
    train_fraction = 1 if val_paths else config.portion
    train_count = config.num or min(max(int(train_fraction * file_count), 1), file_count)
    missing_count = train_count - len(previous_lists["train"])
    train_paths = previous_lists["train"] + sample_paths(
        candidates, missing_count if config.num else min(missing_count, len(candidates))
    )

    if config.valid_from:
        val_paths = sorted(config.valid_from.absolute().glob("[!.]*.h5"))
    val_candidates = val_paths or sorted(set(candidates) - set(train_paths))
    if config.valid_num:
        val_paths = sample_paths(val_candidates, config.valid_num - len(previous_lists["val"]))
    elif config.num is None:
        val_paths = val_candidates

    lists = {
        "train": train_paths,
        "val": previous_lists["val"] + val_paths,
        "test": test_paths + previous_lists["test"],
    }
    split_names = {path: name for name, split_paths in lists.items() for path in split_paths}
    for path in paths:
        original = originals[contents[path]]
        if path != original and original in split_names:
            lists[split_names[original]].append(path)
    return lists


def format_split_list(paths: list[Path], directory: Path) -> str:
    """Return the text of a list in `directory`. Files inside it get relative paths, so that it can be moved."""
    entries = [os.path.relpath(path, directory) if path.is_relative_to(directory) else path for path in paths]
    return "".join(f"{entry}\n" for entry in entries)


def update_split_lists(
    outputs: OutputDirectory,
    origin: Origin,
    contents: Mapping[Path, Hashable],
    config: SplitListConfig,
    explicit_splits: Mapping[str, list[Path]],
) -> dict[str, int]:
    """Write the lists, in which files keep their split unless `config` has changed. A user's list is left as it is.

    For the arguments, see `sample_split_lists`.

    Returns:
        The length of each list that exists, by its file name.
    """
    directory = outputs.path.absolute()
    list_paths = {name: outputs.path / file_name for name, file_name in LIST_FILES.items()}
    user_names = [name for name, path in list_paths.items() if outputs.find_conflicts([path], origin)]
    settings = config.model_dump(mode="json")
    previous_splits = _read_drawn_splits(directory, settings)
    for name in user_names:
        previous_splits |= dict.fromkeys(_read_list(directory, name), name)
    lists = sample_split_lists(contents, config, explicit_splits, previous_splits)

    texts = {name: format_split_list(paths, directory) for name, paths in lists.items()}
    generated_names = [name for name in LIST_FILES if name not in user_names]
    with outputs.write(origin, [list_paths[name] for name in generated_names]) as staging:
        for name in generated_names:
            if lists[name]:
                write_text(staging.get_path(list_paths[name]), texts[name])
        record = {"settings": settings} | {name: text.splitlines() for name, text in texts.items()}
        write_text(staging.get_path(outputs.path / DRAWN_SPLITS_FILE), json.dumps(record, indent=1))
    for name in user_names:
        listed_paths = _read_list(directory, name)
        if unlisted_paths := sorted(set(lists[name]).difference(listed_paths, previous_splits)):
            log.warning(
                f"{list_paths[name]} was edited, and is kept. Add its new files: {format_list(unlisted_paths)}."
            )
        lists[name] = listed_paths
    return {LIST_FILES[name]: len(paths) for name, paths in lists.items() if paths}


def _read_drawn_splits(directory: Path, settings: dict[str, object]) -> dict[Path, str]:
    """Return the split of each file in the last call, unless that had other `settings`."""
    path = directory / DRAWN_SPLITS_FILE
    if not path.exists():  # format version 1 has only the lists
        return {file: name for name in LIST_FILES for file in _read_list(directory, name)}
    with wrap_read_errors(path, "the splits that were drawn", KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["settings"] != settings:
            log.warning("the lists.* settings have changed, so the splits are drawn again.")
            return {}
        return {directory / entry: name for name in LIST_FILES for entry in record[name]}


def _read_list(directory: Path, name: str) -> list[Path]:
    path = directory / LIST_FILES[name]
    return read_list_entries(path) if path.is_file() else []
