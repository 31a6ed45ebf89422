"""Find the files of an input directory that look like data, so that none is dropped silently."""

from collections.abc import Collection, Sequence
from pathlib import Path

from segwright.common.errors import group_messages, report_data_error
from segwright.data.listing import list_files
from segwright.data.partial_inputs import accept_partial_inputs

# The suffixes in which people store each type of data. A task's readers decide which of them are supported.
VIDEO_FORMATS = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".ogv"}
)
_ROBOT_LOG_FORMATS = frozenset({".bag", ".mcap", ".db3"})
IMAGE_FORMATS = VIDEO_FORMATS | {
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpe", ".mpo", ".exr", ".hdr", ".tga", ".psd", ".pbm", ".pnm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".dcm", ".nii", ".svs", ".czi", ".nd2"),
}
CLOUD_FORMATS = _ROBOT_LOG_FORMATS | {
    *(".pcd", ".e57", ".bin", ".ptx", ".xyzrgb", ".xyzn", ".xyzi", ".obj", ".off", ".stl", ".glb", ".vtk", ".drc"),
    *(".rcp", ".rcs", ".fls", ".zfs", ".rxp", ".zlas", ".bpf", ".pcap", ".lvx", ".lvx2", ".h5", ".hdf5", ".parquet"),
}
EVENT_FORMATS = _ROBOT_LOG_FORMATS | {".aedat3", ".bin", ".bs2", ".evt", ".hdf", ".mat", ".parquet"}
RGBD_FORMATS = _ROBOT_LOG_FORMATS | VIDEO_FORMATS | {".sens", ".svo", ".svo2", ".oni", ".klg", ".r3d"}

_COMPRESSION_SUFFIXES = frozenset({".gz", ".bz2", ".xz", ".zst", ".zip"})
# Tables that accompany point clouds and event recordings, and may also have rows of numbers
_SIDECAR_NAMES = frozenset(
    f"{stem}{suffix}"
    for stem in ("calib", "classes", "imu", "metadata", "poses", "times", "timestamps")
    for suffix in (".txt", ".csv", ".tsv")
)


def list_data_files(directory: Path, supported_suffixes: Collection[str], data_suffixes: Collection[str]) -> list[Path]:
    """Return `list_files(directory, supported_suffixes)`, after `report_data_error` for data in any other format.

    A file is not reported if it has been converted: a supported file, or a directory of them, has its stem.

    Args:
        directory: The directory to search.
        supported_suffixes: Those of the task's readers.
        data_suffixes: Those that mark a file as the task's type of data, also below a compression suffix.
    """
    known_suffixes = {*supported_suffixes, *data_suffixes}
    paths = _remove_sidecar_files(list_files(directory, known_suffixes | _COMPRESSION_SUFFIXES))
    supported_paths = [path for path in paths if path.suffix.lower() in supported_suffixes]
    if len(supported_paths) == len(paths):
        return paths
    supported_stems = {path.with_suffix("") for path in supported_paths} | {path.parent for path in supported_paths}
    unsupported_paths = []
    for path in paths:
        uncompressed_path = path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path
        is_data = uncompressed_path.suffix.lower() in known_suffixes
        if is_data and uncompressed_path.with_suffix("") not in supported_stems:
            unsupported_paths.append(directory / path)
    report_unsupported_files(unsupported_paths, f"one of {', '.join(sorted(supported_suffixes))}")
    return supported_paths


def _remove_sidecar_files(paths: list[Path]) -> list[Path]:
    """Beside imu.txt, groundtruth.txt has the camera's poses. Elsewhere it may be a labeled point cloud."""
    pose_paths = {path.with_name("groundtruth.txt") for path in paths if path.name == "imu.txt"}
    return [path for path in paths if path.name.lower() not in _SIDECAR_NAMES and path not in pose_paths]


def report_unsupported_files(paths: Sequence[Path], supported_formats: str) -> None:
    """Call `report_data_error` if there are any `paths`. `supported_formats` completes "Convert it to"."""
    messages = [
        f"{path}: unsupported format {path.suffix}. Convert it to {supported_formats}, or move it away."
        for path in paths
    ]
    if messages and not accept_partial_inputs(paths, "skipped as unsupported"):
        report_data_error("\n  ".join(group_messages(messages)), messages)
