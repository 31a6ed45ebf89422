"""BEVCar's predictor: camera images, a calibration and radar points to class masks on the ground."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.common.geometry import Grid, is_rigid_transform
from segwright.common.logging import log
from segwright.data.bevcar.calibration import Calibration, parse_calibration, read_calibration
from segwright.data.bevcar.conventions import CALIBRATION_STYLE
from segwright.data.bevcar.plausibility import check_ego_poses, check_radar_range
from segwright.data.bevcar.poses import compensate_camera_poses, pose_to_matrix, transform_points
from segwright.data.bevcar.preprocess import (
    RADAR_COLUMNS,
    BevInputs,
    CameraFrame,
    RadarSweep,
    collate_inputs,
    create_rig_camera_frame,
    merge_rig_sweeps,
    preprocess_cameras,
    preprocess_radar,
    select_radar_columns,
)
from segwright.data.bevcar.transforms import ResizeCrop, drop_sensors
from segwright.evaluate.bevcar.datasets import get_input_spec
from segwright.evaluate.bevcar.visualize import draw_masks
from segwright.evaluate.predictor import LoadedModel, Predictor, check_array
from segwright.metrics.bevcar import threshold_probabilities
from segwright.models.bevcar.geometry import CameraGeometry

type CalibrationSource = str | os.PathLike[str] | Mapping[str, Any]
CHECKED_POSE_COUNT = 20  # at the start of a scene
MIN_CHECKED_STEP = 0.5  # in the unit of the poses


@dataclass(frozen=True, eq=False)
class BevPrediction:
    """The segmentation of one frame. In each array, rows (Z) run forward and columns (X) to the right.

    Attributes:
        logits: Float32 tensor (class_count, Z, X) on the model's device.
        class_names: The names of the channels. Classes can overlap.
        grid: The grid's cell count and extent.
        ego_from_grid: The transform (4, 4) from the grid's frame (x right, y down, z forward) to the vehicle's.
    """

    logits: Tensor
    class_names: tuple[str, ...]
    grid: Grid
    ego_from_grid: np.ndarray

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float32 array (class_count, Z, X)."""
        return self.logits.cpu().sigmoid().numpy()

    @cached_property
    def masks(self) -> np.ndarray:
        """Boolean array (class_count, Z, X), at the thresholds that `segwright evaluate` uses."""
        return threshold_probabilities(self.probabilities, self.class_names)

    @property
    def cell_size(self) -> float:
        """The edge length of a cell in meters."""
        return 2 * self.grid.reach / self.grid.cells

    def compute_cell_positions(self) -> np.ndarray:
        """Return the cell centers (Z, X, 2) in the vehicle's frame: x forward and y left, in meters."""
        x, z = np.meshgrid(self.grid.get_cell_centers(), self.grid.get_cell_centers())
        return transform_points(np.stack([x, np.zeros_like(x), z], -1), self.ego_from_grid)[..., :2]

    def to_image(self) -> Image.Image:
        """Return a top-down view of `masks` with a legend. Forward is up."""
        return draw_masks(self.masks, self.class_names, self.grid)


