"""Recordings as a `SplitSource`: those of a list, those of a directory, or the two ends of a single one."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError, format_list, report_data_error, skip_on_data_error
from segwright.common.fingerprint import compute_file_fingerprint
from segwright.common.training_record import Boundary
from segwright.data.esr.config import DataConfig
from segwright.data.esr.downsample import ensure_low_resolution_copy
from segwright.data.esr.levels import FORMAT_NAME, has_levels
from segwright.data.esr.streams import READABLE_SUFFIXES, StreamConfig, open_recording
from segwright.data.esr.streams.hdf5 import find_level_factors
from segwright.data.esr.streams.text import is_text_recording
from segwright.data.esr.windows import WindowedRecording
from segwright.data.io.hdf5 import read_hdf5
from segwright.data.listing import read_lines
from segwright.data.splits import (
    SplitSource,
    Subset,
    get_split_aliases,
)
from segwright.data.splits.hashes import hash_arrays
from segwright.data.splits.names import get_canonical_name
from segwright.data.unsupported_files import EVENT_FORMATS, list_data_files

HASHED_EVENT_COUNT = 2**20  # from the start of a recording, so that a copy with another end is recognized too
MIN_DIVIDED_WINDOW_COUNT = 20  # of a recording that is divided, so that its last fifth has two steps
_START_OF_RECORDING: Boundary = {"input": 0, "target": 0, "input_pixels": 1, "target_pixels": 1}


class Split(NamedTuple):
    """The files of one split."""

    label: str
    paths: list[Path]
    boundary: Boundary | None = None  # set if the split is one end of a single file
    is_held_out: bool = False  # whether that is the end after `boundary`
    overlap: Mapping[str, str] = {}  # see `Subset.overlap`

    def open_recordings(
        self, config: DataConfig, stream_config: StreamConfig, cache_directory: Path
    ) -> list[WindowedRecording]:
        """Return the windows of each file. A file without levels gets a downsampled copy in `cache_directory`."""
        common_directory = os.path.commonpath([path.parent for path in self.paths])
        recordings = []
        for path in self.paths:
            with skip_on_data_error():
                levels_path = ensure_low_resolution_copy(path, cache_directory, config.scale, stream_config)
                file_config = config if levels_path == path else config.apply_overrides({"level": None, "truth": True})
                if self.boundary is not None:  # the limit on windows must not move the boundary between the segments
                    file_config = file_config.apply_overrides({"most_windows": None})
                name = path.relative_to(common_directory).as_posix()
                min_window_count = 0 if self.boundary is None else MIN_DIVIDED_WINDOW_COUNT
                recording = WindowedRecording(levels_path, name, file_config, min_window_count)
                recordings.append(recording)
                if self.boundary is not None and len(recording):
                    self._keep_segment(recording, self.boundary, config)
        return recordings

    def _keep_segment(self, recording: WindowedRecording, boundary: Boundary, config: DataConfig) -> None:
        boundary = boundary or _compute_boundary(recording, config.val_share)  # format version 1 stores none
        # At another level or scale, event counts are proportional to the pixel count.
        input_start = boundary["input"] * math.prod(recording.input_level.size) / boundary["input_pixels"]
        target_start = boundary["target"] * math.prod(recording.output_size) / boundary["target_pixels"]
        if self.is_held_out:
            recording.keep_windows(recording.input_ranges[:, 0] >= input_start)
        else:
            input_ends_before = recording.input_ranges[:, 1] <= input_start
            recording.keep_windows(input_ends_before & (recording.target_ranges[:, 1] <= target_start))
        recording.keep_windows(np.arange(len(recording))[: config.most_windows])


def list_recordings(directory: Path) -> list[Path]:
    """Return the recordings at any depth, relative to `directory`. Text files without numeric rows are skipped."""
    paths = list_data_files(directory, READABLE_SUFFIXES, EVENT_FORMATS)
    return [path for path in paths if not _is_text_file(path) or is_text_recording(directory / path)]


def resolve_recording_paths(source: Path) -> list[Path]:
    """Return the absolute paths of the recordings in `source`: a recording, a directory or a list file.

    The entries of a list are relative to its directory, or else to the working directory.
    """
    source = Path(os.path.abspath(source.expanduser()))  # noqa: PTH100 (`resolve` follows links)
    if not source.exists():
        raise UserError(f"{source}: no such file or directory. Check the path.")
    if source.is_dir():
        paths = [source / path for path in list_recordings(source)]
    elif _is_text_file(source) and not is_text_recording(source):
        paths = _read_list_file(source)
    else:
        paths = [source]
    if not paths:
        raise UserError(f"{source}: contains no recording. Expected files that end in {', '.join(READABLE_SUFFIXES)}.")
    return paths


class RecordingSource(SplitSource[Path]):
    """A sample is the absolute path of a recording. `cache_directory` receives downsampled copies."""

    sample_noun = "recordings"

    def __init__(self, config: DataConfig, stream_config: StreamConfig, cache_directory: Path) -> None:
        if config.root is None:
            raise UserError("Name the data with --data: a recording, a directory or a list of files.")
        self.root = Path(os.path.abspath(config.root.expanduser()))  # noqa: PTH100 (`resolve` follows links)
        self.val_name = "data.val_root" if config.val_root else "val"
        self.decoder_settings = str(stream_config)
        self._config = config
        self._stream_config = stream_config
        self._cache_directory = cache_directory
        self._paths_by_source: dict[Path, list[Path]] = {}
        self._name_directory = self.root
        if not self.root.is_dir():
            self._name_directory = Path(os.path.commonpath([path.parent for path in self._list_paths(self.root)]))

    def list_samples(self) -> Subset[Path]:
        return Subset("all", self._list_paths(self.root))

    def find_split(self, name: str) -> Subset[Path] | None:
        if name == "train" and self.root.is_file() and self._list_paths(self.root) != [self.root]:
            return Subset(name, self._list_paths(self.root))  # a list file specifies the training files itself
        name = get_canonical_name(name)
        source = self._config.val_root if name == "data.val_root" else find_explicit_split(self.root, name)
        if source is None or name == "all":
            return None
        paths = self._list_paths(source)
        if self.root.is_dir() and not find_explicit_split(self.root, "train"):
            # Training gets the remaining files, so a file that is named through a link needs its path in `root`.
            listed_paths = set(self._list_paths(self.root))
            targets = {path.resolve(): path for path in self._list_paths(self.root)}
            paths = [path if path in listed_paths else targets.get(path.resolve(), path) for path in paths]
        return Subset("val" if name == "data.val_root" else name, paths)

    def get_name(self, sample: Path) -> str:
        return os.path.relpath(sample, self._name_directory)

    def get_stem(self, sample: Path) -> str:
        return self.get_name(sample).removesuffix(sample.suffix)

    def get_group(self, sample: Path) -> str:
        return self.get_stem(sample)

    def get_files(self, sample: Path) -> list[Path]:
        return [sample]

    def compute_hash(self, sample: Path) -> int:
        return hash_recording(sample, self._stream_config)

    def select_boundary(self, sample: Path) -> Boundary:
        config = self._config.apply_overrides({"most_windows": None})
        split = Split("", [sample], _START_OF_RECORDING, is_held_out=True)
        recordings = split.open_recordings(config, self._stream_config, self._cache_directory)
        return _compute_boundary(recordings[0], config.val_share) if recordings and len(recordings[0]) else {}

    def get_default_subset(self) -> Subset[Path]:
        return self.find_split("test") or self.list_samples()

    def get_version1_keys(self, sample: Path) -> list[str]:
        return [compute_file_fingerprint(sample)]

    def select_version1_boundary(self, sample: Path) -> Boundary:
        return {}

    def describe_part(self, sample: Path, *, is_held_out: bool) -> str:
        return f"the {'end' if is_held_out else 'start'} of {sample.name}"

    def _list_paths(self, source: Path) -> list[Path]:
        if source not in self._paths_by_source:
            self._paths_by_source[source] = resolve_recording_paths(source)
        return self._paths_by_source[source]


def hash_recording(path: Path, config: StreamConfig) -> int:
    """Return the hash of the first events at the finest level, which a prepared copy has too.

    Times are left out, since formats differ in their unit and origin.
    """
    if has_levels(path):
        with read_hdf5(path, FORMAT_NAME) as file:
            factors = find_level_factors(file)
            level = file[f"{min(factors, key=factors.__getitem__)}_events"]
            x, y, polarities = (level[name][:HASHED_EVENT_COUNT] for name in ("xs", "ys", "ps"))
            columns = np.column_stack([x, y, polarities > 0])
        return hash_arrays([columns.astype("<i2")])
    chunks = []
    event_count = 0
    for events in open_recording(path, config).iterate_chunks():
        chunks.append(np.column_stack([events.x, events.y, events.p]).astype("<i2"))
        event_count += len(events.x)
        if event_count >= HASHED_EVENT_COUNT:
            break
    return hash_arrays([np.concatenate(chunks)[:HASHED_EVENT_COUNT]] if chunks else [])


def find_explicit_split(root: Path, split_name: str) -> Path | None:
    """Return the list file or subdirectory of `root` that defines a split, or None."""
    for alias in get_split_aliases(split_name):
        for suffix in (".txt", ""):
            path = root.expanduser() / f"{alias}{suffix}"
            if path.exists():
                return path
    return None


def create_split(subset: Subset[Path]) -> Split:
    """Return `subset` in the form that opens its recordings."""
    return Split(subset.description, subset.samples, subset.boundary, subset.is_held_out, subset.overlap)


def _compute_boundary(recording: WindowedRecording, fraction: float) -> Boundary:
    """Return the event indices at which the last `fraction` of the windows starts, and the levels' pixel counts."""
    index = min(round((1 - fraction) * len(recording)), len(recording) - 1)
    return {
        "input": int(recording.input_ranges[index, 0]),
        "target": int(recording.target_ranges[index, 0]),
        "input_pixels": math.prod(recording.input_level.size),
        "target_pixels": math.prod(recording.output_size),
    }


def read_list_entries(list_path: Path) -> list[Path]:
    """Return the absolute paths in a list file, whether or not they exist."""
    paths = []
    for line in read_lines(list_path, "a list of files"):
        if not line.startswith("#"):
            entry = Path(line.strip('"').replace("\\", "/")).expanduser()
            paths.append((list_path.parent / entry if (list_path.parent / entry).exists() else entry).absolute())
    return paths


def _read_list_file(list_path: Path) -> list[Path]:
    paths = read_list_entries(list_path)
    if missing_paths := [path for path in paths if not path.is_file()]:
        messages = (f"{list_path}: lists {path}, which does not exist." for path in missing_paths)
        report_data_error(f"{list_path}: lists files that do not exist: {format_list(missing_paths)}.", messages)
    return [path for path in paths if path.is_file()]


def _is_text_file(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".csv", ".tsv")
