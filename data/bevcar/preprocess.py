"""Conversion of images, calibrations and radar points to model inputs. The datasets and the predictor share it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from segwright.common.geometry import Grid
from segwright.data.bevcar.calibration import Calibration
from segwright.data.bevcar.conventions import CALIBRATION_STYLE, SettingStyle
from segwright.data.bevcar.lenses import FisheyeLens
from segwright.data.bevcar.plausibility import check_intrinsics
from segwright.data.bevcar.poses import transform_points
from segwright.data.bevcar.transforms import ResizeCrop
from segwright.data.bevcar.voxels import scatter_to_dense_grid, voxelize_points

RADAR_COLUMNS = ("x", "y", "z", "rcs", "vx", "vy")  # of a rig's radar points
# Names of the speed along the line of sight, which is positive for a receding target. It replaces vx and vy.
DOPPLER_COLUMNS = ("doppler", "doppler_velocity", "radial_velocity", "radial_speed", "range_rate", "vr", "v_r")
MERGED_COLUMN_COUNT = 19  # of merged sweeps: the 18 nuScenes radar fields and the age
SHALLOW_COLUMNS = slice(5, 8)  # rcs and the raw vx and vy in merged sweeps; velocities stay in each radar's frame


class ModelInputSpec(NamedTuple):
    """The inputs that a model takes and the classes that it predicts."""

    grid: Grid
    classes: Sequence[str]  # "vehicle" is last, if present
    radar: str  # "voxelnet", "grid", "occupancy" or "none"
    radar_fields: str = "shallow"


class BevInputs(NamedTuple):
    """A preprocessed batch, as the predictor takes it."""

    tensors: dict[str, Tensor]  # the model's keyword arguments
    ego_from_ref: Sequence[np.ndarray]  # for each sample, the transform (4, 4) from the grid's frame to the ego frame


class CameraFrame(NamedTuple):
    """An RGB image with the calibration of its camera."""

    source: str  # names the image in error messages
    image: Image.Image
    intrinsics: np.ndarray  # (3, 3)
    # The width and height that `intrinsics` refer to, so that downscaled images work too. Default: the image's.
    calibrated_size: tuple[int, int] | None = None
    distortion: Sequence[float] = ()
    check_style: SettingStyle | None = None  # if given, intrinsics that do not fit the image are an error
    fisheye_lens: FisheyeLens | None = None  # if given, it replaces `distortion`


class RadarSweep(NamedTuple):
    """The returns of a rig's radars at one frame."""

    points: Mapping[str, np.ndarray]  # by radar name: float64 (N, 6) of RADAR_COLUMNS, in that radar's frame
    world_from_ego: np.ndarray | None  # required if several sweeps are merged


def preprocess_image(frame: CameraFrame, resize_crop: ResizeCrop, output: np.ndarray) -> np.ndarray:
    """Undistort, resize and crop an image into `output`, a uint8 array of shape (H, W, 3).

    A fisheye image is not undistorted, since no pinhole image can hold its field of view.

    Returns:
        The float32 intrinsics (4, 4) in pixels of `output`. Those of a fisheye camera also hold its lens, as
        `project_points` in `models/bevcar/geometry.py` describes.
    """
    image = frame.image
    if frame.check_style:
        check_intrinsics(frame.intrinsics, frame.calibrated_size, image.size, frame.source, frame.check_style)
    calibrated_size = frame.calibrated_size or image.size
    if any(frame.distortion) and not frame.fisheye_lens:
        scaled_intrinsics = frame.intrinsics * np.append(np.divide(image.size, calibrated_size), 1)[:, None]
        image = Image.fromarray(cv2.undistort(np.asarray(image), scaled_intrinsics, np.array(frame.distortion)))

    height, width, _ = output.shape
    left, top = resize_crop.crop_offset
    image = image.resize(resize_crop.resized_size, Image.Resampling.NEAREST)
    if resize_crop != ResizeCrop((width, height)):
        image = image.crop((left, top, left + width, top + height))
    output[:] = image

    scale = np.divide(resize_crop.resized_size, calibrated_size)
    intrinsics = np.eye(4, dtype=np.float32)
    intrinsics[:2, :3] = frame.intrinsics[:2] * scale[:, None] - [[0, 0, left], [0, 0, top]]
    if frame.fisheye_lens:
        intrinsics[2, 0] = frame.fisheye_lens.max_angle
        intrinsics[3] = frame.fisheye_lens.coefficients
    return intrinsics


def preprocess_cameras(
    frames: Iterable[CameraFrame],
    ref_from_cam: np.ndarray,
    image_size: tuple[int, int],
    resize_crops: Sequence[ResizeCrop],
) -> dict[str, Tensor]:
    """Build the camera inputs of one sample.

    Args:
        frames: One frame for each of the S cameras. A generator keeps one full-size image in memory at a time.
        ref_from_cam: Transforms (S, 4, 4) from each camera to the grid's frame.
        image_size: The model's input height and width.
        resize_crops: One for each camera.

    Returns:
        `images` (S, 3, H, W) as uint8, and `intrinsics` and `ref_from_cam` (S, 4, 4) as float32.
    """
    images = np.empty((len(ref_from_cam), *image_size, 3), np.uint8)
    intrinsics = []
    for frame, resize_crop, output in zip(frames, resize_crops, images, strict=True):
        intrinsics.append(preprocess_image(frame, resize_crop, output))
    return {
        "images": torch.from_numpy(images.transpose(0, 3, 1, 2)),
        "intrinsics": torch.from_numpy(np.stack(intrinsics)),
        "ref_from_cam": torch.from_numpy(ref_from_cam.astype(np.float32)),
    }


