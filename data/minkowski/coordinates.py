"""Linear units of coordinates, and the guards against degrees, another unit and too coarse a storage type."""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np
import scipy
from pydantic import PositiveFloat

from segwright.common.errors import UserError
from segwright.data.io.units import LENGTH_UNITS

_UnitName = Literal["m", "cm", "mm", "ft", "us-ft"]
LinearUnit = _UnitName | PositiveFloat  # a number is the unit's length in meters
_METERS_PER_UNIT: dict[LinearUnit, float] = {name: LENGTH_UNITS[name] for name in get_args(_UnitName)}
_SAMPLE_SIZE = 10_000  # points on which the guards are evaluated
_MIN_POINT_COUNT = 10  # fewer points have no meaningful extent
_MIN_ROUNDED_POINT_COUNT = 32  # fewer coordinates may be round numbers by chance
_MIN_DETECTED_STEP = 0.1  # published aerial scans have finer steps from such rounding
_MIN_STEPS_PER_VOXEL = 4
_MAX_SPACING_IN_VOXELS = 16  # the coarsest stride of the U-Nets; beyond it, no point has a neighbor
_MAX_USUAL_LAS_SCALE = 0.025
_OVERRIDE_HINT = "To use the coordinates as they are, set data.check_coordinates=false."


class CoordinateStorage(NamedTuple):
    """What a file states about its coordinates. Each tuple has one entry for each of x, y and z."""

    units: tuple[float, ...] = ()  # in meters; empty if the file does not state them
    is_geographic: bool = False  # whether its CRS is in longitude and latitude
    scales: tuple[float, ...] = ()  # of coordinates stored as scaled integers
    dtypes: tuple[np.dtype, ...] = ()


class Resolution(NamedTuple):
    """The smallest representable difference between coordinates along one axis."""

    step: float  # in the file's unit
    axis: int
    storage_name: str
    is_scaled_integer: bool


def get_unit_length(unit: LinearUnit) -> float:
    """Return the length of `unit` in meters."""
    return _METERS_PER_UNIT[unit] if isinstance(unit, str) else unit


def get_unit_name(length: float) -> LinearUnit:
    """Return the name of the unit of `length` meters, or `length` if it has none."""
    names = (name for name, meters in _METERS_PER_UNIT.items() if math.isclose(meters, length, rel_tol=1e-7))
    return next(names, length)


def compute_unit_factors(
    storage: CoordinateStorage, unit: LinearUnit | None, input_unit: LinearUnit | None
) -> np.ndarray:
    """Return the factors (3,) that convert a file's x, y and z to `unit`. They are 1 if either unit is unknown.

    Args:
        storage: The units that the file states.
        unit: The model's unit.
        input_unit: The unit of a file that states none.
    """
    if unit is None:
        return np.ones(3)
    file_units = [get_unit_name(length) for length in storage.units] or [input_unit or unit] * 3
    return np.array([get_unit_length(file_unit) / get_unit_length(unit) for file_unit in file_units])


def check_not_geographic(points: np.ndarray, storage: CoordinateStorage, source: object) -> None:
    """Raise `UserError` if x and y of `points` (N, 3) are longitude and latitude. Its message starts with `source`."""
    sample = _sample_finite_points(points)
    if not len(sample):
        return
    lower, upper = np.quantile(sample, [0.01, 0.99], axis=0)  # robust to placeholder points at the origin
    magnitudes = np.maximum(np.abs(lower), np.abs(upper))[:2]
    if magnitudes.min() > 90 or magnitudes.max() > 360:  # reprojected files often keep an outdated CRS
        return
    if storage.is_geographic:
        evidence = "its CRS is geographic"
    elif len(sample) >= _MIN_POINT_COUNT and _has_geographic_shape(sample, upper - lower, len(points)):
        evidence = "x spans {:.2g}, y {:.2g} and z {:.2g}".format(*(upper - lower))
    else:
        return
    raise UserError(
        f"{source}: x and y are longitude and latitude in degrees ({evidence}), but voxels need one linear unit on all "
        f"axes. Reproject the points to a projected CRS such as UTM. {_OVERRIDE_HINT}"
    )


def check_unconverted_unit(
    points: np.ndarray, point_count: int, storage: CoordinateStorage, voxel_size: float, source: object
) -> None:
    """Raise `UserError` if a model of unknown unit evidently has another one than `storage` states.

    `points` (N, 3) are all `point_count` points of the cloud, or a uniform sample of them.
    """
    sample = _sample_finite_points(points) if storage.units else points[:0]
    if len(sample) < _MIN_POINT_COUNT:
        return
    _, width, length = np.sort(np.ptp(np.quantile(sample, [0.01, 0.99], axis=0), axis=0))
    spacing = math.sqrt(width * length / point_count)
    # Thinned aerial scans in meters or feet are legitimately sparse.
    if storage.units[0] <= _METERS_PER_UNIT["cm"] and spacing > _MAX_SPACING_IN_VOXELS * voxel_size:
        evidence = f"its points are about {spacing:.3g} apart"
    elif 0 < length < voxel_size:
        evidence = f"it spans only {length:.3g}"
    else:
        return
    raise UserError(
        f"{source}: its unit is {get_unit_name(storage.units[0])}, and the model's unit is unknown but seems to "
        f"differ: {evidence}, and a voxel has size {voxel_size:.3g}. Set data.unit to the unit of the training data, "
        f"such as data.unit=m. {_OVERRIDE_HINT}"
    )


