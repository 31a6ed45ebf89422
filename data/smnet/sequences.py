"""Read the RGB-D sequence of one floor (a "tour") from a Habitat HDF5 file or from a directory of images."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from segwright.common.errors import UserError, check_size
from segwright.data.io.hdf5 import read_hdf5
from segwright.data.io.images import MAX_PIXELS, read_image
from segwright.data.listing import list_generated_entries
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.frame_files import read_depth, read_intrinsics, read_pose
from segwright.data.smnet.layouts import contains_frames, read_layout
from segwright.data.smnet.plausibility import DepthView, PlausibilityChecker, select_frame_pairs
from segwright.data.smnet.preprocess import Frame, FrameFormat, check_intrinsics, preprocess_frame
from segwright.data.smnet.transforms import create_intrinsics, create_poses, create_upright_rotation
from segwright.data.unsupported_files import RGBD_FORMATS, report_unsupported_files

SUPPORTED_FORMATS = "a directory of frames or a Habitat .h5 file"
UPRIGHT_FILE = "world-to-upright.txt"
HABITAT_DEPTH_RANGE = 10  # meters at a stored depth of 1
HABITAT_VERTICAL_FOV = math.radians(67.5)


class RgbdSequence(ABC):
    """The frames of one floor that have a finite pose, in order.

    Attributes:
        poses: (N, 4, 4) camera poses in the upright world frame.
        intrinsics: (3, 3) matrix of the depth camera.
        color_intrinsics: (3, 3) matrix of the color camera, if it has a separate one.
        skip_counts: Number of skipped frames for each cause. `read_frame` adds to it.
    """

    intrinsics: np.ndarray
    color_intrinsics: np.ndarray | None = None

    def __init__(self, path: Path, source_poses: np.ndarray, frame_format: FrameFormat) -> None:
        self.path = path
        self.frame_format = frame_format
        self._source_frame_count = len(source_poses)
        self._source_indices = np.flatnonzero(np.isfinite(source_poses).all((1, 2)))
        self._source_poses = source_poses[self._source_indices]
        self.poses = frame_format.convert_poses(self._source_poses)
        self.skip_counts = Counter({"without a finite pose": len(source_poses) - len(self.poses)})
        if len(self.poses) == 0:
            raise UserError(f"{path}: has no frame with a finite pose. Check the pose files.")

    def __len__(self) -> int:
        return len(self.poses)

    @abstractmethod
    def read_frame(self, index: int) -> Frame | None:
        """Return the preprocessed frame, or None if it lacks an image or valid depth."""

    @abstractmethod
    def _read_stored_depth(self, index: int) -> np.ndarray | None:
        """Return a frame's (H, W) depth in its stored unit, or None if it has no depth image."""

    def _check_poses(self, checker: PlausibilityChecker) -> None:
        """Raise `UserError` if a few pairs of frames show that the poses or the depth are misread."""
        checker.check_precision(self._source_poses[:, :3, 3])
        index_pairs = select_frame_pairs(self._source_poses, self.frame_format)
        views = {}
        for index in sorted({index for pair in index_pairs for index in pair}):
            with suppress(UserError):  # `read_frame` reports it
                depth = self._read_stored_depth(index)
                if depth is not None:
                    check_intrinsics(self.intrinsics, depth, str(self.path))
                    pose = self._source_poses[index]
                    views[index] = DepthView.create(depth, pose, self.intrinsics, self.frame_format)
        checker.check_depth_range(list(views.values()))
        checker.check_consistency(
            [(views[first], views[second]) for first, second in index_pairs if first in views and second in views]
        )

    def iterate_frames(self) -> Iterator[Frame]:
        """Yield the frames that are not skipped, in order."""
        for index in range(len(self)):
            frame = self.read_frame(index)
            if frame is not None:
                yield frame

    def format_summary(self) -> str:
        """Return the number of frames, and of those skipped so far by cause."""
        skipped = [f"{count:,} skipped {cause}" for cause, count in self.skip_counts.items() if count]
        return ", ".join([f"{self._source_frame_count:,} frames", *skipped])

    def _skip_if_without_depth(self, frame: Frame) -> Frame | None:
        has_depth = frame.depth.any()
        self.skip_counts[f"without depth up to {self.frame_format.max_depth:g} m"] += 0 if has_depth else 1
        return frame if has_depth else None


