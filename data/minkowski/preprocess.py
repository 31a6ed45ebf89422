"""Conversion of point arrays to model inputs, shared by the datasets and the predictor."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from segwright.common.errors import UserError
from segwright.data.minkowski.cloud import PointCloud, normalize_colors
from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.data.minkowski.coordinates import (
    check_resolutions,
    check_unconverted_unit,
    compute_unit_factors,
    measure_resolutions,
)
from segwright.data.minkowski.fields import check_sensor_fields
from segwright.data.minkowski.point_features import PointFeatures
from segwright.data.minkowski.point_inputs import PointInputs, check_sensor_frame
from segwright.data.minkowski.voxelize import VoxelGrid, create_rotation_matrix, voxelize

MAX_SCENE_FEATURES = 2**25  # values; with `data.sampling=point`, those of a larger scene are computed for each tile


class ModelInputs(NamedTuple):
    """The arguments of the model's `forward`."""

    coords: Tensor  # (V, 1 + D) int32: batch index, x, y, z and in 4D the frame index
    feats: Tensor  # (V, in_channels) float32
    colors: Tensor  # (V, 3) uint8


class Frame(NamedTuple):
    """One input cloud before voxelization."""

    cloud: PointCloud  # the finite points, labeled with class indices; in 4D, in world coordinates
    subsample_indices: np.ndarray  # the points of `cloud` that `data.thin` keeps
    finite_mask: np.ndarray  # for each input point, whether its coordinates are finite
    camera_position: np.ndarray | None = None


@dataclass(frozen=True)
class PointMapping:
    """The mapping from the points of a frame to the voxels of a scene. It stays in host memory."""

    voxel_indices: np.ndarray  # (P,): the scene's voxel for each point of `Frame.cloud`
    labels: np.ndarray  # (P,): class indices; -1 is ignored
    finite_mask: np.ndarray  # (N,): for each input point, whether its coordinates are finite
    has_colors: bool
    origin: np.ndarray  # (3,): the grid cell that has coordinate 0


class RotatedView(NamedTuple):
    """The voxels of a scene under one test-time rotation."""

    inputs: ModelInputs
    voxel_indices: Tensor  # (V,): for each voxel of the unrotated scene, the corresponding row of `inputs`


class Scene(NamedTuple):
    """One sample for evaluation or prediction."""

    inputs: ModelInputs
    labels: Tensor  # (V,): the class index of each voxel; -1 is ignored
    rotated_views: list[RotatedView]  # one for each vote after the first
    point_mappings: list[PointMapping]  # one for each frame
    point_inputs: PointInputs | None = None  # with `data.sampling=point`, whose `inputs` have z up
    cloud: PointCloud | None = None  # the finite points, if the model classifies each; see `PointwisePreprocessor`
    core_rows: np.ndarray | None = None  # if `cloud` is a `Block`, those of its points that belong to the scene


def create_model_inputs(coords: np.ndarray, features: np.ndarray, colors: np.ndarray) -> ModelInputs:
    """Return the tensors of one sample, from `coords` without a batch index and `colors` from 0 to 255."""
    return ModelInputs(
        coords=torch.from_numpy(np.pad(coords, ((0, 0), (1, 0)))),
        feats=torch.from_numpy(features),
        colors=torch.from_numpy(colors.astype(np.uint8)),
    )


def concatenate_model_inputs(samples: Iterable[ModelInputs]) -> ModelInputs:
    """Return the rows of all `samples` in new tensors. Their batch indices are unchanged."""
    return ModelInputs(*map(torch.cat, zip(*samples, strict=True)))


def remove_non_finite_points(cloud: PointCloud) -> tuple[PointCloud, np.ndarray]:
    """Return the points with finite coordinates, and their boolean mask in `cloud`."""
    finite_mask = np.isfinite(cloud.points.sum(1))
    if finite_mask.all():
        return cloud, finite_mask
    return cloud.select(np.flatnonzero(finite_mask)), finite_mask


def subsample_points(points: np.ndarray, cell_size: float | None) -> np.ndarray:
    """Return the sorted indices of the first point in each grid cell, or all indices if `cell_size` is None."""
    if cell_size is None:
        return np.arange(len(points))
    return np.sort(voxelize(points, cell_size).first_point_indices)


def append_frame_index(coords: np.ndarray, frame_index: int) -> np.ndarray:
    """Return `coords` (V, 3) with a fourth column that is `frame_index`."""
    return np.pad(coords, ((0, 0), (0, 1)), constant_values=frame_index)