def measure_resolutions(points: np.ndarray, storage: CoordinateStorage) -> list[Resolution]:
    """Return the resolution of each axis of `points` (N, 3) that is stored in scaled integers or in a float type."""
    sample = _sample_finite_points(points)
    if len(sample) < 2:
        return []
    if storage.scales:
        return [Resolution(scale, axis, "its LAS scale", True) for axis, scale in enumerate(storage.scales)]
    magnitudes = np.median(np.abs(sample), 0)
    resolutions = [
        Resolution(float(np.spacing(dtype.type(magnitudes[axis]))), axis, dtype.name, False)
        for axis, dtype in enumerate(storage.dtypes)
        if dtype.kind == "f"
    ]
    return resolutions + _detect_earlier_rounding(sample, magnitudes)


def check_resolutions(resolutions: list[Resolution], voxel_sizes: np.ndarray, source: object) -> None:
    """Raise `UserError` if rounding has moved points by a large fraction of `voxel_sizes` (3,), in the file's unit."""
    for step, axis, storage_name, is_scaled_integer in sorted(resolutions, reverse=True):
        # Dense scans are commonly stored with a scale of 0.01, which then determines their point spacing.
        is_usual_scale = is_scaled_integer and step <= _MAX_USUAL_LAS_SCALE
        max_step = voxel_sizes[axis] if is_usual_scale else voxel_sizes[axis] / _MIN_STEPS_PER_VOXEL
        if step > max_step:
            remedy = "with a finer scale" if is_scaled_integer else "as float64, or with an offset subtracted first"
            raise UserError(
                f"{source}: the precision of its coordinates is too coarse: {storage_name} rounds {'xyz'[axis]} to "
                f"steps of {step:.3g}, and a voxel has size {voxel_sizes[axis]:.3g}. Export the points from their "
                f"source again {remedy}. {_OVERRIDE_HINT}"
            )


def _detect_earlier_rounding(sample: np.ndarray, magnitudes: np.ndarray) -> list[Resolution]:
    """Return the resolution of the largest axis if its values passed through float32 or `%g` before they were stored.

    Such rounding is finer on the second largest axis, whereas a raster has the same step on both.
    """
    _, other_axis, axis = map(int, magnitudes.argsort())
    if len(sample) < _MIN_ROUNDED_POINT_COUNT or not 0 < magnitudes[axis] < np.finfo(np.float32).max:
        return []
    steps = {
        "text with 6 digits": 10.0 ** (math.floor(math.log10(magnitudes[axis])) - 5),
        "an earlier conversion to float32": float(np.spacing(np.float32(magnitudes[axis]))),
    }
    for storage_name, step in steps.items():
        if step > _MIN_DETECTED_STEP and not (sample[:, axis] % step).any() and (sample[:, other_axis] % step).any():
            return [Resolution(step, axis, storage_name, False)]
    return []


def _has_geographic_shape(sample: np.ndarray, extents: np.ndarray, point_count: int) -> bool:
    """A degree is about 100 km, so a cloud in degrees is far taller than wide, or tiny for its distance from 0."""
    width = extents[:2].max()
    height = extents[2]
    if extents[:2].min() == 0 or width > 10:
        return False
    if height > 1000 * width:
        return True
    is_dense = math.sqrt(extents[0] * extents[1] / point_count) < 1e-4  # horizontal spacing; 11 m in degrees
    if height <= 50 * width:
        return bool(is_dense and width < 0.01 and np.abs(np.median(sample[:, :2], 0)).max() > 1000 * width)
    # Horizontal neighbors have similar heights on terrain, but unrelated ones on a pole or in a shaft.
    _, neighbor_indices = scipy.spatial.KDTree(sample[:, :2]).query(sample[:, :2], 2)
    height_differences = np.abs(np.diff(sample[neighbor_indices, 2]))
    return bool(is_dense or np.median(height_differences) < 0.1 * height)


def _sample_finite_points(points: np.ndarray) -> np.ndarray:
    if len(points) > _SAMPLE_SIZE:  # random rather than strided, which could select one column of an organized cloud
        points = points[np.random.default_rng(0).choice(len(points), _SAMPLE_SIZE, replace=False)]
    return np.asarray(points[np.isfinite(points).all(1)])
