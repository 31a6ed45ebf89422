"""The sensor channels of nuScenes, and the locations of the files in a data set with its schema."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from segwright.common.errors import UserError, format_list, format_suggestion, wrap_read_errors
from segwright.data.bevcar.nuscenes.splits import SPLIT_VERSIONS
from segwright.data.bevcar.ros.files import list_bag_paths
from segwright.data.io.images import IMAGE_SUFFIXES
from segwright.data.listing import get_natural_sort_key

CAMERAS = ("CAM_FRONT_LEFT", "CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_BACK_LEFT", "CAM_BACK", "CAM_BACK_RIGHT")
RADARS = ("RADAR_BACK_RIGHT", "RADAR_BACK_LEFT", "RADAR_FRONT", "RADAR_FRONT_LEFT", "RADAR_FRONT_RIGHT")
LIDAR = "LIDAR_TOP"  # only its ego pose is used: labels are rasterized at its timestamp
CHANNELS = (*CAMERAS, *RADARS, LIDAR)
T4_TABLE_DIRECTORY = "annotation"
MAX_TABLE_DEPTH = 3  # as in T4's DATASET/VERSION/annotation


class TableLocation(NamedTuple):
    """Where the tables of a data set are."""

    root: Path  # the sensor files' names in the index are relative to it
    directories: list[Path]  # more than one for T4, which has a set of tables for each scene
    version: str | None  # "trainval", "mini" or "test" if the directory has one of nuScenes' names

    @property
    def table_path(self) -> Path:
        """The table directory, or a pattern for all of them, for messages."""
        return self.directories[0] if len(self.directories) == 1 else self.root / "**" / T4_TABLE_DIRECTORY


def find_tables(root: Path, split: str, version: str | None) -> TableLocation:
    """Return the tables that contain `split`.

    The search includes the subdirectories of `root`, since archives are often extracted one level down.
    """
    if split not in SPLIT_VERSIONS:
        raise UserError(f"There is no split {split}. {format_suggestion(split, SPLIT_VERSIONS)}")
    official_versions = SPLIT_VERSIONS["all"]
    if version in official_versions and version not in SPLIT_VERSIONS[split]:
        raise UserError(f"The tables of data.version={version} have no split {split}. Change the split or the version.")
    if not root.is_dir():
        raise UserError(describe_unrecognized_data(root))
    root = root.absolute()
    candidates = [version.removeprefix("v1.0-")] if version else SPLIT_VERSIONS[split]
    for candidate in (name for name in candidates if name in official_versions):
        for pattern in (f"v1.0-{candidate}/scene.json", f"*/v1.0-{candidate}/scene.json"):
            matches = [path.parent for path in sorted(root.glob(pattern))]
            if len(matches) > 1:
                raise UserError(f"{root}: contains both {matches[0]} and {matches[1]}. Specify the parent of one.")
            if matches:
                return TableLocation(matches[0].parent, matches, candidate)
        if root.name == f"v1.0-{candidate}" and (root / "scene.json").exists():
            return TableLocation(root.parent, [root], candidate)

    all_directories = list_table_directories(root)
    if not all_directories:
        raise UserError(describe_unrecognized_data(root))
    official_names = [f"v1.0-{name}" for name in official_versions]
    directories = [path for path in all_directories if path.name not in official_names and version in (None, path.name)]
    if not directories:
        names = format_list(sorted({path.name for path in all_directories}))
        subject = f"data.version={version}" if version else f"the split {split}"
        raise UserError(f"{root}: has no tables for {subject}, only {names}. Extract them here, or choose others.")
    if len(directories) > 1 and all(path.name == T4_TABLE_DIRECTORY for path in directories):
        return TableLocation(root, _select_latest_versions(directories), None)
    directories = [path for path in directories if "test" not in path.name] or directories
    if len(directories) > 1:
        raise UserError(f"{root}: has the tables {format_list(directories)}. Specify one, or its name as data.version.")
    return TableLocation(directories[0].parent, directories, None)


def list_table_directories(root: Path) -> list[Path]:
    """Return the directories with tables at or below `root`, in natural order."""

    def search_directory(directory: Path, max_depth: int) -> list[Path]:
        if (directory / "scene.json").is_file() and (directory / "sample.json").is_file():
            return [directory]
        children = (
            sorted(directory.glob("[!.]*/"), key=lambda path: get_natural_sort_key(path.name)) if max_depth else []
        )
        child_tables = [path for child in children for path in search_directory(child, 0)]
        return child_tables or [path for child in children for path in search_directory(child, max_depth - 1)]

    return search_directory(root, MAX_TABLE_DEPTH)


def _select_latest_versions(directories: list[Path]) -> list[Path]:
    """Of T4's DATASET/VERSION/annotation with the same scenes, keep the highest VERSION."""
    latest = {}
    for directory in directories:
        scene_names: object = directory
        if directory.parent.name.isdigit():
            with wrap_read_errors(directory / "scene.json", "a nuScenes table", KeyError, TypeError):
                scene_names = tuple(row["name"] for row in json.loads((directory / "scene.json").read_bytes()))
        latest[directory.parent.parent, scene_names] = directory
    return list(latest.values())


