"""The input channels that follow `data.features`: the scaled `data.fields`, and then `data.geometry`."""

import numpy as np

from segwright.data.minkowski.cloud import PointCloud
from segwright.data.minkowski.config import DatasetInfo
from segwright.data.minkowski.fields import scale_fields
from segwright.data.minkowski.geometry import LocalGeometry


class PointFeatures:
    """Computes the channels of any subset of a cloud's points. They do not depend on the subset.

    Args:
        cloud: Finite points in the model's unit, with the fields of `info`.
        info: Gives the fields' scaling, the voxel size and whether to describe the geometry.
        up_axis: The index of the vertical axis.
        transform: A linear map of shape (3, 3), which is applied to the points first.
    """

    def __init__(self, cloud: PointCloud, info: DatasetInfo, up_axis: int, transform: np.ndarray | None = None) -> None:
        self._channel_count = info.point_channels
        fields = np.empty((len(cloud.points), 0)) if cloud.fields is None else cloud.fields
        self._attributes = scale_fields(fields, info.fields, info.field_limit)
        self._geometry = None
        if info.geometry and len(cloud.points):
            if info.has_returns:
                columns = dict(zip(info.fields, fields.T, strict=True))
                has_later_return = columns["return_number"] < columns["number_of_returns"]
                self._attributes = np.column_stack([self._attributes, has_later_return.astype(np.float32)])
            matrix = np.roll(np.eye(3) if transform is None else transform, 2 - up_axis, 0)  # the up axis becomes z
            self._geometry = LocalGeometry(cloud.points @ (matrix.T / info.voxel_size), self._attributes)

    def compute_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return float32 values of shape (len(indices), `DatasetInfo.point_channels`)."""
        if not len(indices):
            return np.empty((0, self._channel_count), np.float32)
        if self._geometry is None:
            return np.asarray(self._attributes[indices])
        return np.concatenate([self._attributes[indices], self._geometry.describe_points(indices)], 1)
