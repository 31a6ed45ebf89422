"""The frames of a rig as a `SplitSource`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import format_list, report_data_error
from segwright.data.bevcar.calibration import LABELS_DIRECTORY
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.rig.layout import find_scenes
from segwright.data.bevcar.rig.scene import IGNORE_MASK, IGNORE_VEHICLE_MASK, RigScene
from segwright.data.io.masks import read_binary_mask
from segwright.data.listing import read_lines
from segwright.data.splits import SplitSource, Subset, get_split_aliases
from segwright.data.splits.hashes import hash_images


class RigFrame(NamedTuple):
    scene: RigScene
    frame_index: int

    @property
    def name(self) -> str:
        return self.scene.frames[self.frame_index]


class RigSource(SplitSource[RigFrame]):
    sample_noun = "frames"

    def __init__(self, config: DataConfig) -> None:
        assert config.root is not None
        self.root = config.root.expanduser().absolute()
        self._scenes = find_scenes(self.root)
        calibrations = {scene.calibration_path: scene.calibration for scene in self._scenes}.values()
        self.decoder_settings = str([camera.value_range for entry in calibrations for camera in entry.cameras.values()])
        # A recipe may name splits of nuScenes, which a rig does not have.
        if self.find_split(config.train_split):
            self.train_name = config.train_split
        if self.find_split(config.val_split):
            self.val_name = config.val_split
        self.is_benchmark = self.train_name == self.val_name  # the user has asked to validate on the training split

    def list_samples(self) -> Subset[RigFrame]:
        return _create_subset("all", self._scenes)

    def find_split(self, name: str) -> Subset[RigFrame] | None:
        scenes = self._scenes if name == "all" else _find_explicit_split(self.root, self._scenes, name)
        return _create_subset(name, scenes) if scenes else None

    def get_name(self, sample: RigFrame) -> str:
        return sample.name if sample.scene.directory == self.root else f"{sample.scene.name}/{sample.name}"

    def get_group(self, sample: RigFrame) -> str:
        return sample.scene.name

    def get_files(self, sample: RigFrame) -> list[Path]:
        return [files[sample.name] for files in sample.scene.files.values() if sample.name in files]

    def list_checked_files(self, samples: Sequence[RigFrame]) -> list[Path]:
        paths = super().list_checked_files(samples)
        for scene in dict.fromkeys(sample.scene for sample in samples):
            paths += filter(Path.is_file, [scene.calibration_path, *scene.pose_paths])
        return paths

    def compute_hash(self, sample: RigFrame) -> int:
        scene = sample.scene
        camera_names = [name for name in scene.calibration.cameras if sample.name in scene.files[name]]
        return hash_images(np.asarray(scene.read_camera_image(name, sample.name)) for name in camera_names)

    def read_classes(self, sample: RigFrame) -> list[str]:
        scene = sample.scene
        classes = list(scene.load_boxes(sample.name).categories) if scene.has_boxes(sample.name) else []
        for class_name in set(scene.classes) - {IGNORE_MASK, IGNORE_VEHICLE_MASK}:
            path = scene.files[f"{LABELS_DIRECTORY}/{class_name}"].get(sample.name)
            if path and read_binary_mask(path).any():
                classes.append(class_name)
        return sorted(set(classes))

    def get_version1_keys(self, sample: RigFrame) -> list[str]:
        return [sample.scene.name, f"{sample.scene.name}/{sample.name}"]


def _create_subset(description: str, scenes: list[RigScene]) -> Subset[RigFrame]:
    return Subset(description, [RigFrame(scene, index) for scene in scenes for index in range(len(scene.frames))])


def _find_explicit_split(root: Path, scenes: list[RigScene], split: str) -> list[RigScene] | None:
    """Return the scenes in the split's list file or directory, or None if it has neither."""
    scene_names = {scene.name for scene in scenes}
    for alias in get_split_aliases(split):
        list_path = root / f"{alias}.txt"
        if list_path.is_file():
            names = [line.replace("\\", "/").strip("/") for line in read_lines(list_path, "a list of scenes")]
            unknown_names = [name for name in names if name not in scene_names]
            if unknown_names:
                report_data_error(f"{list_path}: there is no scene {format_list(unknown_names)}.")
            return [scene for scene in scenes if scene.name in names]
        split_scenes = [scene for scene in scenes if scene.directory.is_relative_to(root / alias)]
        if split_scenes:
            return split_scenes
    return None