def describe_unrecognized_data(root: Path) -> str:
    """Return the error message for a path that has neither tables nor a rig's calibration."""
    if not root.exists():
        return f"{root}: no such directory."
    supported = "BEVCar reads a directory with tables in nuScenes' schema, or a rig directory (see docs/rig.md)."
    if list_bag_paths(root):
        return f"{root}: is a ROS bag, or has some. Run `segwright prepare bevcar {root} rig`, and specify rig instead."
    if root.is_file():
        return f"{root}: is a file. {supported}"
    if any(next(root.glob(pattern), None) for pattern in ("samples/CAM_*", "*/samples/CAM_*", "v1.0-*", "*/v1.0-*")):
        return f"{root}: has no v1.0-*/scene.json. Extract the nuScenes metadata here."
    if calibration_path := next(root.glob("*/*/calibration.*"), None):
        return f"{root}: has its scenes one level down. Specify {calibration_path.parents[1]}."
    for depth in range(1, 5):
        if any(path.suffix.lower() in IMAGE_SUFFIXES for path in root.glob("[!.]*/" * depth + "[!.]*.*")):
            return f"{root}: has images, but no calibration.yaml. Add that file to use it as a rig (see docs/rig.md)."
    return f"{root}: has neither a calibration.yaml nor tables such as scene.json. {supported}"


def get_file_prefixes(location: TableLocation, directory: Path) -> tuple[str, str]:
    """Return a prefix of the file names in the tables of `directory`, and its replacement relative to the root."""
    if directory.parent != location.root:
        return "", f"{directory.parent.relative_to(location.root).as_posix()}/"
    # Lyft's download from Kaggle has train_data/ and train_images/, and its tables refer to images/.
    image_directory = f"{directory.name.removesuffix('_data')}_images"
    if directory.name.endswith("_data") and (location.root / image_directory).is_dir():
        return "images/", f"{image_directory}/"
    return "", ""


def find_map_file(root: Path, location: str) -> Path:
    """Return the map expansion file of `location`. `root` is the parent of the table directory."""
    for base_directory in (root, root.absolute().parent):
        for subdirectory in ("maps/expansion", "maps", "expansion"):
            path = base_directory / subdirectory / f"{location}.json"
            if path.is_file():
                return path
    raise UserError(
        f"{root / 'maps/expansion' / location}.json: no such file. The map expansion (v1.3) is a separate "
        f"download from nuscenes.org; extract it into {root / 'maps'}. Only model.task=object needs no map."
    )


def find_missing_files(root: Path, relative_paths: list[bytes]) -> list[bool]:
    """Return whether each file is missing.

    Each directory is listed once, because a million `stat` calls are slow on network storage.
    """
    missing_paths = set(relative_paths)
    for relative_directory in {path.rpartition(b"/")[0] for path in relative_paths}:
        directory = root / relative_directory.decode()
        if directory.is_dir():
            with wrap_read_errors(directory, "a directory of sensor files"):
                file_names = os.listdir(bytes(directory))  # noqa: PTH208
            prefix = relative_directory + b"/" if relative_directory else b""
            missing_paths.difference_update([prefix + name for name in file_names])
    if not missing_paths:
        return [False] * len(relative_paths)
    return [path in missing_paths for path in relative_paths]
