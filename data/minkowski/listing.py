"""Selection of the files under a directory that are point clouds, as opposed to their labels, poses and lists."""

from pathlib import Path

from segwright.common.errors import group_messages, report_data_error
from segwright.data.minkowski.layouts import (
    LABEL_ARRAY_SUFFIXES,
    LABEL_DIRECTORY,
    find_s3dis_annotations,
    get_binary_fields,
    is_kitti_scan,
    is_pointcept_scene,
    is_scannet_mesh,
    list_label_candidates,
)
from segwright.data.minkowski.nuscenes import get_nuscenes_root
from segwright.data.minkowski.readers import READERS
from segwright.data.minkowski.readers.text import is_text_cloud
from segwright.data.partial_inputs import accept_partial_inputs
from segwright.data.splits import SPLIT_NAMES, get_split_aliases
from segwright.data.unsupported_files import CLOUD_FORMATS, list_data_files

_SPLIT_LIST_NAMES = {
    f"{prefix}{alias}.txt"
    for split in SPLIT_NAMES
    for alias in get_split_aliases(split)
    for prefix in ("", "scannetv2_")
}
_SCANNET_LABEL_TABLE = "scannetv2-labels.combined.tsv"
_NUSCENES_DIRECTORIES = ("samples", "sweeps", "lidarseg", "panoptic")


def list_cloud_files(directory: Path) -> list[Path]:
    """Return one file for each point cloud under `directory`, as a relative path.

    If other formats are present, a .txt file may be a list, a pose or a note, so its first lines are checked.
    """
    root = directory.absolute()
    paths = [
        root / file
        for file in list_data_files(directory, READERS, CLOUD_FORMATS)
        if (file.name not in _SPLIT_LIST_NAMES or is_text_cloud(root / file))
        and not file.name.endswith(".labels.ply")
        and "CameraParams" not in file.parts
    ]
    paths = _remove_companion_files(paths)
    if not all(path.suffix.lower() == ".txt" for path in paths):
        paths = [path for path in paths if path.suffix.lower() != ".txt" or is_text_cloud(path)]
    return [path.relative_to(root) for path in _remove_unknown_binary_files(paths)]


def _remove_companion_files(paths: list[Path]) -> list[Path]:
    """Return `paths` without the labels, attributes, poses and other sensors' data of the clouds among them."""
    excluded_paths: set[Path] = set()  # files and directories
    pointcept_directories = {path.parent for path in paths if is_pointcept_scene(path)}
    for sequence in {path.parents[1] for path in paths if is_kitti_scan(path)}:
        excluded_paths.add(sequence / "voxels")
        excluded_paths.add(sequence.parent.parent / "poses" / f"{sequence.name}.txt")
    for nuscenes_root in set(filter(None, map(get_nuscenes_root, paths))):
        excluded_paths.update(nuscenes_root / name for name in _NUSCENES_DIRECTORIES)
    for mesh_path in filter(is_scannet_mesh, paths):
        excluded_paths.add(mesh_path.with_name(mesh_path.name.replace("_vh_clean_2", "_vh_clean")))  # before decimation
        excluded_paths.update(directory / _SCANNET_LABEL_TABLE for directory in mesh_path.parents[:3])
    for annotations in filter(None, map(find_s3dis_annotations, paths)):
        area = annotations.parents[1]
        excluded_paths.update([annotations, area / f"{area.name}_alignmentAngle.txt", area.with_name("ReadMe.txt")])
    if any(LABEL_DIRECTORY in path.parts or path.name.endswith(LABEL_ARRAY_SUFFIXES) for path in paths):
        excluded_paths.update(candidate for path in paths for candidate in list_label_candidates(path))

    def is_cloud(path: Path) -> bool:
        if path.suffix == ".npy" and path.parent in pointcept_directories:
            return is_pointcept_scene(path)
        if not excluded_paths or get_nuscenes_root(path):
            return True
        return excluded_paths.isdisjoint([path, *path.parents[:3]])

    return list(filter(is_cloud, paths))


def _remove_unknown_binary_files(paths: list[Path]) -> list[Path]:
    """Many programs write .bin files, so one without a known layout is a cloud only if no other format is present."""
    if all(path.suffix.lower() == ".bin" for path in paths):
        return paths
    unknown_paths = [path for path in paths if path.suffix.lower() == ".bin" and not get_binary_fields(path)]
    cloud_stems = {path.with_suffix("") for path in paths if path.suffix.lower() != ".bin"}
    reported_paths = [path for path in unknown_paths if path.with_suffix("") not in cloud_stems]
    messages = [
        f"{path}: the layout of this .bin file is unknown. Move it away; if it is a point cloud, to a directory "
        "without other formats, and name its fields in data.columns."
        for path in reported_paths
    ]
    if messages and not accept_partial_inputs(reported_paths, "skipped as unsupported"):
        report_data_error("\n  ".join(group_messages(messages)), messages)
    return sorted(set(paths) - set(unknown_paths))
