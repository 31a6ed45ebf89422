"""Discovery of the scenes and classes in a rig directory."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from segwright.common.errors import UserError, report_data_error
from segwright.data.bevcar.boxes import get_category_class
from segwright.data.bevcar.calibration import (
    CALIBRATION_FILE_NAMES,
    LABELS_DIRECTORY,
    find_calibration_file,
    read_calibration,
)
from segwright.data.bevcar.rig.scene import BOXES_DIRECTORY, IGNORE_MASK, IGNORE_VEHICLE_MASK, RigScene
from segwright.data.listing import get_natural_sort_key, list_data_directories
from segwright.data.splits import SPLIT_NAMES, get_split_aliases

MAX_SCENE_DEPTH = 6  # directory levels below the root


def is_rig_directory(root: Path | None) -> bool:
    """Return whether `root` has no nuScenes tables, and a calibration in it, in a scene, or up to two levels above."""
    if root is None:
        return False
    root = root.expanduser().absolute()
    if not root.is_dir() or any(root.glob("v1.0-*")):
        return False
    candidates = [root, *root.parents[:2], *root.glob("*/")]
    for split in (*SPLIT_NAMES, "all"):
        for alias in get_split_aliases(split):
            candidates.extend((root / alias).glob("*/"))
            candidates.extend(root.glob(f"*/{alias}/*/"))
    return any(map(find_calibration_file, candidates))


def find_scenes(root: Path) -> list[RigScene]:
    """Return the directories that contain camera directories. Each uses the nearest calibration at or above it."""
    root = root.expanduser().absolute()
    read_cached_calibration = cache(read_calibration)
    errors: list[UserError] = []

    def search_directory(directory: Path, inherited_path: Path | None, max_depth: int) -> list[RigScene]:
        calibration_path = find_calibration_file(directory) or inherited_path
        if calibration_path:
            try:
                calibration = read_cached_calibration(calibration_path)
                if any((directory / camera_name).is_dir() for camera_name in calibration.cameras):
                    name = root.name if directory == root else directory.relative_to(root).as_posix()
                    return [RigScene(directory, name, calibration, calibration_path)]
            except UserError as error:
                errors.append(error)
        nested_scenes = []
        if max_depth > 0:
            for subdirectory in sorted(
                list_data_directories(directory), key=lambda path: get_natural_sort_key(path.name)
            ):
                nested_scenes.extend(search_directory(subdirectory, calibration_path, max_depth - 1))
        return nested_scenes

    parent_calibration_path = next(filter(None, map(find_calibration_file, root.parents[:2])), None)
    scenes = [scene for scene in search_directory(root, parent_calibration_path, MAX_SCENE_DEPTH) if scene.frames]
    messages = list(dict.fromkeys(map(str, errors)))
    if messages:
        report_data_error(messages[0], messages)
        if not scenes:
            raise errors[0]
    if not scenes:
        raise UserError(
            f"{root}: has no scene. A scene is a directory with an image directory for each camera of "
            f"{CALIBRATION_FILE_NAMES[0]}."
        )
    for scene in scenes:
        if list(scene.calibration.cameras) != list(scenes[0].calibration.cameras):
            raise UserError(
                f"{scene.directory}: has other cameras than {scenes[0].name}. "
                "All scenes need the same cameras in the same order."
            )
    return scenes


def find_class_names(
    root: Path, categories: Mapping[str, Sequence[str]], *, require_labels: bool = True
) -> tuple[str, ...]:
    """Return the classes of the masks, and of the boxes under `data.categories`, sorted with `vehicle` last."""
    class_names: set[str] = set()
    box_categories: set[str] = set()
    for scene in find_scenes(root):
        class_names.update(scene.classes)
        box_categories.update(scene.box_categories)
    class_names |= {get_category_class(name, categories, class_names) for name in box_categories}
    class_names -= {IGNORE_MASK, IGNORE_VEHICLE_MASK}
    if require_labels and not class_names:
        raise UserError(
            f"{root}: has no labels to train on. Add {LABELS_DIRECTORY}/CLASS/FRAME.png or {BOXES_DIRECTORY}/FRAME.csv "
            "to each scene."
        )
    return tuple(sorted(class_names, key=lambda name: (name == "vehicle", name)))
