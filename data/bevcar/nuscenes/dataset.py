"""One split of nuScenes, or of another data set in its schema, as a BEVCar dataset."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from segwright.common.errors import UserError, format_list, report_data_error
from segwright.common.logging import log
from segwright.common.pose_conventions import METERS_PER_UNIT
from segwright.data.bevcar.boxes import VEHICLE_CLASS, get_category_class, rasterize_boxes
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.conventions import TABLE_STYLE
from segwright.data.bevcar.dataset import BevBatch, BevDataset
from segwright.data.bevcar.lenses import FisheyeLens, describe_fisheye_evidence
from segwright.data.bevcar.nuscenes.index import TableIndex, open_table_index
from segwright.data.bevcar.nuscenes.labels import VectorMap
from segwright.data.bevcar.nuscenes.layout import CAMERAS, TableLocation, find_map_file, find_missing_files, find_tables
from segwright.data.bevcar.nuscenes.radar import load_merged_sweeps
from segwright.data.bevcar.nuscenes.sensors import TableSensors, compute_grid_frame
from segwright.data.bevcar.nuscenes.splits import CONDITIONS
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.preprocess import CameraFrame, ModelInputSpec, preprocess_cameras
from segwright.data.bevcar.transforms import ResizeCrop
from segwright.data.io.images import read_image
from segwright.data.nuscenes_splits import get_official_scenes

MAX_CHECKED_BOXES = 10_000


class NuScenesDataset(BevDataset):
    """One split of a set of tables.

    `classes` has only those with labels if `require_labels` is false. Tables with other scenes than nuScenes' have only
    the split "all", and without a map expansion they lack the map classes.
    """

    conditions = CONDITIONS
    grid_origin = "the front camera"

    def __init__(self, config: DataConfig, split: str, spec: ModelInputSpec, *, require_labels: bool = True) -> None:
        super().__init__(config, spec)
        if config.root is None:
            raise UserError("This recipe needs data. Add --data with the directory of nuScenes or of your own rig.")
        self.split = split
        self._decoded_sizes: dict[str, tuple[int, int]] = {}  # by path, of the images that `iterate_images` has read
        self.location = find_tables(config.root.expanduser(), split, config.version)
        self.root = self.location.root
        self.version = self.location.version
        self.index = open_table_index(self.location)
        is_official = _find_official_scenes(self.location, self.index)
        self.has_official_splits = bool(is_official.any())
        if self.has_official_splits and not is_official.all() and split != "all":
            other_names = format_list(self.index.scenes["name"][~is_official].tolist())
            log.warning(f"{self.root}: only the split all has {other_names}, which nuScenes does not list.")
        split_samples = self._select_split_samples()
        self.sensors = TableSensors(self.index, self.location, config)
        camera_channels = self._get_camera_channels(self.sensors.front_camera_index)
        self.cameras = [self.sensors.channel_names[channel] for channel in camera_channels]
        if self.uses_radar and not self.sensors.radar_channels:
            log.warning(f"{self.root}: has no radar, so the model's radar input is empty.")
        self._box_categories = self._map_categories(require_labels)
        self.box_classes = list(self._box_categories)

        samples = split_samples[self._find_samples_with_keyframes(split_samples)]
        self.sensors.check_samples(samples, uses_radar=self.uses_radar)
        self.samples = samples[self._find_complete_samples(samples)]
        self.skipped_count = len(split_samples) - len(self.samples)
        self.names = self.samples["token"].tolist()
        sample_scenes = self.index.scenes[self.samples["scene"]]
        self.condition_indices = sample_scenes["condition"]
        self.scene_frame_ids = self._build_scene_frame_ids(sample_scenes["name"].tolist())

        map_layers = [name for name in spec.classes if name not in (VEHICLE_CLASS, *self._box_categories)]
        locations = sorted(set(sample_scenes["location"].tolist())) if map_layers else []
        try:
            map_paths = {location: find_map_file(self.root, location) for location in locations}
        except UserError as error:
            if require_labels and (self.has_official_splits or not self._box_categories):
                raise
            cause = error if self.has_official_splits else f"{self.root} has no maps/expansion/{locations[0]}.json."
            log.info(f"There are no labels of {format_list(map_layers, 7)}: {cause}")
            map_paths = {}
            map_layers = []
        self.maps = {location: VectorMap(path, map_layers) for location, path in map_paths.items()}
        self.classes = [name for name in spec.classes if name in map_layers or name in self._box_categories]

    def select_samples(self, indices: list[int]) -> Self:
        """Return a data set with only the samples at `indices`."""
        dataset = copy(self)
        dataset.samples = self.samples[indices]
        dataset.names = [self.names[index] for index in indices]
        dataset.condition_indices = self.condition_indices[indices]
        dataset.scene_frame_ids = [self.scene_frame_ids[index] for index in indices]
        return dataset

    def select_reference_camera(self, rng: np.random.Generator | None) -> int:
        """As in the published training, the random choice among nuScenes' cameras excludes the first."""
        if rng is None:
            return self.sensors.front_camera_index
        return int(rng.integers(1 if set(self.cameras) == set(CAMERAS) else 0, len(self.cameras)))

    def load_transformed_sample(
        self,
        index: int,
        reference_index: int,
        resize_crops: Sequence[ResizeCrop],
        rng: np.random.Generator | None = None,
    ) -> BevBatch:
        """`reference_index` and `resize_crops` follow the order of `sensors.camera_channels`."""
        readings = self.get_camera_readings(index, reference_index)
        ego_from_cam = self.sensors.get_ego_from_sensor(readings)
        ego_from_ref = compute_grid_frame(ego_from_cam[0])
        ref_from_ego = np.linalg.inv(ego_from_ref)
        inputs = preprocess_cameras(
            map(self._load_camera_frame, readings),
            ref_from_ego @ ego_from_cam,
            self.config.image_size,
            _swap_with_first(resize_crops, reference_index),
        )
        labels, valid = self.rasterize_labels(index, ego_from_ref)
        inputs |= self._load_radar_inputs(index, ref_from_ego, rng)
        return self._create_sample(index, inputs, labels, valid, labeled=np.ones_like(valid))

    def get_camera_readings(self, index: int, reference_index: int | None = None) -> np.ndarray:
        """Return a sample's rows of `index.readings`, the reference camera's first; by default, as in `cameras`."""
        if reference_index is None:
            reference_index = self.sensors.front_camera_index
        keyframes: np.ndarray = self.samples[index]["keyframes"]
        reading_indices: np.ndarray = keyframes[self._get_camera_channels(reference_index)]
        readings: np.ndarray = self.index.readings[reading_indices]
        return readings

    def get_source_files(self, index: int) -> list[Path]:
        paths = self.get_image_paths(index)
        if self.uses_radar:
            keyframes: np.ndarray = self.samples[index]["keyframes"]
            sweep_indices = self._get_sweep_indices(keyframes[self.sensors.radar_channels])
            valid_indices: np.ndarray = sweep_indices[sweep_indices >= 0]
            readings: np.ndarray = self.index.readings[valid_indices]
            paths.extend(map(self.get_reading_path, readings))
        return paths

    def get_table_fingerprint(self) -> str:
        return self.index.directory.name

    def get_image_paths(self, index: int) -> list[Path]:
        """Return a sample's image files, in the order of `sensors.camera_channels`."""
        return list(map(self.get_reading_path, self.get_camera_readings(index, reference_index=0)))

    def iterate_images(self, index: int) -> Iterator[np.ndarray]:
        """Yield a sample's decoded images. A `copy_without_inputs` then does not decode them a second time."""
        for path in self.get_image_paths(index):
            image = read_image(path, exif=False)
            self._decoded_sizes[str(path)] = image.size
            yield np.asarray(image)

    def get_ego_from_ref(self, index: int) -> np.ndarray:
        return compute_grid_frame(self.sensors.get_ego_from_sensor(self.get_camera_readings(index))[0])

    def describe_protocol(self) -> dict[str, str]:
        scene_count = str(len(set(self.samples["scene"].tolist())))
        if self.version and self.has_official_splits and self.split != "all" and not self.split.startswith("val_"):
            scene_count += f" of its {len(get_official_scenes(self.split, self.version))}"
        filter_state = "on" if self.config.radar_filter else "off"
        radar_description = f"{self.config.sweeps} radar sweeps, state filter {filter_state}"
        name = self.location.table_path.name
        return {
            "data": f"{name}, split {self.split}: {len(self.names)} samples from {scene_count} scenes",
            "radar": radar_description if self.sensors.radar_channels else "the data has no radar",
        }

    def load_radar_points(self, index: int) -> np.ndarray:
        """The ego frame is that of the front radar's keyframe."""
        keyframes = self.samples[index]["keyframes"]
        sweep_indices = self._get_sweep_indices(keyframes[self.sensors.radar_channels])
        valid_indices: np.ndarray = sweep_indices[sweep_indices >= 0]
        readings: np.ndarray = self.index.readings[valid_indices]
        current_reading = self.index.readings[keyframes[self.sensors.radar_frame_channel]]
        radar_poses = self.sensors.get_ego_from_sensor(readings)
        world_from_radar = self.sensors.get_world_from_ego(readings) @ radar_poses
        ego_from_radar = np.linalg.inv(self.sensors.get_world_from_ego(current_reading)) @ world_from_radar
        ages = (current_reading["time"] - readings["time"]) / 1e6
        paths = [self.get_reading_path(reading) for reading in readings]
        return load_merged_sweeps(paths, ego_from_radar, ages, self.config.radar_filter)

    def rasterize_labels(self, index: int, ego_from_ref: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the boolean masks (class_count, Z, X), and the mask (Z, X) of cells under no occluded vehicle."""
        sample: Any = self.samples[index]
        label_reading = self.index.readings[sample["keyframes"][self.sensors.label_channel]]
        world_from_ref = self.sensors.get_world_from_ego(label_reading) @ ego_from_ref
        masks = {}
        vector_map = self.maps.get(self.index.scenes[sample["scene"]]["location"])
        if vector_map:
            masks = dict(zip(vector_map.layers, vector_map.rasterize_layers(world_from_ref, self.grid), strict=True))

        boxes: np.ndarray = self.index.boxes[slice(*sample["boxes"])]
        ref_from_box = np.linalg.inv(world_from_ref) @ self._get_world_from_box(boxes)
        sizes: np.ndarray = boxes["size"] * METERS_PER_UNIT[self.sensors.conventions.ego_length_unit]
        box_categories: np.ndarray = boxes["category"]
        is_occluded_vehicle = np.zeros(len(boxes), bool)
        for name, is_class_category in self._box_categories.items():
            selection: np.ndarray = is_class_category[box_categories]
            masks[name] = rasterize_boxes(ref_from_box[selection], sizes[selection], self.grid)
            if name == VEHICLE_CLASS:
                is_occluded_vehicle = selection & boxes["hidden"]
        valid = ~rasterize_boxes(ref_from_box[is_occluded_vehicle], sizes[is_occluded_vehicle], self.grid)
        return np.array([masks[name] for name in self.classes], bool).reshape(-1, *valid.shape), valid

    def get_reading_path(self, reading: np.void) -> Path:
        """Return the sensor file of a row of `index.readings`."""
        return self.root / str(reading["file"].decode())

    def _get_camera_channels(self, reference_index: int) -> list[int]:
        return _swap_with_first(self.sensors.camera_channels, reference_index)

    def _get_world_from_box(self, boxes: np.ndarray) -> np.ndarray:
        conventions = self.sensors.conventions.model_copy(update={"ego_pose_direction": "vehicle_to_world"})
        return conventions.convert_ego_poses(pose_to_matrix(boxes["pose"]))

    def _load_camera_frame(self, reading: np.void) -> CameraFrame:
        path = self.get_reading_path(reading)
        if not self.needs_inputs and str(path) in self._decoded_sizes:
            image = Image.new("RGB", self._decoded_sizes[str(path)])
        else:
            image = read_image(path, exif=False)  # the calibration refers to the stored pixel order
        camera = self.index.calibrations[reading["calibration"]]
        calibrated_size = tuple(reading["size"]) if all(reading["size"]) else None
        check_style = TABLE_STYLE if self.sensors.conventions.check_plausibility else None
        intrinsics = camera["intrinsics"]
        distortion = camera["distortion"].tolist()
        lens = self._get_fisheye_lens(intrinsics, distortion)
        return CameraFrame(str(path), image, intrinsics, calibrated_size, distortion, check_style, lens)

    def _get_fisheye_lens(self, intrinsics: np.ndarray, distortion: list[float]) -> FisheyeLens | None:
        """Return None for a pinhole camera, which one with more than four coefficients always is."""
        model = self.sensors.conventions.distortion_model
        if model == "pinhole" or any(distortion[4:]):
            return None
        if model == "fisheye":
            return FisheyeLens.create(distortion)
        if cause := describe_fisheye_evidence(intrinsics, distortion[:4]):
            remedy = TABLE_STYLE.format_remedy({"distortion_model": "fisheye"})
            raise UserError(
                f"{self.location.table_path / 'calibrated_sensor.json'}: {cause}. If they are, {remedy}, and otherwise "
                "set it to pinhole."
            )
        return None

    def _map_categories(self, require_labels: bool) -> dict[str, np.ndarray]:
        """Return, for each class that boxes give, a boolean mask over `index.categories`."""
        classes = self.spec.classes
        categories = self.index.categories.tolist()
        category_classes = np.array([get_category_class(name, self.config.categories, classes) for name in categories])
        box_classes = [name for name in classes if name in (VEHICLE_CLASS, *self.config.categories, *category_classes)]
        class_masks = {name: np.isin(category_classes, name) for name in box_classes}
        boxes = self.index.boxes
        box_counts = np.bincount(boxes["category"], minlength=len(categories))
        has_labels = any(box_counts[mask].any() for mask in class_masks.values())
        unknown_classes = [name for name, mask in class_masks.items() if not mask.any()]
        if not require_labels:
            return class_masks if has_labels else {}
        table_path = self.location.table_path
        if box_classes and not len(boxes):
            remedy = "Use the split val." if self.version == "test" else "Use tables with annotations."
            raise UserError(f"{table_path}: has no labels of {format_list(box_classes)}, as in a test set. {remedy}")
        if unknown_classes or (box_classes and not has_labels):
            name = (unknown_classes or box_classes)[0]
            used_categories = [category for category, count in zip(categories, box_counts, strict=True) if count]
            raise UserError(
                f"{table_path / 'category.json'}: none of the {len(boxes):,} boxes maps to the class {name}. Their "
                f"categories are {format_list(used_categories, 20)}. List the class's as data.categories.{name}=A,B."
            )
        sampled_boxes = boxes[:: len(boxes) // MAX_CHECKED_BOXES + 1]
        is_tilted = self._get_world_from_box(sampled_boxes)[:, 2, 2] < 0.5
        if box_classes and self.sensors.conventions.check_plausibility and is_tilted.mean() > 0.05:
            other_order = "xyzw" if self.sensors.conventions.ego_quaternion_order == "wxyz" else "wxyz"
            raise UserError(
                f"{table_path / 'sample_annotation.json'}: as read, {is_tilted.mean():.0%} of the boxes lie on their "
                f"side or roof. If their and the ego poses' quaternions are in another order, "
                f"{TABLE_STYLE.format_remedy({'ego_quaternion_order': other_order})}. {TABLE_STYLE.format_override()}"
            )
        return class_masks

    def _get_sweep_indices(self, keyframes: np.ndarray) -> np.ndarray:
        """Return reading indices (..., sweeps): each keyframe and its predecessors, or -1 before the scene's start."""
        sweep_indices = [keyframes]
        for _ in range(self.config.sweeps - 1):
            oldest = sweep_indices[-1]
            sweep_indices.append(np.where(oldest >= 0, self.index.readings["previous"][oldest], -1))
        return np.stack(sweep_indices, -1)

    def _select_split_samples(self) -> np.ndarray:
        scenes = self.index.scenes
        scene_names: Sequence[str] = scenes["name"].tolist() if self.split == "all" else ()
        if self.split != "all" and self.version:
            scene_names = get_official_scenes(self.split, self.version)
        scene_mask: np.ndarray = np.isin(scenes["name"], scene_names)
        if self.split.startswith("val_"):
            scene_mask &= scenes["condition"] == CONDITIONS.index(self.split.removeprefix("val_"))
        # Without these annotations, mypy takes minutes to resolve NumPy's overloads of the nested indexing.
        scene_indices: np.ndarray = self.index.samples["scene"]
        sample_mask: np.ndarray = scene_mask[scene_indices]
        samples: np.ndarray = self.index.samples[sample_mask]
        if not len(samples):
            raise UserError(
                f"{self.location.table_path}: has no scene of the split {self.split}. Choose another split."
            )
        return samples

    def _build_scene_frame_ids(self, scene_names: list[str]) -> list[tuple[str, str]]:
        """Both names become components of output paths, so they are sanitized against path traversal."""
        front_channel = self.sensors.camera_channels[self.sensors.front_camera_index]
        reading_indices: np.ndarray = self.samples["keyframes"][:, front_channel]
        timestamps = self.index.readings["time"][reading_indices].tolist()
        scene_frame_ids = []
        for scene_name, timestamp, token in zip(scene_names, timestamps, self.names, strict=True):
            frame_name = f"{timestamp}_{token[:8]}" if token.isalnum() else str(timestamp)
            scene_frame_ids.append((re.sub(r"[^\w-]", "_", scene_name), frame_name))
        return scene_frame_ids

    def _find_samples_with_keyframes(self, samples: np.ndarray) -> np.ndarray:
        """Return a mask of the samples with a keyframe of each sensor. Raise an error unless `only_complete` is set."""
        sensors = self.sensors
        channels = [
            *sensors.camera_channels,
            sensors.label_channel,
            *(sensors.radar_channels if self.uses_radar else ()),
        ]
        is_missing: np.ndarray = samples["keyframes"][:, channels] < 0
        is_complete: np.ndarray = ~is_missing.any(1)
        if is_complete.all():
            return is_complete
        sample_index, channel_index = np.argwhere(is_missing)[0]
        summary = (
            f"{self.location.table_path / 'sample_data.json'}: {np.sum(~is_complete):,} of {len(samples):,} samples "
            f"lack a keyframe (the first is {sensors.channel_names[channels[channel_index]]} of sample "
            f"{samples['token'][sample_index]})."
        )
        if not (self.config.only_complete and is_complete.any()):
            raise UserError(f"{summary} Set data.only_complete=true, or leave a camera out of data.cameras.")
        log.warning(f"{summary} Using the others.")
        return is_complete

    def _find_complete_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that have all their files. Report an error unless `only_complete` is set."""
        keyframes = samples["keyframes"]
        required_readings = [keyframes[:, channel_index] for channel_index in self.sensors.camera_channels]
        if self.uses_radar:
            required_readings.extend(self._get_sweep_indices(keyframes[:, self.sensors.radar_channels].T))
        files = self.index.readings["file"]
        is_complete = np.ones(len(samples), bool)
        missing_files: set[str] = set()
        for reading_indices in required_readings:  # one channel at a time, to limit the file names in memory
            is_required: np.ndarray = reading_indices >= 0
            required_indices: np.ndarray = reading_indices[is_required]
            is_missing: np.ndarray = np.zeros(reading_indices.shape, bool)
            is_missing[is_required] = find_missing_files(self.root, files[required_indices].tolist())
            is_complete &= ~is_missing.reshape(len(samples), -1).any(1)
            missing_indices: np.ndarray = reading_indices[is_missing]
            missing_files.update(name.decode() for name in files[missing_indices])
        if missing_files:
            self._report_missing_files(sorted(missing_files), int(is_complete.sum()), len(samples))
        return is_complete

    def _report_missing_files(self, missing_files: list[str], complete_count: int, sample_count: int) -> None:
        directories = sorted({name.rpartition("/")[0] for name in missing_files})
        summary = (
            f"{self.root}: {sample_count - complete_count:,} of the {sample_count:,} samples of {self.split} lack "
            f"files, in {format_list(directories, 3)} (the first is {missing_files[0]})."
        )
        if self.config.only_complete and complete_count:
            log.warning(f"{summary} Using the other {complete_count:,}.")
            return
        remedy = "Extract the remaining archives"
        if self.uses_radar and self.sensors.radar_channels:
            remedy += ", including the radar sweeps"
        if complete_count:
            remedy += f", or set data.only_complete=true to use the other {complete_count:,}"
        report_data_error(f"{summary} {remedy}.", (f"{self.root / name}: no such file." for name in missing_files))


def has_official_splits(config: DataConfig) -> bool:
    """Return whether the tables at `config.root` have scenes of nuScenes' splits."""
    assert config.root is not None
    location = find_tables(config.root.expanduser(), "all", config.version)
    return location.version is not None and bool(_find_official_scenes(location, open_table_index(location)).any())


def _find_official_scenes(location: TableLocation, index: TableIndex) -> np.ndarray:
    """Return a mask of the scenes that are in a split of nuScenes."""
    splits = ("train", "val", "test") if location.version else ()
    return np.isin(index.scenes["name"], [name for split in splits for name in get_official_scenes(split)])


def _swap_with_first[T](items: Sequence[T], index: int) -> list[T]:
    swapped = list(items)
    swapped[0] = items[index]
    swapped[index] = items[0]
    return swapped
