"""Recognition of dataset layouts from paths: which file is a cloud, where its labels are, and what it belongs to."""

import re
from pathlib import Path

from segwright.data.minkowski.nuscenes import find_nuscenes_scan, is_nuscenes_scan

POINTCEPT_COORDINATES = "coord.npy"
LABEL_FILE_SUFFIXES = (".label", ".labels")
LABEL_ARRAY_SUFFIXES = ("_label.npy", "_labels.npy")
LABEL_DIRECTORY = "labels"
_POINT_DIRECTORIES = ("points", "clouds", "velodyne", "lidar")  # beside `LABEL_DIRECTORY`
_LABEL_DIRECTORY_SUFFIXES = (*LABEL_FILE_SUFFIXES, ".npy", ".txt")
_SEMANTIC3D_NAME_PATTERN = re.compile(r".*_(intensity_rgb|rgb_intensity)(-reduced)?\.txt")
_S3DIS_AREA_PATTERN = re.compile(r"Area_[1-6]")


def is_scannet_mesh(path: Path) -> bool:
    """Return whether `path` is the benchmark's mesh of a scan in the raw ScanNet download."""
    return path.name.endswith("_vh_clean_2.ply")


def find_s3dis_annotations(path: Path) -> Path | None:
    """Return the directory with the labeled objects if `path` is the file of a room in the raw S3DIS download."""
    room = path.absolute().parent
    if path.suffix != ".txt" or not _S3DIS_AREA_PATTERN.fullmatch(room.parent.name):
        return None
    has_room_name = path.stem.replace("_", "") == room.name.replace("_", "")  # copyRoom_1 has copy_Room_1.txt
    return room / "Annotations" if has_room_name and (room / "Annotations").is_dir() else None


def is_pointcept_scene(path: Path) -> bool:
    """Return whether `path` is the coordinate array that represents one of Pointcept's scene directories."""
    return path.name == POINTCEPT_COORDINATES


def get_scene_path(path: Path) -> Path:
    """Return the path whose name identifies a sample: the directory of a Pointcept scene, and otherwise `path`."""
    return path.parent if is_pointcept_scene(path) else path


def is_kitti_scan(path: Path) -> bool:
    """Return whether `path` is `<sequence number>/velodyne/<frame number>.bin`."""
    is_in_sequence = path.parent.name == "velodyne" and path.parent.parent.name.isdecimal()
    return is_in_sequence and path.suffix.lower() == ".bin" and path.stem.isdecimal()


def has_semantic3d_name(path: Path) -> bool:
    """Return whether `path` is named like a scan of Semantic3D, such as `sg27_station1_intensity_rgb.txt`."""
    return _SEMANTIC3D_NAME_PATTERN.fullmatch(path.name) is not None


def get_sequence_name(path: Path) -> str | None:
    """Return the SemanticKITTI sequence or the nuScenes scene of the absolute `path`, or None if it is in neither."""
    if is_kitti_scan(path):
        return path.parent.parent.name
    scan = find_nuscenes_scan(path)
    return scan.scene_name if scan else None


def list_label_candidates(path: Path) -> list[Path]:
    """Return the paths at which a separate file with the labels of the cloud `path` may be, in order of precedence."""
    candidates = [path.with_suffix(suffix) for suffix in LABEL_FILE_SUFFIXES]
    candidates += [path.with_name(path.stem + suffix) for suffix in LABEL_ARRAY_SUFFIXES]
    if is_scannet_mesh(path):
        candidates.append(path.with_suffix(".labels.ply"))
    for directory in path.parents[:2]:  # points/a.npy, or points/train/a.npy
        if directory.name in _POINT_DIRECTORIES:
            label_path = directory.with_name(LABEL_DIRECTORY) / path.relative_to(directory)
            candidates += [label_path.with_suffix(suffix) for suffix in _LABEL_DIRECTORY_SUFFIXES]
    return candidates


def find_label_file(path: Path) -> Path | None:
    """Return the separate file with the labels of the cloud `path`, if there is one."""
    candidates = list_label_candidates(path.absolute())
    scan = find_nuscenes_scan(path.absolute())
    if scan:
        candidates.append(scan.label_path)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def get_binary_fields(path: Path) -> tuple[str, ...]:
    """Return the float32 fields that the name or location of a `.bin` file implies, or () if it implies none."""
    if is_nuscenes_scan(path):
        return ("x", "y", "z", "intensity", "ring")
    is_kitti_raw_scan = path.parent.parts[-2:] == ("velodyne_points", "data")
    if is_kitti_scan(path) or is_kitti_raw_scan:
        return ("x", "y", "z", "intensity")
    label_path = find_label_file(path)
    if label_path and label_path.suffix == ".label" and path.stat().st_size == 4 * label_path.stat().st_size:
        return ("x", "y", "z", "intensity")
    return ()
