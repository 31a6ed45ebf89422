"""One split of a custom rig as a BEVCar dataset."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, format_list, report_data_error
from segwright.common.logging import log
from segwright.data.bevcar.boxes import VEHICLE_CLASS, get_category_class
from segwright.data.bevcar.calibration import LABELS_DIRECTORY
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.conventions import Conventions
from segwright.data.bevcar.dataset import BevBatch, BevDataset
from segwright.data.bevcar.preprocess import ModelInputSpec, merge_rig_sweeps, preprocess_cameras
from segwright.data.bevcar.rig.layout import find_scenes
from segwright.data.bevcar.rig.scene import (
    BOXES_DIRECTORY,
    IGNORE_MASK,
    IGNORE_VEHICLE_MASK,
    RigScene,
    compute_mask_coordinates,
)
from segwright.data.bevcar.rig.splits import RigFrame
from segwright.data.bevcar.transforms import ResizeCrop, compute_grid_rotation
from segwright.data.splits import Subset

NO_REFERENCE_CAMERA = -1


class RigDataset(BevDataset):
    """One split of a rig. With `require_labels=False`, `classes` has only those with labels for every frame."""

    def __init__(
        self, config: DataConfig, subset: Subset[RigFrame], spec: ModelInputSpec, *, require_labels: bool = True
    ) -> None:
        super().__init__(config, spec)
        assert config.root is not None
        self.root = config.root.expanduser()
        if config.cameras or config.calibration != Conventions():
            raise UserError(
                f"{self.root}: is a rig, and data.cameras and data.calibration.* apply only to tables. Write the same "
                "keys in its calibration file instead."
            )
        scenes = find_scenes(config.root)
        frames = subset.samples
        self.split = subset.description
        self.overlap = subset.overlap
        calibration = frames[0].scene.calibration
        self.cameras = list(calibration.cameras)
        self.grid_origin = f"the camera {calibration.reference}" if calibration.reference else "the vehicle"
        if self.uses_radar and spec.radar_fields == "all":
            raise UserError(f"{self.root}: model.radar_fields=all needs nuScenes radar files, which a rig lacks.")
        if self.uses_radar and not calibration.radars:
            log.warning(f"{self.root}: has no radar, so the model's radar input is empty.")

        self.box_classes = self._find_box_classes(scenes, require_labels)
        self.classes = [name for name in spec.classes if require_labels or not self._find_missing_labels(frames, name)]
        self._frames = self._select_complete_frames(frames)
        for scene, _ in self._frames:
            if self.classes and scene.classes and scene.calibration.label_reach is None:
                raise UserError(
                    f"{scene.directory}: its calibration lacks label_reach, the distance in meters from a mask's "
                    "center to its edge."
                )
        self.skipped_count = len(frames) - len(self._frames)
        self.scene_frame_ids = [(frame.scene.name, frame.name) for frame in self._frames]
        self.names = [f"{scene_name}/{frame_name}" for scene_name, frame_name in self.scene_frame_ids]
        self.condition_indices = np.zeros(len(self._frames), int)

    def select_reference_camera(self, rng: np.random.Generator | None) -> int:
        """The grid only rotates toward this camera: its origin and tilt do not change."""
        return NO_REFERENCE_CAMERA if rng is None else int(rng.integers(NO_REFERENCE_CAMERA, len(self.cameras)))

    def load_transformed_sample(
        self,
        index: int,
        reference_index: int,
        resize_crops: Sequence[ResizeCrop],
        rng: np.random.Generator | None = None,
    ) -> BevBatch:
        frame = self._frames[index]
        scene = frame.scene
        calibration = scene.calibration
        ego_from_cam = scene.get_ego_from_cam(frame.name)
        rotation = np.eye(4)
        if reference_index != NO_REFERENCE_CAMERA:
            rotation = compute_grid_rotation(calibration.ego_from_ref, ego_from_cam[reference_index])
        ref_from_ego = np.linalg.inv(calibration.ego_from_ref @ rotation)
        camera_frames = (scene.load_camera_frame(camera_name, frame.name) for camera_name in calibration.cameras)
        inputs = preprocess_cameras(camera_frames, ref_from_ego @ ego_from_cam, self.config.image_size, resize_crops)

        coordinates = compute_mask_coordinates(self.grid, rotation, calibration.label_reach or self.grid.reach)
        labeled = ~scene.load_mask(IGNORE_MASK, frame.name, coordinates)
        if calibration.label_reach:
            labeled &= (np.abs(coordinates) < 1).all(-1)
        valid = ~scene.load_mask(IGNORE_VEHICLE_MASK, frame.name, coordinates)
        masks = {name: scene.load_mask(name, frame.name, coordinates) for name in self.classes}
        if scene.has_boxes(frame.name):
            boxes = scene.load_boxes(frame.name)
            box_classes = [*self.spec.classes, IGNORE_MASK, IGNORE_VEHICLE_MASK]
            box_masks = boxes.rasterize_classes(ref_from_ego, self.grid, self.config.categories, box_classes)
            masks = {name: mask | box_masks.get(name, False) for name, mask in masks.items()}
            labeled &= ~box_masks.get(IGNORE_MASK, np.False_)
            valid &= ~box_masks.get(IGNORE_VEHICLE_MASK, np.False_)
        labels = np.array(list(masks.values()), bool).reshape(-1, *labeled.shape)
        inputs |= self._load_radar_inputs(index, ref_from_ego, rng)
        return self._create_sample(index, inputs, labels, valid, labeled)

    def load_radar_points(self, index: int) -> np.ndarray:
        scene, frame_index = self._frames[index]
        return merge_rig_sweeps(scene.calibration, scene.load_radar_sweeps(frame_index, self.config.sweeps))

    def get_source_files(self, index: int) -> list[Path]:
        scene, frame_index = self._frames[index]
        return scene.get_source_files(frame_index, self.config.sweeps)

    def get_ego_from_ref(self, index: int) -> np.ndarray:
        return self._frames[index].scene.calibration.ego_from_ref

    def describe_protocol(self) -> dict[str, str]:
        scenes = {frame.scene for frame in self._frames}
        radar_description = "the rig has no radar"
        if any(scene.calibration.radars for scene in scenes):
            radar_description = f"{self.config.sweeps} radar sweeps where there are poses"
        return {
            "data": f"own rig, split {self.split}: {len(self.names)} samples from {len(scenes)} scenes",
            "radar": radar_description,
        }

    def _find_box_classes(self, scenes: list[RigScene], require_labels: bool) -> list[str]:
        """Return the classes that a box file labels, also in a frame that has no box of them."""
        classes = self.spec.classes
        categories = sorted(set().union(*(scene.box_categories for scene in scenes)))
        category_classes = {name: get_category_class(name, self.config.categories, classes) for name in categories}
        mapped_classes = set(category_classes.values()).intersection(classes)
        mask_classes = {name for scene in scenes for name in scene.classes}
        expected_classes = {VEHICLE_CLASS, *self.config.categories} - mask_classes
        box_classes = [name for name in classes if name in expected_classes | mapped_classes]
        known_classes = (*classes, IGNORE_MASK, IGNORE_VEHICLE_MASK)
        unmapped_categories = [name for name in categories if category_classes[name] not in known_classes]
        empty_classes = [name for name in classes if name not in (*mapped_classes, *mask_classes)]
        # A rare class may be absent. For vehicles, or for all classes, other names are the likelier cause.
        if unmapped_categories and empty_classes and (VEHICLE_CLASS in empty_classes or not mapped_classes):
            if not require_labels:
                return sorted(mapped_classes)
            raise UserError(
                f"{self.root}: no box maps to the class {empty_classes[-1]}, and it has no masks. The other boxes are "
                f"{format_list(unmapped_categories, 20)}. List the class's as data.categories.{empty_classes[-1]}=A,B."
            )
        return box_classes if any(scene.has_boxes(frame) for scene in scenes for frame in scene.frames) else []

    def _find_missing_labels(self, frames: list[RigFrame], class_name: str) -> dict[Path, RigFrame]:
        """Like `_find_missing_files`, for the frames that have neither a mask of the class nor boxes that label it."""
        missing_files: dict[Path, RigFrame] = {}
        for scene, scene_frames in groupby(frames, key=lambda frame: frame.scene):
            uses_boxes = class_name in self.box_classes
            unlabeled_frames = [frame for frame in scene_frames if not (uses_boxes and scene.has_boxes(frame.name))]
            expects_boxes = uses_boxes and class_name not in scene.classes
            subdirectory = BOXES_DIRECTORY if expects_boxes else f"{LABELS_DIRECTORY}/{class_name}"
            missing_files |= _find_missing_files(unlabeled_frames, [subdirectory])
        return missing_files

    def _select_complete_frames(self, frames: list[RigFrame]) -> list[RigFrame]:
        """Return the frames that have all their files. Report an error unless `only_complete` is set."""
        missing_files = _find_missing_files(frames, list(self.cameras))
        for name in self.classes:
            missing_files |= self._find_missing_labels(frames, name)
        if self.uses_radar:
            for scene, scene_frames in groupby(frames, key=lambda frame: frame.scene):
                missing_files |= _find_missing_files(scene_frames, list(scene.calibration.radars))
        if not missing_files:
            return frames

        incomplete_frames = set(missing_files.values())
        complete_frames = [frame for frame in frames if frame not in incomplete_frames]
        first_path = next(iter(missing_files))
        summary = f"{first_path}.*: no such file. {len(incomplete_frames):,} of {len(frames):,} frames lack a file."
        if self.config.only_complete and complete_frames:
            log.warning(f"{summary} Using the others.")
        else:
            remedy = "Add the files, or set data.only_complete=true." if complete_frames else "Add the files."
            report_data_error(f"{summary} {remedy}", (f"{path}.*: no such file." for path in missing_files))
        return complete_frames


def _find_missing_files(frames: Iterable[RigFrame], subdirectories: list[str]) -> dict[Path, RigFrame]:
    """Map the path of each missing file, without a suffix, to its frame."""
    missing_files = {}
    for frame in frames:
        for subdirectory in subdirectories:
            if frame.name not in frame.scene.files.get(subdirectory, ()):
                missing_files[frame.scene.directory / subdirectory / frame.name] = frame
    return missing_files
