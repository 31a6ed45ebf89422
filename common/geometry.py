"""Geometry that readers and models share: a voxel grid around a camera, and rigid transforms."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from segwright.common.config import Config

MAX_MAP_CELLS = 100_000_000  # of a top-down map, predicted or labeled


class Grid(Config):
    """A box of voxels in a camera's frame: x right, y down, z forward. Seen from above, row = z and column = x."""

    cells: int = Field(default=200, ge=8, le=2000)
    """The cells along x, and along z."""
    reach: PositiveFloat = 50
    """Half the grid's extent along x and z, in meters."""
    heights: int = Field(default=8, ge=1, le=64)
    """The cells along y."""
    top: float = -4
    """The grid's upper limit, in meters below the camera."""
    bottom: float = 6
    """The grid's lower limit, in meters below the camera."""

    @model_validator(mode="after")
    def _check_height_range(self) -> Self:
        if self.top >= self.bottom:
            raise ValueError(f"y points down, so top={self.top:g} must be less than bottom={self.bottom:g}")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.cells, self.heights, self.cells

    @property
    def cells_per_meter(self) -> float:
        return self.cells / (2 * self.reach)

    def to_grid_coordinates(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        """Convert points (..., xyz) in meters to continuous grid coordinates, with cell centers at integers."""
        corner = np.array([-self.reach, self.top, -self.reach])
        scale = self.cells_per_meter, self.heights / (self.bottom - self.top), self.cells_per_meter
        return np.asarray((points - corner) * scale - 0.5)

    def get_cell_centers(self) -> NDArray[np.float64]:
        """Return the (cells,) positions of the cell centers in meters, which are the same along x and z."""
        return (np.arange(self.cells, dtype=np.float64) + 0.5) / self.cells_per_meter - self.reach


def is_rigid_transform(matrix: np.ndarray) -> bool:
    """Return whether a 4×4 matrix is a rotation followed by a translation."""
    rotation = matrix[:3, :3]
    if not (np.abs(rotation) < 2).all():  # the product below could overflow
        return False
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) and np.linalg.det(rotation) > 0
    return bool(is_rotation and np.allclose(matrix[3], [0, 0, 0, 1]))