class HabitatSequence(RgbdSequence):
    """An HDF5 file with the datasets `rgb`, `depth`, `sensor_positions` and `sensor_rotations`."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        if config.up not in (None, "y") or config.depth_unit or config.intrinsics:
            raise UserError(
                f"{path}: a Habitat file defines its up axis, depth unit and intrinsics. "
                "Leave data.up, data.depth_unit and data.intrinsics unset."
            )
        self._stride = config.stride
        with read_hdf5(path, "a tour") as file:
            positions = np.array(file["sensor_positions"], np.float64)
            position_dtype = file["sensor_positions"].dtype
            quaternions = np.array(file["sensor_rotations"], np.float64)
            color = file["rgb"]
            depth = file["depth"]
            count = len(positions)
            image_size = color.shape[1:3]
            expected_shapes = [(count, 3), (count, 4), (count, *image_size, 3), (count, *image_size)]
            if [positions.shape, quaternions.shape, color.shape, depth.shape[:3]] != expected_shapes:
                raise ValueError(f"its shapes do not agree: rgb {color.shape}, depth {depth.shape}, {count} poses")
            check_size(math.prod(image_size), MAX_PIXELS, "pixels in a frame")
            if color.dtype != np.uint8 or depth.dtype.kind != "f":
                raise ValueError(f"expected rgb as uint8 and depth as floats, got {color.dtype} and {depth.dtype}")
            self.intrinsics = compute_habitat_intrinsics(*image_size)
        frame_format = FrameFormat(
            np.eye(4),
            max_depth=HABITAT_DEPTH_RANGE,
            depth_unit=HABITAT_DEPTH_RANGE,
            pose_conversion=config.create_pose_conversion("opengl", has_quaternions=True),
            check_plausibility=config.check_plausibility,
        )
        super().__init__(path, create_poses(positions, quaternions)[:: self._stride], frame_format)
        if config.check_plausibility:
            checker = PlausibilityChecker(str(path), frame_format, has_quaternions=True)
            checker.check_precision(self._source_poses[:, :3, 3].astype(position_dtype))
            self._check_poses(checker)
            checker.check_up_axis(self._source_poses)

    def read_frame(self, index: int) -> Frame | None:
        with read_hdf5(self.path, "a tour") as file:
            color = file["rgb"][self._source_indices[index] * self._stride]
            depth = self._read_depth_row(file, index)
        frame = preprocess_frame(
            color, depth, self._source_poses[index], self.intrinsics, self.frame_format, depth_name=str(self.path)
        )
        return self._skip_if_without_depth(frame)

    def _read_stored_depth(self, index: int) -> np.ndarray:
        with read_hdf5(self.path, "a tour") as file:
            return self._read_depth_row(file, index)

    def _read_depth_row(self, file: h5py.File, index: int) -> np.ndarray:
        depth: np.ndarray = file["depth"][self._source_indices[index] * self._stride]
        if (depth[np.isfinite(depth)] > 1).any():
            raise ValueError(f"its depth exceeds 1, but must be in units of {HABITAT_DEPTH_RANGE} m")
        return depth.reshape(depth.shape[:2]).astype(np.float32, copy=False)


class DirectorySequence(RgbdSequence):
    """A directory of images and poses in the layout of 7-Scenes, ScanNet or TUM RGB-D."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self._layout = read_layout(path, config.stride)
        if config.intrinsics:
            self.intrinsics = create_intrinsics(*config.intrinsics)
        else:
            intrinsics_path = _find_calibration_file(
                path, "intrinsic/intrinsic_depth.txt", "camera-intrinsics.txt", "intrinsics.txt"
            )
            if intrinsics_path is None:
                raise UserError(f"{path}: has no camera-intrinsics.txt. Add one, or set data.intrinsics=fx,fy,cx,cy.")
            self.intrinsics = read_intrinsics(intrinsics_path)
        color_intrinsics_path = _find_calibration_file(path, "intrinsic/intrinsic_color.txt", "color-intrinsics.txt")
        if color_intrinsics_path:
            self.color_intrinsics = read_intrinsics(color_intrinsics_path)

        self._value_range = config.value_range

        upright_path = None if config.up else _find_calibration_file(path, UPRIGHT_FILE)
        if upright_path:
            world_to_upright = read_pose(upright_path)
        else:
            world_to_upright = create_upright_rotation(config.up or self._layout.default_up_axis or "y")
        has_quaternions = (path / "depth.txt").is_file()  # TUM's layout
        frame_format = FrameFormat(
            world_to_upright,
            config.max_depth,
            config.depth_unit,
            self._layout.integer_depth_unit,
            config.create_pose_conversion(has_quaternions=has_quaternions),
            config.check_plausibility,
        )
        super().__init__(path, self._layout.poses, frame_format)
        checker = PlausibilityChecker(str(path), frame_format, has_quaternions)
        if config.check_plausibility:
            self._check_poses(checker)
        if not (config.up or upright_path):
            self._check_default_up_axis()
        elif config.check_plausibility:
            checker.check_up_axis(self._source_poses)

    def read_frame(self, index: int) -> Frame | None:
        color_path = self._layout.color_paths[self._source_indices[index]]
        depth_path = self._layout.depth_paths[self._source_indices[index]]
        if color_path is None or depth_path is None:
            self.skip_counts["without a depth image" if color_path else "without a color image"] += 1
            return None
        frame = preprocess_frame(
            np.array(
                read_image(color_path, exif=False, value_range=self._value_range, range_setting="data.value_range")
            ),
            read_depth(depth_path),
            self._source_poses[index],
            self.intrinsics,
            self.frame_format,
            self.color_intrinsics,
            color_name=str(color_path),
            depth_name=str(depth_path),
        )
        return self._skip_if_without_depth(frame)

    def _read_stored_depth(self, index: int) -> np.ndarray | None:
        depth_path = self._layout.depth_paths[self._source_indices[index]]
        return read_depth(depth_path) if depth_path else None

    def _check_default_up_axis(self) -> None:
        """Accept the layout's default up axis only if the cameras are upright or look down, with little roll."""
        mean_image_up = -self.poses[:, :3, 1].mean(0)
        mean_view_direction = self.poses[:, :3, 2].mean(0)
        has_little_roll = np.abs(self.poses[:, 1, 0]).mean() < 0.4
        is_upright_or_looking_down = mean_image_up[1] - min(mean_view_direction[1], 0) > 0.7
        if self._layout.default_up_axis and has_little_roll and is_upright_or_looking_down:
            return
        # Adding 0 turns -0.0 into 0.0.
        source_image_up = (self.frame_format.world_to_upright[:3, :3].T @ mean_image_up).round(2) + 0
        raise UserError(
            f"{self.path}: the up axis is unknown. The top of its images points along {source_image_up.tolist()} on "
            f"average. Set data.up to x, y, z, -x, -y or -z; or for a tilted world, put a 4×4 matrix in {UPRIGHT_FILE}."
            " If that direction is unexpected, check data.camera_axes and data.pose_direction."
        )


