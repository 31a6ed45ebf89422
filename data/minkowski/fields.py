"""Numeric fields as model inputs: finding them in a file, checking their values, and scaling them."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from segwright.common.errors import UserError, format_list

type FieldScaling = Mapping[str, tuple[float, float]]  # field name → (offset, scale), in the order of the channels

AUTO = "auto"
# The only fields that `data.fields=auto` selects, with their spellings in lowercase letters and digits.
SENSOR_FIELDS = {
    "intensity": ("intensity", "intensities", "remission", "strength"),
    "return_number": ("returnnumber", "returnnum"),
    "number_of_returns": ("numberofreturns", "numreturns"),
    "nir": ("nir", "infrared", "nearinfrared"),
}
_MAX_MAGNITUDE_RATIO = 10  # sensors have 8, 12 or 16 bits, which differ by factors of 16
_MAX_FULL_RANGE_RATIO = 32  # of a field's full range to its magnitude
MIN_CHECKED_POINTS = 100
INFERRED_FIELD_LIMIT = 8  # in standard deviations; outliers would otherwise dominate the means over neighborhoods
_CENTRAL_QUANTILES = (0.05, 0.95)
_MAX_INLIER_DISTANCE = 3  # from the range between those quantiles, in widths of that range
_UNCLIPPED_FRACTION = 0.999  # of the distinct values of a field outside `SENSOR_FIELDS`


def find_field(columns: Mapping[str, Any], name: str) -> np.ndarray | None:
    """Return the column `name` of lowercase `columns`, also under a spelling such as `scalar_return number`."""
    if name in columns:
        return np.asarray(columns[name])
    key = _normalize_name(name)
    spellings = _get_sensor_spellings(name) or (key,)
    return next((np.asarray(columns[title]) for title in columns if key and _normalize_name(title) in spellings), None)


def _get_sensor_spellings(name: str) -> tuple[str, ...]:
    """Return the entry of `SENSOR_FIELDS` that contains `name`, or () for any other field."""
    return next((spellings for spellings in SENSOR_FIELDS.values() if _normalize_name(name) in spellings), ())


def _normalize_name(name: str) -> str:
    return re.sub(r"^scalar_|[\W_]", "", name)


def is_numeric_column(values: np.ndarray, point_count: int) -> bool:
    return values.dtype.kind in "biuf" and values.shape == (point_count,)


def stack_fields(columns: Mapping[str, Any], names: Collection[str], point_count: int, source: object) -> np.ndarray:
    """Return the fields `names` as float64 of shape (point_count, len(names)). Errors start with `source`."""
    fields = np.empty((point_count, len(names)))
    if not point_count:
        return fields
    found_fields = {name: find_field(columns, name) for name in names}
    if missing_names := [name for name, values in found_fields.items() if values is None]:
        raise UserError(
            f"{source}: has no field {format_list(missing_names, 20)}, which the model takes as input (data.fields); "
            f"its fields are {format_list(list(columns), 30) or 'none'}. Provide the missing values, or train a model "
            "without them, as with data.fields=[]."
        )
    for index, (name, values) in enumerate(found_fields.items()):
        if values is None or not is_numeric_column(values, point_count):
            raise UserError(f"{source}: its field {name} is not one number for each point. Remove it from data.fields.")
        fields[:, index] = values
    return fields


def remove_outliers(values: np.ndarray) -> np.ndarray:
    """Return the finite `values` (N > 0,) without those far outside their central range, such as saturated returns."""
    lower, upper = np.quantile(values, _CENTRAL_QUANTILES)
    margin = _MAX_INLIER_DISTANCE * (upper - lower)
    inliers = np.asarray(values[(values >= lower - margin) & (values <= upper + margin)])
    # Beside a constant, the rare values are the only information, as in the return numbers of open terrain.
    return inliers if np.ptp(inliers) else values


def compute_moments(name: str, values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the variance by which the finite `values` (N > 0,) of the field `name` are scaled.

    They leave out the outliers. Outside `SENSOR_FIELDS`, a long tail may be the signal, as in heights above mostly bare
    ground, so the variance is raised until clipping to `INFERRED_FIELD_LIMIT` keeps the tail's values distinct.
    """
    inliers = remove_outliers(values)
    mean, variance = float(inliers.mean()), float(inliers.var())
    if _get_sensor_spellings(name):
        return mean, variance
    distances = np.abs(np.unique(values) - mean)  # a no-data value counts once, however often it occurs
    max_distance = float(np.quantile(distances, _UNCLIPPED_FRACTION, method="lower"))
    return mean, max(variance, (max_distance / INFERRED_FIELD_LIMIT) ** 2)


def is_expected_range(mean: float, magnitude: float, offset: float, scale: float) -> bool:
    """Return whether values with this `mean` and root mean square can have the range that a scaling was made for.

    With an `offset` of 0, `scale` is taken for the full range, as in the 255 of nuScenes, which few values reach.
    """
    magnitude_ratio = magnitude / math.hypot(offset, scale)
    if not offset:
        return 1 / _MAX_FULL_RANGE_RATIO <= magnitude_ratio <= _MAX_MAGNITUDE_RATIO
    # A few saturated returns dominate the magnitude, and the mean of a signed field may be near 0. Either may agree.
    return any(1 / _MAX_MAGNITUDE_RATIO <= ratio <= _MAX_MAGNITUDE_RATIO for ratio in (magnitude_ratio, mean / offset))


def check_sensor_fields(fields: np.ndarray, scaling: FieldScaling, source: object) -> None:
    """Raise `UserError` if a column of `fields` (N, F) in `SENSOR_FIELDS` is empty or has an unexpected range."""
    if len(fields) < MIN_CHECKED_POINTS:
        return
    for values, (name, (offset, scale)) in zip(fields.T, scaling.items(), strict=True):
        if not _get_sensor_spellings(name):
            continue
        finite_values = values[np.isfinite(values)]
        if not finite_values.any():
            raise UserError(
                f"{source}: its field {name}, which the model takes as input (data.fields), has only zeros or NaN. "
                "Export the cloud with that field, or train a model without it. data.check_fields=false accepts it."
            )
        if _has_expected_range(finite_values, offset, scale):  # older weights were scaled with their outliers
            continue
        inliers = remove_outliers(finite_values)
        if not _has_expected_range(inliers, offset, scale):
            magnitude = math.sqrt(np.square(inliers).mean())
            suggestion = f"data.field_scaling.{name}=[{inliers.mean():.3g}, {inliers.std():.3g}]"
            raise UserError(
                f"{source}: its field {name} has values of about {magnitude:.3g}, but the model expects about "
                f"{math.hypot(offset, scale):.3g}, so their bit depths probably differ. Give the offset and scale for "
                f"this range, as in '{suggestion}', or set data.check_fields=false."
            )


def _has_expected_range(values: np.ndarray, offset: float, scale: float) -> bool:
    return is_expected_range(float(values.mean()), math.sqrt(np.square(values).mean()), offset, scale)


def scale_fields(fields: np.ndarray, scaling: FieldScaling, limit: float) -> np.ndarray:
    """Return float32 (value - offset) / scale for `fields` (N, F), clipped to ±`limit`; 0 for a non-finite value."""
    offsets, scales = np.array(list(scaling.values())).reshape(-1, 2).T
    scaled = np.nan_to_num((fields - offsets) / scales, copy=False, posinf=0, neginf=0)
    return np.asarray(scaled.clip(-limit, limit, out=scaled), np.float32)