def preprocess_radar(points: np.ndarray, ref_from_ego: np.ndarray, spec: ModelInputSpec) -> dict[str, Tensor]:
    """Build the radar inputs of one sample from merged sweeps (N, 19) in the ego frame.

    Returns:
        `voxel_features`, `voxel_coords` and `voxel_count` if `spec.radar` is "voxelnet", and otherwise `radar_grid`.
    """
    fields = points[:, 3:] if spec.radar_fields == "all" else points[:, SHALLOW_COLUMNS]
    fields = np.nan_to_num(fields, posinf=0, neginf=0)
    features, coordinates = voxelize_points(transform_points(points[:, :3], ref_from_ego), fields, spec.grid)
    if spec.radar == "voxelnet":
        return {
            "voxel_features": torch.from_numpy(features),
            "voxel_coords": torch.from_numpy(coordinates),
            "voxel_count": torch.tensor(len(coordinates)),
        }
    radar_grid = scatter_to_dense_grid(features, coordinates, spec.grid)
    if spec.radar == "occupancy":
        radar_grid = radar_grid[-1:]
    elif spec.radar_fields == "all":
        radar_grid = radar_grid[:-1]  # the upstream networks take all fields without the constant channel
    return {"radar_grid": torch.from_numpy(radar_grid)}


def create_rig_camera_frame(calibration: Calibration, name: str, image: Image.Image, source: str) -> CameraFrame:
    """Pair an image with the calibration of the rig's camera `name`."""
    camera = calibration.cameras[name]
    check_style = CALIBRATION_STYLE if calibration.check_plausibility else None
    lens = calibration.get_fisheye_lens(name)
    return CameraFrame(source, image, np.array(camera.intrinsics), camera.size, camera.distortion, check_style, lens)


def merge_rig_sweeps(calibration: Calibration, sweeps: Sequence[RadarSweep]) -> np.ndarray:
    """Merge a rig's radar sweeps, given newest first, into the ego frame of the newest.

    Returns:
        Float32 array of shape (N, 19), ordered by radar and then by sweep. Fields that a rig lacks are 0.
    """
    chunks = [np.zeros((0, MERGED_COLUMN_COUNT), np.float32)]
    for name, radar in calibration.radars.items():
        for age, sweep in enumerate(sweeps):
            if name not in sweep.points:
                continue
            ego_from_radar = np.array(radar.pose)
            if age > 0:
                assert sweeps[0].world_from_ego is not None
                assert sweep.world_from_ego is not None
                ego_from_radar = np.linalg.inv(sweeps[0].world_from_ego) @ sweep.world_from_ego @ ego_from_radar
            points = sweep.points[name]
            chunk = np.zeros((len(points), MERGED_COLUMN_COUNT), np.float32)
            chunk[:, :3] = transform_points(points[:, :3], ego_from_radar)
            chunk[:, SHALLOW_COLUMNS] = points[:, 3:]
            chunks.append(chunk)
    return np.concatenate(chunks)


def select_radar_columns(table: np.ndarray, column_names: Sequence[str] = ()) -> np.ndarray:
    """Return the finite rows of a rig's radar points as a float64 array (N, 6) of `RADAR_COLUMNS`.

    Args:
        table: A structured array, or an array with one column for each of `column_names`. The column z is optional,
            and one of `DOPPLER_COLUMNS` may replace vx and vy.
        column_names: In lower case. Default: the fields of a structured array, or else `RADAR_COLUMNS`.

    Raises:
        ValueError: A column is missing.
    """
    if table.dtype.names:
        column_names = [name.lower() for name in table.dtype.names]
        table = np.column_stack([table[name] for name in table.dtype.names])
    if not table.size:
        return np.zeros((0, len(RADAR_COLUMNS)))
    if not column_names:
        if table.shape[1:] != (len(RADAR_COLUMNS),):
            raise ValueError(f"expected column names or shape (N, {len(RADAR_COLUMNS)}), got shape {table.shape}")
        column_names = RADAR_COLUMNS
    columns = {"z": np.zeros(len(table))} | dict(zip(column_names, table.T, strict=True))
    doppler_name = next((name for name in DOPPLER_COLUMNS if name in columns), None)
    if doppler_name and not columns.keys() >= {"vx", "vy"} and columns.keys() >= {"x", "y"}:
        positions = np.array([columns[axis] for axis in "xyz"], np.float64)
        with np.errstate(invalid="ignore"):  # non-finite rows are dropped below
            directions = positions / np.linalg.norm(positions, axis=0).clip(1e-9)
            columns["vx"], columns["vy"], _ = directions * columns[doppler_name]
    missing_names = [name for name in RADAR_COLUMNS if name not in columns]
    if missing_names:
        remedy = "Write zeros for a field that the radar lacks"
        if "vx" in missing_names:
            remedy += ", and name a speed along the line of sight `doppler`"
        raise ValueError(f"it has no column {', '.join(missing_names)}. {remedy}")
    points = np.column_stack([columns[name] for name in RADAR_COLUMNS])
    return np.asarray(points[np.isfinite(points).all(1)], np.float64)


def collate_inputs(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stack the inputs of several samples. Voxel rows are zero-padded; `voxel_count` gives the unpadded counts."""
    batch = {}
    for name in samples[0]:
        tensors = [sample[name] for sample in samples]
        if len(tensors) == 1:
            batch[name] = tensors[0][None]  # avoids a copy of the images
        elif tensors[0].ndim == 0:
            batch[name] = torch.stack(tensors)
        else:
            batch[name] = pad_sequence(tensors, batch_first=True)
    return batch
