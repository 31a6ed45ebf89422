"""The published classes, their colors, and their names in Matterport3D and Replica."""

from pathlib import Path
from typing import NamedTuple

from segwright.common.errors import UserError
from segwright.data.io import class_list


class ClassInfo(NamedTuple):
    color: tuple[int, int, int]
    replica_names: tuple[str, ...] = ()


# The keys are the category names of Matterport3D's mpcat40.
PUBLISHED_CLASSES = {
    "void": ClassInfo((0, 0, 0)),
    "shelving": ClassInfo((106, 137, 204), ("shelf",)),
    "chest_of_drawers": ClassInfo((230, 126, 34), ("rack",)),
    "bed": ClassInfo((7, 153, 146), ("bed", "comforter")),
    "cushion": ClassInfo((248, 194, 145), ("cushion", "pillow")),
    "fireplace": ClassInfo((76, 209, 55)),
    "sofa": ClassInfo((255, 168, 1), ("sofa",)),
    "table": ClassInfo((184, 233, 148), ("table", "desk")),
    "chair": ClassInfo((39, 174, 96), ("chair",)),
    "cabinet": ClassInfo((229, 80, 57), ("cabinet", "base-cabinet", "wall-cabinet")),
    "plant": ClassInfo((30, 55, 153), ("indoor-plant", "plant-stand")),
    "counter": ClassInfo((24, 220, 255), ("countertop",)),
    "sink": ClassInfo((234, 32, 39), ("sink",)),
}
# The published evaluation on Replica ignores one class and excludes one scene.
REPLICA_IGNORED_CLASS = "fireplace"
REPLICA_EXCLUDED_FLOOR = "room_2"


def read_class_names(root: Path) -> list[str]:
    """Return the names in `root/classes.txt`, background first, or the published classes if the file is missing."""
    path = class_list.find_class_file(root)
    if path is None:
        return list(PUBLISHED_CLASSES)
    class_names = list(class_list.read_class_names(path))
    unique_count = len(set(class_names))
    if unique_count != len(class_names) or not 2 <= unique_count <= 255:
        raise UserError(
            f"{path}: expected 2 to 255 different class names, got {len(class_names)} lines with {unique_count} "
            "different names. Write one name on each line, with the background first."
        )
    return class_names
