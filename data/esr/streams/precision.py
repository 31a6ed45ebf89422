"""Detect event times and coordinates that their storage type has rounded."""

import math

import numpy as np

MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_MIN_SAMPLE_COUNT = 32  # fewer times may be round numbers by chance
_SPREADSHEET_DIGITS = 10  # significant digits; spreadsheets and `%g` keep at most about this many


def check_time_resolution(times: np.ndarray, unit: str, max_step_ms: float) -> None:
    """Raise ValueError if non-empty `times` are rounded to steps longer than `max_step_ms`.

    The step is that of their dtype at their magnitude. A wider dtype, or text, can also hold values that were rounded
    earlier: they are all float32 numbers, or they all end in zeros.
    """
    max_step = max_step_ms * 1000 / MICROSECONDS_PER_UNIT[unit]
    magnitude = max(abs(float(times.min())), abs(float(times.max())))
    if not 0 < magnitude < float(np.finfo(np.float32).max):
        return
    step = get_dtype_step(times.dtype, magnitude)
    cause = f"are stored as {times.dtype.name}"
    if step <= max_step and len(times) >= _MIN_SAMPLE_COUNT:
        sample = times[:: max(len(times) // 1024, 1)].astype(np.float64)
        float32_step = get_dtype_step(np.dtype(np.float32), magnitude)
        decimal_step = 10.0 ** (math.floor(math.log10(magnitude)) + 1 - _SPREADSHEET_DIGITS)
        if float32_step > max_step and (sample.astype(np.float32) == sample).all():
            step = float32_step
            cause = "were rounded to float32"
        elif decimal_step > max_step and (sample % decimal_step == 0).all():
            step = decimal_step
            cause = f"were rounded to {_SPREADSHEET_DIGITS} or fewer digits"
    if step > max_step:
        raise ValueError(
            f"its times {cause}, which at {magnitude:.6g} {unit} gives steps of at least"
            f" {step * MICROSECONDS_PER_UNIT[unit] / 1000:,.6g} ms. Export them again as int64 or float64, or subtract"
            f" the first time before the conversion. To accept them, raise stream.max_time_step_ms ({max_step_ms:g})"
        )


def check_coordinate_resolution(coordinates: np.ndarray) -> None:
    """Raise ValueError if the dtype of non-empty `coordinates` cannot distinguish neighboring pixels."""
    if coordinates.dtype.kind == "f" and coordinates.itemsize == 2 and 2048 < coordinates.max() < np.inf:
        raise ValueError("its x or y exceeds 2,048 and is stored as float16, which rounds it. Export it as an integer")


def get_dtype_step(dtype: np.dtype, magnitude: float) -> float:
    """Return the distance between consecutive values of `dtype` near `magnitude`."""
    return float(np.spacing(dtype.type(magnitude))) if dtype.kind == "f" else 1.0
