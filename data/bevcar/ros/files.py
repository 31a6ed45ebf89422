"""Find the bags at or below a path, by file names alone."""

from pathlib import Path

from segwright.data.listing import get_natural_sort_key, list_data_directories

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
METADATA_FILE_NAME = "metadata.yaml"
MAX_BAG_DEPTH = 3  # directory levels below the root


def list_bag_paths(path: Path, max_depth: int = MAX_BAG_DEPTH) -> list[Path]:
    """Return bag files and ROS 2 bag directories, in natural order. A directory's own files are not listed."""
    if not path.is_dir():
        return [path] if _is_bag_file(path) else []
    entries = list(path.glob("[!.]*"))
    has_storage_file = any(entry.name.removesuffix(".zstd").endswith((".mcap", ".db3")) for entry in entries)
    if has_storage_file and (path / METADATA_FILE_NAME).is_file():
        return [path]
    paths = list(filter(_is_bag_file, entries))
    if max_depth > 0:
        for directory in list_data_directories(path):
            paths += list_bag_paths(directory, max_depth - 1)
    return sorted(paths, key=lambda entry: get_natural_sort_key(str(entry)))


def _is_bag_file(path: Path) -> bool:
    return path.suffix in BAG_SUFFIXES and path.is_file()