def open_sequence(path: Path, config: DataConfig) -> RgbdSequence:
    """Return the sequence in a directory of frames or in a Habitat HDF5 file."""
    return DirectorySequence(path, config) if path.is_dir() else HabitatSequence(path, config)


def is_sequence(path: Path) -> bool:
    """Return whether `path` is a directory of frames or has an HDF5 suffix."""
    return contains_frames(path) if path.is_dir() else path.suffix.lower() in (".h5", ".hdf5")


def list_sequences(directory: Path) -> list[Path]:
    """Return the sequences at any depth, relative to `directory`. Of a dataset root, only `tours/` is searched."""
    if is_sequence(directory):
        return [Path()]
    children = [directory / "tours"] if (directory / "tours").is_dir() else sorted(directory.glob("[!.]*"))
    generated_names = list_generated_entries(directory, {child.name for child in children})
    children = [child for child in children if child.name not in generated_names]
    check_sequence_formats(children)
    return [child.name / relative_path for child in children for relative_path in list_sequences(child)]


def check_sequence_formats(paths: Sequence[Path]) -> None:
    """Report the recordings among one directory's `paths` that are unsupported and have no sequence of their name."""
    recording_paths = [path for path in paths if path.suffix.lower() in RGBD_FORMATS and path.is_file()]
    if recording_paths:
        floors = {path.name if path.is_dir() else path.stem for path in paths if is_sequence(path)}
        report_unsupported_files([path for path in recording_paths if path.stem not in floors], SUPPORTED_FORMATS)


def list_sequence_files(path: Path) -> list[Path]:
    """Return `path`, followed by every file that reading the sequence may depend on."""
    if not path.is_dir():
        return [path]
    shared_calibration_files = [*path.parent.glob("*.txt"), *path.parent.glob("intrinsic/*")]
    return [path, *sorted([*path.rglob("[!.]*"), *shared_calibration_files])]


def convert_habitat_poses(positions: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """Return (N, 4, 4) poses of a camera with y down and z forward. Habitat's camera has y up and looks along -z."""
    poses: np.ndarray = create_poses(positions, quaternions) * [1, -1, -1, 1]
    return poses


def compute_habitat_intrinsics(height: int, width: int) -> np.ndarray:
    """Return the upstream code's (3, 3) intrinsics.

    Its fy is an eighth larger than the simulator's, and the published weights depend on that.
    """
    horizontal_fov = HABITAT_VERTICAL_FOV * width / height
    if horizontal_fov >= math.pi:
        raise ValueError(f"frames of {width}×{height} are too wide for Habitat's camera")
    fx = width / (2 * math.tan(horizontal_fov / 2))
    fy = height / (2 * math.tan(HABITAT_VERTICAL_FOV / 2))
    return create_intrinsics(fx, fy, (width - 1) / 2, (height - 1) / 2)


def _find_calibration_file(directory: Path, *file_names: str) -> Path | None:
    """Return the first existing file in `directory`, or else in its parent, which several sequences can share."""
    for search_directory in (directory, directory.parent):
        for file_name in file_names:
            if (search_directory / file_name).is_file():
                return search_directory / file_name
    return None