class BevPredictor(Predictor[BevInputs, BevPrediction]):
    """Segments the frames of one rig in chronological order. It keeps earlier radar sweeps until `reset`."""

    def __init__(self, loaded: LoadedModel[Any, Any]) -> None:
        super().__init__(loaded)
        self.class_names = loaded.model.classes
        self._spec = get_input_spec(loaded.model.config)
        self._sweeps: list[RadarSweep] = []  # newest first
        self._geometry_cache: dict[Hashable, CameraGeometry] = {}
        self._checked_poses: list[np.ndarray] = []
        self._reported_cameras: set[str] = set()
        self._calibration_cache: dict[Hashable, Calibration] = {}

    def predict(
        self,
        images: Mapping[str, np.ndarray | Image.Image | None],
        calibration: CalibrationSource,
        radar: Mapping[str, np.ndarray | None] | None = None,
        ego_pose: np.ndarray | None = None,
        exposure_poses: Mapping[str, np.ndarray] | None = None,
    ) -> BevPrediction:
        """Segment one frame, as `segwright predict` does for a rig directory.

        Args:
            images: By camera name, a uint8 RGB array (H, W, 3) of any size, or a PIL image. A camera that is omitted or
                None contributes nothing to this frame, as under `eval.drop`.
            calibration: The path of a rig's calibration file, or its contents as a dict.
            radar: By radar name, an array (N, 6) of x, y, z, rcs, vx and vy in that radar's frame, or a structured
                array with these fields. A radar that is omitted has no returns in this frame.
            ego_pose: The transform from the vehicle to the world: a matrix (4, 4), or (7,) for x, y, z, qw, qx, qy, qz.
                With it, the radar points of the last `data.sweeps` frames are merged. Without it, earlier sweeps are
                discarded.
            exposure_poses: By camera name, the vehicle's pose when that image was taken, if it differs from `ego_pose`.
        """
        return self.predict_batch(self.preprocess(images, calibration, radar, ego_pose, exposure_poses))[0]

    def preprocess(
        self,
        images: Mapping[str, np.ndarray | Image.Image | None],
        calibration: CalibrationSource,
        radar: Mapping[str, np.ndarray | None] | None = None,
        ego_pose: np.ndarray | None = None,
        exposure_poses: Mapping[str, np.ndarray] | None = None,
    ) -> BevInputs:
        """Return a batch of one, and store the frame's radar sweep if all arguments are valid. See `predict`."""
        rig = self._load_calibration(calibration)
        frames = _parse_images(images, rig)
        points = _parse_radar(radar, rig)
        if not frames and not (points and self._spec.radar != "none"):
            raise UserError("images: is empty, and there is no radar that the model uses. Skip this frame.")
        if exposure_poses and ego_pose is None:
            raise UserError("exposure_poses: needs ego_pose, the vehicle's pose at the frame's time.")
        camera_ego_poses = _parse_exposure_poses(exposure_poses, rig)
        sweep = RadarSweep(points, self._convert_ego_pose(ego_pose, rig))
        ref_from_ego = np.linalg.inv(rig.ego_from_ref)
        ego_from_cam = compensate_camera_poses(rig.ego_from_cam, sweep.world_from_ego, camera_ego_poses)
        tensors = self._preprocess_cameras(frames, rig, ref_from_ego @ ego_from_cam)
        if self._spec.radar != "none":
            if self._spec.radar_fields == "all":
                raise UserError("model.radar_fields=all needs nuScenes radar files. Use `segwright predict` for them.")
            has_pose = sweep.world_from_ego is not None
            sweeps = [sweep, *self._sweeps][: self.config.data.sweeps] if has_pose else [sweep]
            tensors |= preprocess_radar(merge_rig_sweeps(rig, sweeps), ref_from_ego, self._spec)
            self._sweeps = sweeps if has_pose else []
        return BevInputs(collate_inputs([tensors]), [rig.ego_from_ref])

    def run_model(self, batch: BevInputs) -> Tensor:
        return self.call_model(**batch.tensors, geometry=self._get_geometry(batch.tensors))

    def postprocess(self, output: Tensor, batch: BevInputs) -> list[BevPrediction]:
        return [
            BevPrediction(logits, self.class_names, self._spec.grid, ego_from_ref)
            for logits, ego_from_ref in zip(output, batch.ego_from_ref, strict=True)
        ]

    def reset(self) -> None:
        """Discard the earlier radar sweeps. Call it before each new scene."""
        self._sweeps = []
        self._checked_poses = []
        self._reported_cameras = set()

    def _preprocess_cameras(
        self, frames: Mapping[str, CameraFrame], calibration: Calibration, ref_from_cam: np.ndarray
    ) -> dict[str, Tensor]:
        """A missing camera gets a placeholder that sees nothing, so that a compiled model keeps its shapes."""
        height, width = self.config.data.image_size
        placeholder = CameraFrame("placeholder", Image.new("RGB", (1, 1)), np.eye(3))
        all_frames = [frames.get(name, placeholder) for name in calibration.cameras]
        resize_crops = [ResizeCrop((width, height))] * len(all_frames)
        tensors = preprocess_cameras(all_frames, ref_from_cam, (height, width), resize_crops)
        missing_cameras = {name: index for index, name in enumerate(calibration.cameras) if name not in frames}
        for name in sorted(missing_cameras.keys() - self._reported_cameras):
            log.warning(f"images[{name!r}]: is missing. Frames that lack it are predicted from the other sensors.")
            self._reported_cameras.add(name)
        return drop_sensors(tensors, missing_cameras.values(), drop_radar=False)

    def _convert_ego_pose(self, ego_pose: np.ndarray | None, calibration: Calibration) -> np.ndarray | None:
        """Return `world_from_ego`. The first poses of a scene must form a plausible trajectory."""
        if ego_pose is None:
            return None
        pose = _parse_ego_pose("ego_pose", ego_pose)
        is_quaternion = ego_pose.ndim == 1
        earlier_poses = self._checked_poses
        has_moved = not earlier_poses or np.linalg.norm(pose[:3, 3] - earlier_poses[-1][:3, 3]) > MIN_CHECKED_STEP
        if has_moved and len(earlier_poses) < CHECKED_POSE_COUNT and self._spec.radar != "none":
            poses = [*earlier_poses, pose.astype(ego_pose.dtype) if ego_pose.dtype.kind == "f" else pose]
            check_ego_poses(np.array(poses), calibration, "ego_pose", CALIBRATION_STYLE, is_quaternion=is_quaternion)
            self._checked_poses = poses
        return np.asarray(calibration.convert_ego_poses(pose[None], is_quaternion=is_quaternion)[0])

    def _get_geometry(self, inputs: Mapping[str, Tensor]) -> CameraGeometry:
        """Return the previous batch's camera geometry, unless the calibration or the image size has changed."""
        height, width = inputs["images"].shape[3:]
        matrices = torch.stack([inputs["intrinsics"], inputs["ref_from_cam"]])
        key = (height, width, matrices.shape, matrices.cpu().numpy().tobytes())
        if key not in self._geometry_cache:
            self._geometry_cache = {key: self.model.compute_camera_geometry((height, width), *matrices.to(self.device))}
        return self._geometry_cache[key]

    def _load_calibration(self, source: CalibrationSource) -> Calibration:
        if isinstance(source, Mapping):
            values = _convert_to_builtin_types(source)
            if (text := repr(values)) not in self._calibration_cache:
                self._calibration_cache = {text: parse_calibration(values, "calibration")}
            return self._calibration_cache[text]
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"calibration: expected a path or a dict, got a {type(source).__name__}.")
        path = Path(source).expanduser()
        # Parsing YAML takes longer than the rest of preprocessing, so an unchanged file is read only once.
        with suppress(OSError):  # `read_calibration` reports it below
            status = path.stat()
            key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if key not in self._calibration_cache:
                self._calibration_cache = {key: read_calibration(path)}
            return self._calibration_cache[key]
        return read_calibration(path)


