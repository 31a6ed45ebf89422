"""The model inputs of `data.sampling=point`, in which one of a voxel's points represents it."""

from functools import cached_property

import numpy as np

from segwright.common.errors import UserError
from segwright.data.minkowski.cloud import PointCloud, normalize_colors
from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.data.minkowski.normals import estimate_normals
from segwright.data.minkowski.point_features import PointFeatures
from segwright.data.minkowski.voxelize import VoxelGrid, compute_bounds, voxelize

MAX_SENSOR_DISTANCE = 10_000  # in voxels, from the origin to the bounding box


class PointInputs:
    """Computes the features of any subset of one cloud's points, for training and for inference.

    Attributes:
        cloud: Finite points in the model's unit and the file's axes.
        points: Their coordinates (N, 3) with z up, and centered if `data.centre` is set.
        offset: What the centering subtracted, of shape (3,).
        lacks_normals: Whether the model takes normals, and `data.normals` had to replace those of the cloud.
    """

    def __init__(self, cloud: PointCloud, config: DataConfig, info: DatasetInfo) -> None:
        self.cloud = cloud
        self._config = config
        self._info = info
        self.points = np.roll(cloud.points, 2 - config.up_axis, 1)
        self.offset = self.find_origin(self.points)
        self.points -= self.offset
        self.lacks_normals = reads_normals(config, info) and cloud.normals is None

    @cached_property
    def grid(self) -> VoxelGrid:
        """The voxels of `points`."""
        return voxelize(self.points, self._info.voxel_size)

    @property
    def estimates_normals(self) -> bool:
        mode = self._config.normals
        return "normal" in self._info.features and (mode == "estimate" or (mode == "auto" and self.lacks_normals))

    def find_origin(self, points: np.ndarray) -> np.ndarray:
        """Return the center of the bottom of the bounding box of `points`, or zeros without `data.centre`."""
        if not self._config.centre:
            return np.zeros(3)
        lower, upper = compute_bounds(points)
        return np.append((lower[:2] + upper[:2]) / 2, lower[2])

    def compute_features(
        self, indices: np.ndarray, points: np.ndarray, orientation: np.ndarray, colors: np.ndarray | None
    ) -> np.ndarray:
        """Return float32 features of shape (V, in_channels).

        Args:
            indices: The V points that represent the voxels.
            points: Their transformed coordinates (V, 3). With `data.centre`, x and y are centered again.
            orientation: The orthogonal (3, 3) part of that transform, which applies to the normals.
            colors: Their float32 colors (V, 3) from 0 to 255. None gives features of 0.
        """
        features = []
        for name in self._info.features:
            if name == "xyz":
                centered_points = points - self.find_origin(points) * (1, 1, 0)
                features.append(centered_points * (self._config.xyz_per_voxel / self._info.voxel_size))
            elif name == "ones":
                features.append(np.ones((len(indices), 1)))
            elif name == "colour" and colors is not None:
                features.append(normalize_colors(colors, self._config))
            elif name == "normal" and self._normals is not None:
                features.append(self._normals[indices] @ orientation.T)
            else:
                features.append(np.zeros((len(indices), 3)))
        return np.concatenate([*features, self._point_features.compute_rows(indices)], 1, dtype=np.float32)

    def gather_colors(self, indices: np.ndarray) -> np.ndarray | None:
        """Return the argument `colors` of `compute_features`, without augmentation."""
        return None if self.cloud.colors is None else self.cloud.gather_colors(indices)

    @cached_property
    def _normals(self) -> np.ndarray | None:
        if self.estimates_normals:
            return estimate_normals(self.points, self._info.voxel_size, None if self._config.centre else np.zeros(3))
        return None if self.cloud.normals is None else np.roll(self.cloud.normals, 2 - self._config.up_axis, 1)

    @cached_property
    def _point_features(self) -> PointFeatures:
        return PointFeatures(self.cloud, self._info, self._config.up_axis)


def reads_normals(config: DataConfig, info: DatasetInfo) -> bool:
    """Return whether the model uses the normals that an input has."""
    return "normal" in info.features and config.normals in ("auto", "read")


def describe_missing_normals(config: DataConfig) -> str:
    """Return what the model gets for a cloud without normals."""
    return "estimated normals" if config.normals == "auto" else "zeros"


def check_sensor_frame(points: np.ndarray, config: DataConfig, info: DatasetInfo, source: object) -> None:
    """Raise a `UserError` that names `source` if the model takes a sensor's coordinates, and `points` are a map's."""
    if config.centre or "xyz" not in info.features:
        return
    lower, upper = compute_bounds(points[np.isfinite(points.sum(1))])
    distance = float(np.linalg.norm(np.clip(0, lower, upper)))
    if distance > MAX_SENSOR_DISTANCE * info.voxel_size:
        raise UserError(
            f"{source}: its points are {distance:,.0f} from the origin, but the model takes coordinates in the "
            "sensor's frame (data.centre=false). Subtract the sensor's position, or set data.centre=true."
        )
