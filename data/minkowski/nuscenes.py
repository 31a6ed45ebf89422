"""The scene and the lidarseg file of a nuScenes lidar scan (Caesar et al., 2020), which only the JSON tables give."""

import json
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from segwright.common.errors import wrap_read_errors
from segwright.common.fingerprint import compute_modification_stamp

_SCAN_SUFFIX = ".pcd.bin"
_TABLE_NAMES = ("scene.json", "sample.json", "sample_data.json")
_VERSIONS = ("trainval", "mini", "test")  # in order of precedence: the scenes of mini are also in trainval
_index_lock = threading.Lock()  # sample_data.json has over 1 GB, so concurrent threads must not each parse it


class NuScenesScan(NamedTuple):
    version: str  # "trainval", "mini" or "test"
    scene_name: str
    label_path: Path  # may not exist, since lidarseg is a separate download


def is_nuscenes_scan(path: Path) -> bool:
    """Return whether `path` is named like a lidar scan of nuScenes."""
    return path.name.endswith(_SCAN_SUFFIX)


def get_nuscenes_root(path: Path) -> Path | None:
    """Return the directory above `samples/` if `path` is the lidar scan of a keyframe, and otherwise None."""
    is_keyframe = is_nuscenes_scan(path) and path.parent.parts[-2:] == ("samples", "LIDAR_TOP")
    return path.parents[2] if is_keyframe else None


def find_nuscenes_scan(path: Path) -> NuScenesScan | None:
    """Return what the tables say about the absolute `path`, or None unless it is a keyframe that they list."""
    root = get_nuscenes_root(path)
    if root is None:
        return None
    for version in _VERSIONS:
        table_paths = [root / f"v1.0-{version}" / name for name in _TABLE_NAMES]
        if table_paths[0].is_file():
            with _index_lock:
                scans = _index_scans(root, version, compute_modification_stamp(table_paths))
            if path.name in scans:
                return scans[path.name]
    return None


@lru_cache(maxsize=len(_VERSIONS))
def _index_scans(root: Path, version: str, _modification_stamp: str) -> dict[str, NuScenesScan]:
    """Return the lidar keyframes of one table version by file name."""
    directory = root / f"v1.0-{version}"
    with wrap_read_errors(directory, "nuScenes' tables", KeyError, TypeError):
        scenes, samples, readings = (_read_rows(directory / name) for name in _TABLE_NAMES)
        scene_names = {scene["token"]: scene["name"] for scene in scenes}
        scene_tokens = {sample["token"]: sample["scene_token"] for sample in samples}
        scans = {}
        for reading in readings:
            scene_name = scene_names[scene_tokens[reading["sample_token"]]]
            label_path = root / "lidarseg" / directory.name / f"{reading['token']}_lidarseg.bin"
            scans[Path(reading["filename"]).name] = NuScenesScan(version, scene_name, label_path)
        return scans


def _read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a table. Readings other than lidar keyframes are dropped while parsing, to save memory."""

    def filter_row(row: dict[str, Any]) -> dict[str, Any] | None:
        is_other_reading = "filename" in row and not (row["is_key_frame"] and row["filename"].endswith(_SCAN_SUFFIX))
        return None if is_other_reading else row

    with wrap_read_errors(path, "a nuScenes table", KeyError), path.open(encoding="utf-8-sig") as file:
        return [row for row in json.load(file, object_hook=filter_row) if row is not None]
