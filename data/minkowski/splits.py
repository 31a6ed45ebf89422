"""Point cloud files as a `SplitSource`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, product
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, format_list, report_data_error
from segwright.common.fingerprint import compute_file_fingerprint
from segwright.common.training_record import Boundary
from segwright.data.listing import read_lines
from segwright.data.minkowski.benchmarks import (
    PTV3_S3DIS,
    S3DIS,
    SCANNET,
    SCANNET_SCAN_PATTERN,
    SYNTHIA,
    get_official_splits,
    get_synthia_pose_path,
    is_synthia_frame,
)
from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.content_hash import hash_cloud
from segwright.data.minkowski.layouts import (
    find_label_file,
    find_s3dis_annotations,
    get_scene_path,
    get_sequence_name,
    is_kitti_scan,
    is_pointcept_scene,
)
from segwright.data.minkowski.listing import list_cloud_files
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.chunks import read_chunked_cloud
from segwright.data.minkowski.readers.las import LAS_SUFFIXES
from segwright.data.minkowski.strip import select_strip
from segwright.data.splits import (
    SplitContext,
    SplitSource,
    Subset,
    get_split_aliases,
    resolve_splits,
    select_evaluation_subset,
)

_FRAME_STEM_PATTERN = re.compile(r"(frame[-_]?)?\d[\d._-]*", re.IGNORECASE)
_SUFFIXES_AFTER_VERSION1 = (".pcd", ".e57", ".bin")


@dataclass(frozen=True)
class Split:
    description: str
    root: Path
    files: list[Path]  # relative to `root`
    strip: Boundary | None = None  # the held-out strip of a single file
    is_held_out: bool = False  # with `strip`, whether to use the points inside it or those outside
    overlap: Mapping[str, str] = field(default_factory=dict)  # see `Subset.overlap`

    def get_sliding_windows(self, frame_count: int, gap: int) -> list[list[Path]]:
        """Return every run of consecutive files of one directory that spans `frame_count` frames `gap` apart."""
        window_length = (frame_count - 1) * gap + 1
        windows = []
        for files in self.get_sequences():
            windows += [files[start : start + window_length] for start in range(len(files) - window_length + 1)]
        if not windows:
            raise UserError(
                f"{self.root}: no directory of {self.description} has the {window_length} files of one 4D sample. "
                f"Lower data.frames={frame_count} or data.gap={gap}."
            )
        return windows

    def get_disjoint_windows(self, frame_count: int, gap: int) -> list[list[Path]]:
        """Return samples that contain each file exactly once. Those at the end of a sequence have fewer frames."""
        windows = []
        for files, offset in product(self.get_sequences(), range(gap)):
            frames = files[offset::gap]
            windows += [frames[start : start + frame_count] for start in range(0, len(frames), frame_count)]
        return sorted(windows)

    def get_sequences(self) -> list[list[Path]]:
        """Return the files of each directory, sorted by the numbers in their names: frame 9 precedes frame 10."""
        sorted_files = sorted(self.files, key=_get_frame_sort_key)
        return [list(files) for _, files in groupby(sorted_files, lambda path: path.parent)]


def _get_frame_sort_key(path: Path) -> tuple[Path, list[int], str]:
    return path.parent, [int(digits) for digits in re.findall(r"\d+", path.stem)], path.name


class CloudSource(SplitSource[Path]):
    """A sample is a file, relative to `directory`."""

    sample_noun = "files"

    def __init__(self, config: DataConfig, is_4d: bool) -> None:
        if config.root is None:
            raise UserError("This recipe needs --data: a labelled point cloud, or a directory of them.")
        self.root = config.root.expanduser().absolute()
        if not self.root.exists():
            raise UserError(f"{self.root}: no such file or directory. Expected point clouds there.")
        self.directory = self.root.parent if self.root.is_file() else self.root
        self.train_name = config.train_split
        self.val_name = config.val_split or "val"
        self.decoder_settings = str(config.model_dump(include={"label_field", "columns", "colour_bits"}))
        self.can_divide_group = not is_4d  # a 4D sample would span the held-out block
        self._config = config
        self._is_4d = is_4d
        self._files = [Path(self.root.name)] if self.root.is_file() else list_cloud_files(self.root)
        if not self._files:
            raise UserError(
                f"{self.root}: has no clouds. Expected a point cloud file, a directory of them, a directory or a list "
                "for each split, or the output of `segwright prepare minkowski`."
            )
        self._split_files: dict[str, list[Path] | None] = {}
        # Users give their own files names such as scene0001_00, so those alone do not make a benchmark.
        has_benchmark_settings = any(
            (config.classes, config.voxel) == (benchmark.classes, benchmark.voxel)
            for benchmark in (SCANNET, S3DIS, SYNTHIA, PTV3_S3DIS)
        )
        self.is_benchmark = all(
            get_official_splits(path) and (has_benchmark_settings or get_sequence_name(path))
            for path in (self.directory / file for file in self._files)
        )

    def list_samples(self) -> Subset[Path]:
        return Subset(self.root.name if self.root.is_file() else "all", self._files)

    def find_split(self, name: str) -> Subset[Path] | None:
        if self.root.is_file() or name == "all":
            return None
        if name not in self._split_files:
            self._split_files[name] = _select_split_files(self.root, self._files, name)
        files = self._split_files[name]
        return Subset(name, files) if files else None

    def get_name(self, sample: Path) -> str:
        return sample.as_posix()

    def get_stem(self, sample: Path) -> str:
        scene_path = get_scene_path(sample)
        return (sample.with_suffix("") if scene_path == sample else scene_path).as_posix()

    def get_files(self, sample: Path) -> list[Path]:
        path = self.directory / sample
        if is_pointcept_scene(path):
            return sorted(path.parent.glob("*.npy"))
        if annotations := find_s3dis_annotations(path):
            return sorted(annotations.glob("[!.]*.txt"))
        return list(filter(None, [path, find_label_file(path)]))

    def list_checked_files(self, samples: Sequence[Path]) -> list[Path]:
        paths = super().list_checked_files(samples)
        scans = [self.directory / sample for sample in samples if self._is_4d]  # only 4D reads poses
        paths += [get_synthia_pose_path(path) for path in scans if is_synthia_frame(path)]
        for sequence in sorted({path.parents[1] for path in scans if is_kitti_scan(path)}):
            paths += [sequence / "poses.txt", sequence / "calib.txt"]
        return paths

    def get_group(self, sample: Path) -> str | None:
        """Return the lidar sequence, the directory of frames, or the room of a ScanNet scan."""
        if sequence_name := get_sequence_name(self.directory / sample):
            return sequence_name
        if self._is_4d or sample.parent in self._frame_directories:
            return sample.parent.as_posix()
        scan_match = SCANNET_SCAN_PATTERN.fullmatch(get_scene_path(sample).stem)
        return f"scene{scan_match['scene']}" if scan_match else None

    def compute_hash(self, sample: Path) -> int:
        path = self.directory / sample
        if find_s3dis_annotations(path):  # the room's own file is not read, and one of them is corrupt
            return hash_cloud(read_chunked_cloud(path, self._config, with_labels=True))
        with suppress(UserError):  # invalid colors are no error for a model that uses none
            return hash_cloud(read_chunked_cloud(path, self._config, with_labels=False))
        return hash_cloud(read_chunked_cloud(path, self._config, with_labels=False, with_colors=False))

    def read_classes(self, sample: Path) -> list[int]:
        return sorted(label for label in self._read_labeled_cloud(sample).count_labels() if label >= 0)

    def select_boundary(self, sample: Path) -> Boundary | None:
        return None if self._is_4d else self._select_strip(sample, self._read_labeled_cloud(sample).sample)

    def select_version1_boundary(self, sample: Path) -> Boundary:
        """Release 0.1.0 stored no bounds, and selected the strip from all points rather than from a uniform sample."""
        cloud = read_cloud(self.directory / sample, self._config, with_labels=True, with_colors=False)
        return self._select_strip(sample, cloud)

    def describe_part(self, sample: Path, *, is_held_out: bool) -> str:
        return f"the held-out strip of {sample}" if is_held_out else f"{sample} without its held-out strip"

    def has_version1_format(self, sample: Path) -> bool:
        return sample.suffix.lower() not in _SUFFIXES_AFTER_VERSION1

    def get_version1_keys(self, sample: Path) -> list[str]:
        return [compute_file_fingerprint(self.directory / sample)]

    def get_default_subset(self) -> Subset[Path]:
        return self.find_split(self.train_name) or self.list_samples()

    def create_split(self, subset: Subset[Path]) -> Split:
        """Return `subset` in the form that the data sets take."""
        return Split(
            subset.description, self.directory, subset.samples, subset.boundary, subset.is_held_out, subset.overlap
        )

    @cached_property
    def _frame_directories(self) -> set[Path]:
        """The subdirectories whose files are named only by frame numbers or timestamps."""
        other_directories = {file.parent for file in self._files if not _FRAME_STEM_PATTERN.fullmatch(file.stem)}
        return {file.parent for file in self._files} - other_directories - {Path()}

    def _select_strip(self, sample: Path, cloud: PointCloud) -> Boundary:
        config = self._config
        is_asprs = sample.suffix.lower() in LAS_SUFFIXES and not config.label_field  # its class 0 is "never classified"
        labels = [label for label in np.unique(cloud.labels).tolist() if label >= (1 if is_asprs else 0)]
        classes = config.classes or {label: str(label) for label in labels if label not in config.ignore}
        return select_strip(cloud, classes, config.val_share, config.up_axis)

    def _read_labeled_cloud(self, sample: Path) -> ChunkedCloud:
        return read_chunked_cloud(self.directory / sample, self._config, with_labels=True, with_colors=False)


def resolve_training_splits(
    config: DataConfig, is_4d: bool, context: SplitContext | None = None
) -> tuple[Split, Split]:
    """Return the training and validation splits of a new run. See `resolve_splits`."""
    source = CloudSource(config, is_4d)
    splits = resolve_splits(source, config, context)
    return source.create_split(splits.train), source.create_split(splits.val)


def resolve_evaluation_split(config: DataConfig, name: str | None, context: SplitContext | None = None) -> Split:
    """Return the split to score. See `select_evaluation_subset`."""
    source = CloudSource(config, is_4d=False)  # frames matter only to a draw
    return source.create_split(select_evaluation_subset(source, name, context))


def _select_split_files(root: Path, files: list[Path], name: str) -> list[Path] | None:
    """Select by a list file, else by a benchmark's official split, else by a subdirectory; None if there is none."""
    for alias in get_split_aliases(name):
        for list_path in (root / f"{alias}.txt", root / f"scannetv2_{alias}.txt", root / alias):
            if list_path.is_file() and list_path.suffix.lower() == ".txt":
                return _read_split_list(list_path, files)
    official_splits = {file: get_official_splits(root / file) for file in files}
    if any(official_splits.values()):
        unknown_files = [file for file, splits in official_splits.items() if splits is None]
        if unknown_files:
            raise UserError(
                f"{root}: contains a benchmark's files and others: {format_list(unknown_files, 3)}. "
                "Move the others, or add split lists."
            )
        return [file for file, splits in official_splits.items() if splits and name in splits]
    directory = next((alias for alias in get_split_aliases(name) if (root / alias).is_dir()), None)
    return None if directory is None else [file for file in files if file.is_relative_to(directory)]


def _read_split_list(list_path: Path, files: list[Path]) -> list[Path]:
    """Return the listed files. A line starts with a file's path, name or stem, or contains a ScanNet scan id."""
    files_by_name: dict[str, list[Path]] = {}
    for file in files:
        scene_path = get_scene_path(file)
        scan_match = SCANNET_SCAN_PATTERN.fullmatch(scene_path.stem)
        stem = scan_match["scan_id"] if scan_match else scene_path.stem
        paths = (file, file.with_suffix(""), scene_path)
        for name in {*(path.as_posix() for path in paths), scene_path.name, stem}:
            files_by_name.setdefault(name, []).append(file)
    selected_files = set()
    for line in read_lines(list_path, "a list of point clouds"):
        if line.startswith("#"):
            continue
        entry = line.replace("\\", "/").removeprefix("./")
        names = [entry, entry.split()[0], *(match["scan_id"] for match in SCANNET_SCAN_PATTERN.finditer(entry))]
        matches = next((files_by_name[name] for name in names if name in files_by_name), [])
        if len(matches) != 1:
            report_data_error(
                f"{list_path}: the line `{line}` matches {len(matches)} files, expected 1. Give the relative path."
            )
        selected_files.update(matches)
    return sorted(selected_files)
