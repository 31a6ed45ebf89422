"""The units that a table's header can state, with their factors to meters, meters per second, radians and seconds."""

import math
import re
from collections.abc import Mapping


def _expand_spellings(factors: Mapping[str, float]) -> dict[str, float]:
    return {spelling: factor for spellings, factor in factors.items() for spelling in spellings.split()}


LENGTH_UNITS = _expand_spellings(
    {
        "m meter meters metre metres": 1,
        "dm": 0.1,
        "cm centimeter centimeters centimetre centimetres": 0.01,
        "mm millimeter millimeters millimetre millimetres": 0.001,
        "um": 1e-6,
        "km kilometer kilometers kilometre kilometres": 1000,
        "in inch inches": 0.0254,
        "ft foot feet": 0.3048,
        "ftus usft us-ft": 1200 / 3937,
    }
)
SPEED_UNITS = _expand_spellings(
    {
        "m/s m/sec mps m_s ms-1 ms^-1": 1,
        "cm/s": 0.01,
        "mm/s": 0.001,
        "km/h kmh km_h kph kmph": 1 / 3.6,
        "mph": 0.44704,
        "ft/s": 0.3048,
        "kn kt knots": 1852 / 3600,
    }
)
ANGLE_UNITS = _expand_spellings({"rad radian radians": 1, "deg degree degrees °": math.pi / 180})
TIME_UNITS = _expand_spellings(
    {
        "h hours": 3600,
        "min minutes": 60,
        "s sec secs second seconds": 1,
        "ms msec millisecond milliseconds": 1e-3,
        "us usec microsecond microseconds": 1e-6,
        "ns nsec nanosecond nanoseconds": 1e-9,
    }
)
DECIBEL_UNITS = _expand_spellings({"dbsm dbm2 dbm^2 db": 1})
AREA_UNITS = _expand_spellings({"m2 m^2 sqm": 1})
PIXEL_UNITS = _expand_spellings({"px pixel pixels": 1})
NO_UNITS = _expand_spellings({"- 1": 1})
ALL_UNITS = frozenset().union(
    LENGTH_UNITS, SPEED_UNITS, ANGLE_UNITS, TIME_UNITS, DECIBEL_UNITS, AREA_UNITS, PIXEL_UNITS
)


def normalize_unit(text: str) -> str:
    """Return the spelling that this module's tables use: `[µs]` becomes `us`, and `in m²` becomes `m2`."""
    text = re.sub(r"^in\s+|[\s\[\]()]", "", text.lower().strip(" []()"))
    return re.sub("[µμ]", "u", text).replace("²", "2").replace("⁻¹", "-1")