def _convert_to_builtin_types(value: Any) -> Any:
    """Replace arrays and tuples by lists, as a YAML file would give them."""
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtin_types(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _check_sensor_dict(argument: str, values: object, sensor_names: list[str]) -> dict[str, Any]:
    """Return the values that are not None, with string keys, since a calibration may name a sensor by a number."""
    choices = format_list(sensor_names, 12) or "none"
    if not isinstance(values, Mapping):
        raise UserError(f"{argument}: expected a dict by sensor name ({choices}), got a {type(values).__name__}.")
    unknown_names = [str(name) for name in values if str(name) not in sensor_names]
    if unknown_names:
        raise UserError(
            f"{argument}: the calibration has no such sensor {format_list(unknown_names)}. It has: {choices}."
        )
    return {str(name): value for name, value in values.items() if value is not None}


def _parse_images(images: object, calibration: Calibration) -> dict[str, CameraFrame]:
    frames = {}
    for name, image in _check_sensor_dict("images", images, list(calibration.cameras)).items():
        source = f"images[{name!r}]"
        if not isinstance(image, Image.Image):
            image = Image.fromarray(check_array(source, image, ("H", "W", 3), np.uint8))
        elif image.mode.startswith(("I", "F")):  # `convert` would clip the values
            raise UserError(f"{source}: expected an image with 8 bits per channel, got mode {image.mode}.")
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if 0 in image.size:
            raise UserError(f"{source}: expected at least one pixel, got {image.width}×{image.height}.")
        frames[name] = create_rig_camera_frame(calibration, name, image, source)
    return frames


def _parse_radar(radar: object, calibration: Calibration) -> dict[str, np.ndarray]:
    if radar is None:
        return {}
    points = {}
    for name, table in _check_sensor_dict("radar", radar, list(calibration.radars)).items():
        source = f"radar[{name!r}]"
        if isinstance(table, np.ndarray) and (table.dtype.names or table.shape == (0,)):
            table = table.reshape(-1)
        else:
            check_array(source, table, ("N", len(RADAR_COLUMNS)), np.floating, np.integer)
        try:
            points[name] = select_radar_columns(table)
        except (ValueError, TypeError) as error:
            raise UserError(f"{source}: expected the numeric fields {', '.join(RADAR_COLUMNS)}: {error}.") from None
        check_radar_range(points[name], calibration, source, CALIBRATION_STYLE)
    return points


def _parse_exposure_poses(poses: object, calibration: Calibration) -> list[np.ndarray | None]:
    """Return `world_from_ego` for each camera that has an entry, and None for the others."""
    converted_poses = {}
    for name, pose in _check_sensor_dict(
        "exposure_poses", {} if poses is None else poses, [*calibration.cameras]
    ).items():
        matrix = _parse_ego_pose(f"exposure_poses[{name!r}]", pose)
        converted_poses[name] = calibration.convert_ego_poses(matrix[None], is_quaternion=pose.ndim == 1)[0]
    return [converted_poses.get(name) for name in calibration.cameras]


def _parse_ego_pose(source: str, ego_pose: object) -> np.ndarray:
    is_vector = isinstance(ego_pose, np.ndarray) and ego_pose.ndim == 1
    pose = check_array(source, ego_pose, (7,) if is_vector else (4, 4), np.floating, np.integer).astype(np.float64)
    if not np.isfinite(pose).all():
        raise UserError(f"{source}: expected finite values, got {pose.tolist()}.")
    if is_vector:
        if abs(np.linalg.norm(pose[3:]) - 1) > 0.02:
            raise UserError(f"{source}: expected x, y, z and a unit quaternion qw, qx, qy, qz, got {pose.tolist()}.")
        return pose_to_matrix(pose)
    if not is_rigid_transform(pose):
        raise UserError(f"{source}: expected a rotation and a translation, got {pose.tolist()}.")
    return pose
