"""One scene of a rig: a directory for each sensor and each class, with one file per frame."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL.Image import Image

from segwright.common.errors import UserError, skip_on_data_error
from segwright.common.geometry import Grid
from segwright.data.bevcar.calibration import LABELS_DIRECTORY, Calibration
from segwright.data.bevcar.conventions import CALIBRATION_STYLE
from segwright.data.bevcar.plausibility import check_ego_poses, check_radar_range
from segwright.data.bevcar.poses import compensate_camera_poses
from segwright.data.bevcar.preprocess import CameraFrame, RadarSweep, create_rig_camera_frame
from segwright.data.bevcar.rig.boxes import BOX_SUFFIXES, FrameBoxes, read_boxes
from segwright.data.bevcar.rig.tables import RADAR_SUFFIXES, read_ego_poses, read_radar_table
from segwright.data.io.images import IMAGE_SUFFIXES, MASK_SUFFIXES, read_image
from segwright.data.io.masks import read_binary_mask
from segwright.data.listing import get_natural_sort_key
from segwright.data.unsupported_files import CLOUD_FORMATS, IMAGE_FORMATS, report_unsupported_files

IGNORE_MASK = "ignore"
IGNORE_VEHICLE_MASK = "ignore_vehicle"
POSES_FILE_NAME = "poses.csv"
_DATA_FORMATS = IMAGE_FORMATS | CLOUD_FORMATS
BOXES_DIRECTORY = "boxes"


class RigScene:
    """The files of one scene. `files[subdirectory][frame]` is a path; subdirectories are sensors and labels."""

    def __init__(self, directory: Path, name: str, calibration: Calibration, calibration_path: Path) -> None:
        self.directory = directory
        self.name = name
        self.calibration = calibration
        self.calibration_path = calibration_path
        self.classes = sorted(path.name for path in directory.glob(f"{LABELS_DIRECTORY}/[!.]*/"))

        suffixes = dict.fromkeys(calibration.cameras, IMAGE_SUFFIXES)
        suffixes |= dict.fromkeys(calibration.radars, RADAR_SUFFIXES)
        suffixes |= {f"{LABELS_DIRECTORY}/{class_name}": MASK_SUFFIXES for class_name in self.classes}
        self.files = {
            subdirectory: _list_frame_files(directory / subdirectory, allowed_suffixes)
            for subdirectory, allowed_suffixes in suffixes.items()
        }
        self._box_files: dict[str, Path] = {}
        if BOXES_DIRECTORY not in self.files:  # a sensor may have this name
            self._box_files = _list_frame_files(directory / BOXES_DIRECTORY, BOX_SUFFIXES)
            self.files[BOXES_DIRECTORY] = self._box_files
        frames: set[str] = set()
        for camera_name in calibration.cameras:
            frames.update(self.files[camera_name])
        self.frames = sorted(frames, key=get_natural_sort_key)

        self.pose_paths = [directory / name / POSES_FILE_NAME for name in ("", *calibration.cameras)]
        ego_poses_path, *exposure_paths = self.pose_paths
        self._exposure_poses = {path.parent.name: self._read_poses(path) for path in exposure_paths if path.exists()}
        self._ego_poses: dict[str, np.ndarray] = {}
        if self._exposure_poses or (calibration.radars and ego_poses_path.exists()):
            self._ego_poses = self._read_poses(ego_poses_path)

    def get_ego_from_cam(self, frame: str) -> np.ndarray:
        """Return the camera poses (S, 4, 4), compensated for the vehicle's motion between the frame and each image."""
        exposure_poses = [self._exposure_poses.get(name, {}).get(frame) for name in self.calibration.cameras]
        return compensate_camera_poses(self.calibration.ego_from_cam, self._ego_poses.get(frame), exposure_poses)

    def get_source_files(self, frame_index: int, sweep_count: int) -> list[Path]:
        """Return every path that a frame is read from."""
        paths: list[Path] = []
        for subdirectory, frame_files in self.files.items():
            frame_count = sweep_count if subdirectory in self.calibration.radars else 1
            frames = self._get_sweep_frames(frame_index, frame_count)
            paths.extend(frame_files[frame] for frame in frames if frame in frame_files)
        return [*paths, self.calibration_path, *self.pose_paths]

    def read_camera_image(self, camera_name: str, frame: str) -> Image:
        """Return a camera's image as 8-bit RGB."""
        path = self.files[camera_name][frame]
        value_range = self.calibration.cameras[camera_name].value_range
        range_setting = f"cameras.{camera_name}.value_range in {self.calibration_path}"
        # The calibration refers to the stored pixel order.
        return read_image(path, exif=False, value_range=value_range, range_setting=range_setting)

    def load_camera_frame(self, camera_name: str, frame: str) -> CameraFrame:
        """Return a camera's image with its calibration."""
        image = self.read_camera_image(camera_name, frame)
        return create_rig_camera_frame(self.calibration, camera_name, image, str(self.files[camera_name][frame]))

    def load_radar_sweeps(self, frame_index: int, sweep_count: int) -> list[RadarSweep]:
        """Return up to `sweep_count` sweeps, newest first."""
        sweeps = []
        for frame in self._get_sweep_frames(frame_index, sweep_count):
            radar_names = [name for name in self.calibration.radars if frame in self.files[name]]
            points = {name: read_radar_table(self.files[name][frame]) for name in radar_names}
            for name in radar_names:
                check_radar_range(points[name], self.calibration, self.files[name][frame], CALIBRATION_STYLE)
            sweeps.append(RadarSweep(points, self._ego_poses.get(frame)))
        return sweeps

    @cached_property
    def box_categories(self) -> set[str]:
        """The values of the column `class` in all box files. An invalid file is reported, and left out."""
        categories: set[str] = set()
        for frame in self._box_files:
            with skip_on_data_error():
                categories.update(self.load_boxes(frame).categories)
        return categories

    def has_boxes(self, frame: str) -> bool:
        """Return whether the frame has a box file, which may be empty."""
        return frame in self._box_files

    def load_boxes(self, frame: str) -> FrameBoxes:
        """Return the boxes of a frame that has a box file."""
        return read_boxes(self._box_files[frame], check_plausibility=self.calibration.check_plausibility)

    def load_mask(self, class_name: str, frame: str, coordinates: np.ndarray) -> np.ndarray:
        """Sample a mask at `coordinates` from `compute_mask_coordinates`. A missing file gives all false."""
        path = self.files.get(f"{LABELS_DIRECTORY}/{class_name}", {}).get(frame)
        if path is None:
            return np.zeros(coordinates.shape[:2], bool)
        mask = read_binary_mask(path)
        if mask.shape[0] != mask.shape[1]:
            raise UserError(f"{path}: is {mask.shape[1]}×{mask.shape[0]}, not square. Pad it around its center.")
        pixel_indices = ((coordinates + 1) / 2 * len(mask)).astype(int).clip(0, len(mask) - 1)
        columns, rows = np.moveaxis(pixel_indices, -1, 0)
        return np.asarray(mask[::-1][rows, columns])  # forward is up in the file

    def _read_poses(self, path: Path) -> dict[str, np.ndarray]:
        """Return `world_from_ego` for each frame."""
        stored_poses = np.reshape(list(read_ego_poses(path, self.frames).values()), (-1, 4, 4))
        check_ego_poses(stored_poses, self.calibration, path, CALIBRATION_STYLE)
        return dict(zip(self.frames, self.calibration.convert_ego_poses(stored_poses), strict=True))

    def _get_sweep_frames(self, frame_index: int, sweep_count: int) -> list[str]:
        """Return the frame and its predecessors, newest first. Without poses, earlier frames cannot be aligned."""
        if not self._ego_poses:
            sweep_count = 1
        return self.frames[max(frame_index - sweep_count + 1, 0) : frame_index + 1][::-1]


def compute_mask_coordinates(grid: Grid, mask_from_grid: np.ndarray, half_extent: float) -> np.ndarray:
    """Return each cell's x and z in a mask file, of shape (Z, X, 2), normalized so that the mask spans [-1, 1].

    Args:
        grid: The model's grid.
        mask_from_grid: Rotation (4, 4) from the grid's frame to the mask's.
        half_extent: Distance from the mask's center to its edges, in meters.
    """
    x, z = np.meshgrid(grid.get_cell_centers(), grid.get_cell_centers())
    return np.asarray(np.stack([x, z], -1) @ mask_from_grid[0:3:2, 0:3:2].T / half_extent)


def _list_frame_files(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    paths = sorted(directory.glob("[!.]*"))
    for path in paths:
        if path.suffix.lower() not in suffixes:
            continue
        if path.stem in files:
            raise UserError(f"{path}: and {files[path.stem].name} belong to the same frame. Remove one of them.")
        files[path.stem] = path
    unsupported_paths = [path for path in paths if path.suffix.lower() in _DATA_FORMATS and path.stem not in files]
    report_unsupported_files(unsupported_paths, f"one of {', '.join(sorted(suffixes))}")
    return files
