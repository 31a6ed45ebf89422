"""The predictor that builds a top-down map from posed RGB-D frames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError
from segwright.common.geometry import is_rigid_transform
from segwright.data.smnet.crops import CropBatch
from segwright.data.smnet.ground_truth import MapGrid
from segwright.data.smnet.plausibility import DepthView, PlausibilityChecker, StreamChecker
from segwright.data.smnet.preprocess import Frame, FrameFormat, preprocess_frame
from segwright.data.smnet.transforms import create_intrinsics, create_upright_rotation, is_camera_matrix
from segwright.evaluate.predictor import LoadedModel, Predictor, check_array
from segwright.evaluate.smnet.visualize import create_palette, render_map
from segwright.models.smnet.mapper import MISSING_ENCODER_MESSAGE, Mapper, TopDownMap
from segwright.models.smnet.projection import HighestPoints


@dataclass(frozen=True)
class MapPrediction(TopDownMap):
    """The map so far. Its arrays do not change when more frames are added."""

    class_names: tuple[str, ...]
    logits: np.ndarray | None = None  # (classes, H, W) float32, from `get_map(with_logits=True)`

    def to_image(self) -> Image:
        """Return the labels as an RGB image with one pixel per cell. Unobserved cells are light gray."""
        if self.labels.size == 0:
            raise UserError("The map is empty, since no frame has observed a cell. Check the depth and the poses.")
        return render_map(self.labels, self.observed, create_palette(self.class_names)).convert("RGB")


class ProjectedFrame(NamedTuple):
    """A frame whose projection and features are stored. The fields are the arguments of `Mapper.add_points`."""

    points: HighestPoints
    compute_features: Callable[[HighestPoints], Tensor]


class MapUpdate(NamedTuple):
    """One pass of `MapPredictor`: frames to add to the current map, and whether to decode it afterwards."""

    frames: Iterable[Frame | ProjectedFrame] = ()
    grid: MapGrid | None = None  # if given, a new map on this grid is started first
    decode: bool = True  # without it, the pass has no result
    logits_output: Any = None  # see `Mapper.decode_labels`


class MapPredictor(Predictor[MapUpdate | CropBatch, MapPrediction | Tensor]):
    """Keeps the map between calls, until `reset`.

    The result of a `MapUpdate` is a `MapPrediction`. A `CropBatch` leaves the map alone, and gives the (classes, H, W)
    logits of each crop.
    """

    model: Mapper

    def __init__(self, loaded: LoadedModel[Any, Any]) -> None:
        super().__init__(loaded)
        self.has_placeholder_names = not self.class_names
        self.class_names = self.class_names or create_placeholder_names(self.model.num_classes)
        data_config = self.config.data
        world_to_upright = create_upright_rotation(data_config.up or "y")
        self._frame_format = FrameFormat(
            world_to_upright,
            data_config.max_depth,
            data_config.depth_unit,
            pose_conversion=data_config.create_pose_conversion(has_quaternions=False),
            check_plausibility=data_config.check_plausibility,
        )
        self._checker = PlausibilityChecker("pose and depth", self._frame_format)
        self._stream_checker = StreamChecker(self._checker)

    def predict(
        self,
        color: np.ndarray,
        depth: np.ndarray,
        pose: np.ndarray,
        intrinsics: np.ndarray | None = None,
        color_intrinsics: np.ndarray | None = None,
    ) -> MapPrediction:
        """Add one frame, and return the map so far. A frame without a finite pose or without depth is skipped.

        Args:
            color: (H, W, 3) uint8 RGB. With `color_intrinsics`, its size may differ from the depth's.
            depth: (H, W) depth along the optical axis, in `data.depth_unit`. By default, integers are millimeters and
                floats are meters. 0, NaN and 65535 mean no measurement.
            pose: (4, 4) matrix from the camera (x right, y down, z forward) to the world, whose up axis is `data.up`
                or by default y. `data.pose_direction`, `.camera_axes` and `.pose_unit` select other conventions.
            intrinsics: (3, 3) matrix of the depth camera; default: `data.intrinsics`.
            color_intrinsics: (3, 3) matrix of the color camera, if it differs.
        """
        return self._predict_map(self.preprocess(color, depth, pose, intrinsics, color_intrinsics))

    def add_frame(
        self,
        color: np.ndarray,
        depth: np.ndarray,
        pose: np.ndarray,
        intrinsics: np.ndarray | None = None,
        color_intrinsics: np.ndarray | None = None,
    ) -> None:
        """Like `predict`, but leave the decoding to the next `get_map` or `predict`."""
        self.predict_batch(self.preprocess(color, depth, pose, intrinsics, color_intrinsics)._replace(decode=False))

    def get_map(self, with_logits: bool = False) -> MapPrediction:
        """Return the map so far, without adding a frame. `with_logits` decodes all of it again and keeps the logits."""
        if not with_logits:
            return self._predict_map(MapUpdate())
        logits = np.empty(self.get_logits_shape(), np.float32)
        return replace(self.decode_into(logits), logits=logits)

    def get_logits_shape(self) -> tuple[int, int, int]:
        """Return the number of classes, rows and columns of the map so far."""
        return (self.model.num_classes, *self.model.get_extent().shape)

    def decode_into(self, logits_output: Any) -> MapPrediction:
        """Return the map so far, and write its logits tile by tile to an array or HDF5 dataset of that shape."""
        return self._predict_map(MapUpdate(logits_output=logits_output))

    def reset(self, origin: tuple[float, float] | None = None, shape: tuple[int, int] | None = None) -> None:
        """Clear the map. Without the `origin` (x, z) and the `shape` (rows, columns) of a grid, it grows as needed."""
        self._stream_checker = StreamChecker(self._checker)
        try:
            self.model.reset(origin, shape)
        except ValueError as error:
            raise UserError(str(error)) from None

    def check_has_encoder(self) -> None:
        """Raise `UserError` if the model takes only stored features, and no frames."""
        if not self.model.accepts_frames:
            raise UserError(f"{self.loaded.path or 'train.init'}: {MISSING_ENCODER_MESSAGE}")

    def preprocess(
        self,
        color: np.ndarray,
        depth: np.ndarray,
        pose: np.ndarray,
        intrinsics: np.ndarray | None = None,
        color_intrinsics: np.ndarray | None = None,
    ) -> MapUpdate:
        self.check_has_encoder()
        check_array("color", color, ("H", "W", 3), np.uint8)
        check_array("depth", depth, ("H", "W"), np.floating, np.uint16, np.int16, np.uint32, np.int32, np.int64)
        if color.size == 0 or depth.size == 0:
            raise UserError(f"Expected images with pixels, got color of shape {color.shape} and depth {depth.shape}.")
        pose = check_array("pose", pose, (4, 4), np.floating, np.integer)
        if intrinsics is None and self.config.data.intrinsics:
            intrinsics = create_intrinsics(*self.config.data.intrinsics)
        intrinsics = _check_intrinsics("intrinsics", intrinsics)
        if color_intrinsics is not None:
            color_intrinsics = _check_intrinsics("color_intrinsics", color_intrinsics)
        if not np.isfinite(pose).all():
            return MapUpdate()
        if not is_rigid_transform(pose):
            raise UserError(
                f"pose: expected a rotation and a translation with 0 0 0 1 as the last row, got {pose.tolist()}."
            )
        frame = preprocess_frame(color, depth, pose, intrinsics, self._frame_format, color_intrinsics)
        if self._frame_format.check_plausibility:
            self._checker.check_precision(pose[None, :3, 3])
            if not self._stream_checker.is_finished:
                view = DepthView.create(depth, pose.astype(np.float64), intrinsics, self._frame_format)
                self._stream_checker.add_view(view)
        return MapUpdate([frame])

    def run_model(self, batch: MapUpdate | CropBatch) -> Tensor:
        """Return the crops' logits, or the map's labels, which are empty if the pass does not decode."""
        if isinstance(batch, CropBatch):
            return self.call_model(*batch.model_inputs)
        if batch.grid is not None:
            self.reset(*batch.grid)
        with self.autocast():
            for frame in batch.frames:
                if isinstance(frame, Frame):
                    self.model.add_frame(*frame)
                else:
                    self.model.add_points(*frame)
            if not batch.decode:
                return torch.zeros(0, 0, dtype=torch.uint8)
            return self.model.decode_labels(batch.logits_output, self.check_finite)

    def postprocess(self, output: Tensor, batch: MapUpdate | CropBatch) -> list[MapPrediction | Tensor]:
        if isinstance(batch, CropBatch):
            return list(output)
        if not batch.decode:
            return []
        return [MapPrediction(**vars(self.model.create_map(output)), class_names=self.class_names)]

    def _predict_map(self, update: MapUpdate) -> MapPrediction:
        (prediction,) = self.predict_batch(update)
        assert isinstance(prediction, MapPrediction)
        return prediction


def create_placeholder_names(class_count: int) -> tuple[str, ...]:
    """Return the class names of weights that store none."""
    return tuple(f"class {index}" for index in range(class_count))


def _check_intrinsics(name: str, value: object) -> np.ndarray:
    matrix = check_array(name, value, (3, 3), np.floating, np.integer).astype(np.float64)
    if not is_camera_matrix(matrix):
        raise UserError(
            f"{name}: expected a camera matrix with rows fx 0 cx, 0 fy cy and 0 0 1, got {matrix.tolist()}."
        )
    return matrix
