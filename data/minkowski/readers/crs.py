"""The linear units that the coordinate reference system (CRS) of a LAS file states, in WKT or in GeoTIFF keys."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from pyproj.exceptions import CRSError

from segwright.data.minkowski.coordinates import CoordinateStorage

# Key ids of OGC GeoTIFF 1.1
_MODEL_TYPE_KEY = 1024
_GEODETIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_PROJECTED_UNIT_KEY = 3076
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099
_GEOGRAPHIC_MODEL_TYPE = 2


def read_las_storage(header: Any) -> CoordinateStorage:
    """Return the scales and the units of a `laspy.LasHeader`. A CRS that is absent or invalid gives no units.

    `header.parse_crs` does not suffice: it ignores the unit keys, which override the unit of an EPSG code, and it
    returns the geographic base of a user-defined projection.
    """
    wkt_crs = None
    keys: dict[int, int] = {}
    for record in [*header.vlrs, *(header.evlrs or [])]:
        if isinstance(record, WktCoordinateSystemVlr):
            wkt_crs = wkt_crs or _parse_crs(record.string)
        elif isinstance(record, GeoKeyDirectoryVlr):
            keys |= {key.id: key.value_offset for key in record.geo_keys if key.tiff_tag_location == 0}

    horizontal_unit = _get_axis_unit(wkt_crs, is_vertical=False)
    horizontal_unit = horizontal_unit or _get_key_unit(keys, _PROJECTED_UNIT_KEY, _PROJECTED_CRS_KEY)
    vertical_unit = _get_axis_unit(wkt_crs, is_vertical=True)
    vertical_unit = vertical_unit or _get_key_unit(keys, _VERTICAL_UNIT_KEY, _VERTICAL_CRS_KEY)
    if wkt_crs:
        is_geographic = wkt_crs.is_geographic
    elif _MODEL_TYPE_KEY in keys:
        is_geographic = keys[_MODEL_TYPE_KEY] == _GEOGRAPHIC_MODEL_TYPE
    else:
        is_geographic = _GEODETIC_CRS_KEY in keys and _PROJECTED_CRS_KEY not in keys

    units: tuple[float, ...] = ()
    if horizontal_unit and not is_geographic:
        units = (horizontal_unit, horizontal_unit, vertical_unit or horizontal_unit)
    return CoordinateStorage(units, is_geographic, tuple(header.scales.tolist()))


def _get_key_unit(keys: dict[int, int], unit_key: int, crs_key: int) -> float | None:
    unit = _read_epsg_units().get(str(keys.get(unit_key)))
    if unit or crs_key not in keys:
        return unit
    return _get_axis_unit(_parse_crs(f"EPSG:{keys[crs_key]}"), is_vertical=crs_key == _VERTICAL_CRS_KEY)


def _get_axis_unit(crs: pyproj.CRS | None, *, is_vertical: bool) -> float | None:
    if crs is None or crs.is_geographic:
        return None
    axes = [axis for axis in crs.axis_info if (axis.direction in ("up", "down")) == is_vertical]
    return axes[0].unit_conversion_factor if axes else None


def _parse_crs(text: str) -> pyproj.CRS | None:
    with suppress(CRSError):
        return pyproj.CRS.from_string(text)
    return None


@lru_cache(maxsize=1)
def _read_epsg_units() -> dict[str, float]:
    """Return the length in meters of each linear unit, by EPSG code."""
    units = pyproj.database.get_units_map(auth_name="EPSG", category="linear")
    return {unit.code: unit.conv_factor for unit in units.values()}