@dataclass
class _ViewBuffer:
    """The arrays of one rotation of a scene, with one list entry for each frame."""

    rotation: np.ndarray
    coords: list[np.ndarray] = field(default_factory=list)
    colors: list[np.ndarray] = field(default_factory=list)
    point_features: list[np.ndarray] = field(default_factory=list)
    voxel_indices: list[np.ndarray] = field(default_factory=list)

    @property
    def voxel_count(self) -> int:
        return sum(map(len, self.coords))


@dataclass(frozen=True)
class Preprocessor:
    """The deterministic steps from point clouds to the inputs of one model."""

    config: DataConfig
    info: DatasetInfo
    is_4d: bool

    def __post_init__(self) -> None:
        self.config.check_sampling()
        if self.is_4d and self.config.sampling == "point":
            raise UserError("data.sampling=point takes single clouds. For a 4D model, set data.sampling=voxel.")

    @property
    def grid_up_axis(self) -> int:
        """The vertical axis of the voxel coordinates."""
        return 2 if self.config.sampling == "point" else self.config.up_axis

    @property
    def missing_color_name(self) -> str:
        """How the model sees a cloud without colors."""
        return "black" if self.config.sampling == "point" and self.config.colour_range[0] == 0 else "grey"

    def get_unit_factors(self, cloud: PointCloud) -> np.ndarray:
        """Return the factors (3,) from the coordinates of `cloud` to the model's unit."""
        if self.config.input_unit and self.info.unit is None:
            raise UserError(
                f"data.input_unit={self.config.input_unit}: the model's unit is unknown, so nothing can be converted "
                "to it. Set data.unit to the unit of the training data."
            )
        return compute_unit_factors(cloud.storage, self.info.unit, self.config.input_unit)

    def convert_units(self, cloud: PointCloud) -> PointCloud:
        """Return `cloud` in the model's unit."""
        factors = self.get_unit_factors(cloud)
        return replace(cloud, points=cloud.points * factors) if (factors != 1).any() else cloud

    def check_cloud(self, cloud: PointCloud, source: object, point_count: int | None = None) -> None:
        """Raise a `UserError` that names `source` if the fields or the coordinates of `cloud` do not suit the model.

        `cloud` is in its own unit. It may be a uniform sample of `point_count` points.
        """
        if self.config.check_fields and cloud.fields is not None:
            check_sensor_fields(cloud.fields, self.info.fields, source)
        voxel_sizes = self.info.voxel_size / self.get_unit_factors(cloud)
        if not self.config.check_coordinates:
            return
        if self.info.unit is None:
            point_count = point_count or len(cloud.points)
            check_unconverted_unit(cloud.points, point_count, cloud.storage, self.info.voxel_size, source)
        check_resolutions(measure_resolutions(cloud.points, cloud.storage), voxel_sizes, source)
        check_sensor_frame(self.convert_units(cloud).points, self.config, self.info, source)

    def create_frame(self, cloud: PointCloud) -> Frame:
        """Return `cloud` without its non-finite points, and with the subsample of `data.thin`."""
        cloud, finite_mask = remove_non_finite_points(cloud)
        return Frame(cloud, subsample_points(cloud.points, self.config.thin), finite_mask)

    def voxelize(self, points: np.ndarray, transform: np.ndarray) -> VoxelGrid:
        """Return the voxels of one frame. In 4D they are not shifted, so that all frames share one grid."""
        return voxelize(points, self.info.voxel_size, transform, shift_to_origin=not self.is_4d)

    def compute_features(self, coords: np.ndarray, colors: np.ndarray) -> np.ndarray:
        """Compute the input features of one sample.

        Args:
            coords: Voxel coordinates of shape (V, 3) or (V, 4), without a batch index.
            colors: Float32 colors from 0 to 255, of shape (V, 3).

        Returns:
            Float32 array of shape (V, in_channels).
        """
        features = []
        for feature_name in self.info.features:
            if feature_name == "colour":
                features.append(normalize_colors(colors, self.config))
            elif feature_name == "ones":
                features.append(np.ones((len(coords), 1), np.float32))
            else:  # position in voxels, relative to the mean horizontally and to the minimum vertically
                positions = coords[:, :3] if len(coords) else np.zeros((1, 3))
                reference = np.where(np.arange(3) == self.config.up_axis, positions.min(0), positions.mean(0))
                features.append(coords[:, :3] - reference)
        return np.concatenate(features, 1, dtype=np.float32)

    def compute_point_features(self, cloud: PointCloud, grid: VoxelGrid, transform: np.ndarray) -> np.ndarray:
        """Return the `PointFeatures` of the first point of each voxel of `grid`, which was made with `transform`."""
        return PointFeatures(cloud, self.info, self.config.up_axis, transform).compute_rows(grid.first_point_indices)

    def create_inputs(
        self, coords: np.ndarray, colors: np.ndarray, point_features: np.ndarray | None = None
    ) -> ModelInputs:
        """Return the inputs of one sample.

        Args:
            coords: Voxel coordinates of shape (V, 4), which end with the frame index.
            colors: Float32 colors from 0 to 255, of shape (V, 3).
            point_features: Values of shape (V, `DatasetInfo.point_channels`), if there are such channels.
        """
        features = self.compute_features(coords, colors)
        if point_features is not None and self.info.point_channels:
            features = np.concatenate([features, point_features], 1, dtype=np.float32)
        return create_model_inputs(coords if self.is_4d else coords[:, :3], features, colors)

    def create_scene(self, frames: Iterable[Frame], vote_count: int) -> Scene:
        """Voxelize a sample for inference.

        Args:
            frames: The sample's frames in temporal order; exactly one in 3D.
            vote_count: Number of evenly spaced rotations about the up axis. The first is the identity.

        Returns:
            The model inputs for each rotation, and the mapping from the input points to the voxels.
        """
        if self.config.sampling == "point":
            return self._create_point_scene(*frames)
        angles = [360 * vote / vote_count for vote in range(vote_count)]
        views = [_ViewBuffer(create_rotation_matrix(self.config.up_axis, angle)) for angle in angles]
        voxel_labels = []
        point_mappings = []
        for frame_index, frame in enumerate(frames):
            is_subsampled = len(frame.subsample_indices) < len(frame.cloud.points)
            cloud = frame.cloud.select(frame.subsample_indices) if is_subsampled else frame.cloud
            grid = self.voxelize(cloud.points, views[0].rotation)
            voxel_indices = grid.voxel_indices
            if is_subsampled:  # a dropped point may lie in an empty voxel, so every point takes the nearest voxel
                voxel_centers = (grid.coords + grid.origin + 0.5) * self.info.voxel_size
                voxel_indices = scipy.spatial.KDTree(voxel_centers).query(frame.cloud.points)[1]
            mapping = PointMapping(
                voxel_indices=voxel_indices + views[0].voxel_count,
                labels=frame.cloud.labels,
                finite_mask=frame.finite_mask,
                has_colors=cloud.colors is not None,
                origin=grid.origin,
            )
            point_mappings.append(mapping)
            voxel_labels.append(grid.pool_labels(cloud.labels))
            for view in views:
                view_grid = grid if view is views[0] else self.voxelize(cloud.points, view.rotation)
                view.voxel_indices.append(view_grid.voxel_indices[grid.first_point_indices] + view.voxel_count)
                view.coords.append(append_frame_index(view_grid.coords, frame_index))
                view.colors.append(cloud.gather_colors(view_grid.first_point_indices))
                view.point_features.append(self.compute_point_features(cloud, view_grid, view.rotation))
        unrotated_view, *rotated_views = map(self._concatenate_frames, views)
        labels = torch.from_numpy(np.concatenate(voxel_labels))
        return Scene(unrotated_view.inputs, labels, rotated_views, point_mappings)

    def _create_point_scene(self, frame: Frame) -> Scene:
        """The first point of each voxel represents it. The predictor creates other views from `point_inputs`."""
        cloud = frame.cloud
        inputs = PointInputs(cloud, self.config, self.info)
        grid = inputs.grid
        indices = grid.first_point_indices
        features = np.empty((len(indices), 0), np.float32)
        if len(indices) * self.info.in_channels <= MAX_SCENE_FEATURES:
            features = inputs.compute_features(
                indices, inputs.points[indices], np.eye(3), inputs.gather_colors(indices)
            )
        origin = grid.origin + inputs.offset / self.info.voxel_size
        mapping = PointMapping(grid.voxel_indices, cloud.labels, frame.finite_mask, cloud.colors is not None, origin)
        model_inputs = create_model_inputs(grid.coords, features, cloud.gather_colors(indices))
        return Scene(model_inputs, torch.from_numpy(grid.pool_labels(cloud.labels)), [], [mapping], inputs)

    def _concatenate_frames(self, view: _ViewBuffer) -> RotatedView:
        inputs = self.create_inputs(*map(np.concatenate, (view.coords, view.colors, view.point_features)))
        return RotatedView(inputs, torch.from_numpy(np.concatenate(view.voxel_indices)))
