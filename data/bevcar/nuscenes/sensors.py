"""The cameras and radars of a set of tables, and their poses in the stated conventions."""

from typing import Any

import numpy as np

from segwright.common.errors import UserError, format_suggestion
from segwright.common.logging import log
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.conventions import TABLE_STYLE, SensorPoses
from segwright.data.bevcar.nuscenes.index import TableIndex
from segwright.data.bevcar.nuscenes.layout import CAMERAS, LIDAR, RADARS, T4_TABLE_DIRECTORY, TableLocation
from segwright.data.bevcar.plausibility import STEEP_PITCH, check_ego_poses, check_sensor_poses
from segwright.data.bevcar.poses import pose_to_matrix

MIN_REFERENCE_LEVELNESS = np.cos(np.radians(25))  # of a camera whose tilt the grid follows


class TableSensors:
    """Selects the sensors. A channel index is a column of `samples["keyframes"]`.

    Attributes:
        camera_channels: The cameras' channel indices, in the order of `CAMERAS` and then by name.
        radar_channels: Likewise for the radars.
        front_camera_index: The index into `camera_channels` of the camera that the grid faces.
        label_channel: The channel at whose timestamp the boxes are annotated.
        radar_frame_channel: The channel into whose ego frame the radar sweeps are merged.
    """

    def __init__(self, index: TableIndex, location: TableLocation, config: DataConfig) -> None:
        self._index = index
        self._source = location.table_path
        self.conventions = config.calibration
        self.channel_names: list[str] = index.channels["name"].tolist()
        self.camera_channels = self._select_cameras(config, is_nuscenes=location.version is not None)
        self.radar_channels = self._list_channels("radar", RADARS)

        # Without rotations in optical axes, as in T4's sample, every camera would look straight up.
        stored_poses = self._get_stored_poses(np.arange(len(index.calibrations)), [])
        camera_poses: np.ndarray = stored_poses.matrices[stored_poses.is_camera]
        is_t4 = location.directories[0].name == T4_TABLE_DIRECTORY
        if is_t4 and self.conventions == DataConfig().calibration and (camera_poses[:, 2, 2] > STEEP_PITCH).all():
            log.warning(
                f"{self._source}: every camera's z axis points up, so data.calibration.camera_axes=flu is used."
            )
            self.conventions = self.conventions.apply_overrides({"camera_axes": "flu"})
        self._ego_from_sensor = self.conventions.convert_sensor_poses(stored_poses)

        self.front_camera_index = self._find_front_camera()
        front_channel = self.camera_channels[self.front_camera_index]
        self.label_channel = [*self._list_channels("lidar", (LIDAR,)), front_channel][0]
        self.radar_frame_channel = [*self._list_channels("radar", ("RADAR_FRONT",)), front_channel][0]

    def get_ego_from_sensor(self, readings: np.ndarray | np.void) -> np.ndarray:
        """Return the sensor poses (..., 4, 4) of rows of `index.readings`."""
        calibration_indices: np.ndarray = readings["calibration"]
        return np.asarray(self._ego_from_sensor[calibration_indices])

    def get_world_from_ego(self, readings: np.ndarray | np.void) -> np.ndarray:
        """Return the ego poses (..., 4, 4) of rows of `index.readings`."""
        poses = pose_to_matrix(readings["pose"])
        return self.conventions.convert_ego_poses(poses.reshape(-1, 4, 4)).reshape(poses.shape)

    def check_samples(self, samples: np.ndarray, *, uses_radar: bool) -> None:
        """Raise `UserError` if the calibration, trajectory or timestamps of a scene of `samples` are implausible."""
        if not self.conventions.check_plausibility or not len(samples):
            return
        channels = [*self.camera_channels, *self.radar_channels] if uses_radar else self.camera_channels
        names = [self.channel_names[channel] for channel in channels]
        scene_names: list[str] = self._index.scenes["name"].tolist()
        checked_poses = set()
        scene_starts = np.flatnonzero(np.diff(samples["scene"])) + 1
        for scene_samples in np.split(samples, scene_starts):
            scene_name = scene_names[scene_samples["scene"][0]]
            keyframes: np.ndarray = scene_samples["keyframes"]
            sensors = self._get_stored_poses(self._get_calibration_indices(keyframes[0, channels]), names)
            if sensors.matrices.tobytes() not in checked_poses:
                source = f"{self._source / 'calibrated_sensor.json'}, in {scene_name}"
                check_sensor_poses(sensors, self.conventions, source, TABLE_STYLE, is_origin_on_ground=False)
                checked_poses.add(sensors.matrices.tobytes())
            reading_indices: np.ndarray = keyframes[:, self.label_channel]
            readings: np.ndarray = self._index.readings[reading_indices]
            source = f"{self._source / 'ego_pose.json'}, in {scene_name}"
            poses = pose_to_matrix(readings["pose"])
            check_ego_poses(poses, self.conventions, source, TABLE_STYLE, may_reverse=len(self._index.scenes) > 1)
            timestamp_count = len(np.unique(readings["time"]))
            if timestamp_count < 0.75 * len(readings):
                raise UserError(
                    f"{self._source / 'sample_data.json'}: the {len(readings)} samples of {scene_name} have only "
                    f"{timestamp_count} different timestamps. Export them as integer microseconds, never through "
                    f"float32. {TABLE_STYLE.format_override()}"
                )

    def _get_calibration_indices(self, reading_indices: np.ndarray) -> np.ndarray:
        readings: np.ndarray = self._index.readings[reading_indices]
        return np.asarray(readings["calibration"])

    def _get_stored_poses(self, calibration_indices: np.ndarray, names: list[str]) -> SensorPoses:
        rows: np.ndarray = self._index.calibrations[calibration_indices]
        return SensorPoses(names, pose_to_matrix(rows["pose"]), rows["is_camera"], np.ones(len(rows), bool))

    def _list_channels(self, modality: str, preferred_names: tuple[str, ...]) -> list[int]:
        """Return the channel indices of a modality: those of `preferred_names` first, then the others by name."""
        modalities: Any = self._index.channels["modality"]
        names = [name for name, other in zip(self.channel_names, modalities, strict=True) if other == modality]
        ordered_names = [name for name in dict.fromkeys([*preferred_names, *sorted(names)]) if name in names]
        return [self.channel_names.index(name) for name in ordered_names]

    def _select_cameras(self, config: DataConfig, *, is_nuscenes: bool) -> list[int]:
        channels = {self.channel_names[channel]: channel for channel in self._list_channels("camera", CAMERAS)}
        if not channels:
            raise UserError(f"{self._source / 'sample_data.json'}: has no keyframe of a camera, and BEVCar needs one.")
        for name in config.cameras:
            if name not in channels:
                raise UserError(
                    f"data.cameras: {self._source} has no camera {name}. {format_suggestion(name, channels)}"
                )
        selected_names = config.cameras or (CAMERAS if is_nuscenes and channels.keys() >= set(CAMERAS) else channels)
        return [channel for name, channel in channels.items() if name in selected_names]

    def _find_front_camera(self) -> int:
        names = [self.channel_names[channel] for channel in self.camera_channels]
        if "CAM_FRONT" in names:
            return names.index("CAM_FRONT")
        keyframes: np.ndarray = self._index.samples["keyframes"]
        calibration_indices = self._get_calibration_indices(keyframes[:, self.camera_channels].max(0))
        return int(self._ego_from_sensor[calibration_indices, 0, 2].argmax())


def compute_grid_frame(ego_from_cam: np.ndarray) -> np.ndarray:
    """Return `ego_from_ref`: a camera's frame (4, 4), made level if the camera is steeply pitched or rolled."""
    if -ego_from_cam[2, 1] >= MIN_REFERENCE_LEVELNESS:
        return ego_from_cam
    looks_down = ego_from_cam[2, 2] < -STEEP_PITCH
    x, y = -ego_from_cam[:2, 1] if looks_down else ego_from_cam[:2, 2]
    heading = np.arctan2(y, x)
    ego_from_ref = ego_from_cam.copy()
    ego_from_ref[:3, :3] = [[np.sin(heading), 0, np.cos(heading)], [-np.cos(heading), 0, np.sin(heading)], [0, -1, 0]]
    return ego_from_ref
