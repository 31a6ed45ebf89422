"""Convert pixels of more than 8 bits to 8 bits."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BeforeValidator

# Without a configured range, an image must use more than 14 bits: sensors store 10, 12 or 14 bits in 16-bit files.
MIN_PEAK = 2**14
MIN_SPAN = 2**12  # 16 levels after the conversion; thermal images have a large offset and a smaller span
_WIDENING_FACTOR = 257  # maps 255 to 65,535


class UnknownRangeError(Exception):
    """The pixel values do not reveal which of them are black and white."""


def _split_text(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _check_order(value_range: tuple[float, float]) -> tuple[float, float]:
    if value_range[0] >= value_range[1]:
        raise ValueError("expected [BLACK, WHITE] with BLACK below WHITE")
    return value_range


ValueRange = Annotated[tuple[float, float], BeforeValidator(_split_text), AfterValidator(_check_order)]


def scale_to_8_bits(pixels: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Return integer or float `pixels` as uint8.

    Args:
        pixels: Of any shape. NaN becomes black.
        value_range: The values of black and white. Values outside it are clipped. None stands for all 16 bits, and
            `UnknownRangeError` is raised if that is implausible.
    """
    if value_range is None:
        _check_16_bit_range(pixels)
        return (pixels >> 8).astype(np.uint8)
    black, white = value_range
    offsets = np.nan_to_num(pixels.astype(np.float32)).clip(black, white) - black
    if pixels.dtype.kind == "f":
        return np.asarray(np.rint(offsets * 255 / (white - black)), np.uint8)
    # Bins of equal width, so that [0, 65535] gives the high byte. A narrow range is stretched to reach 255.
    scale = max(256 / (white - black + 1), 255 / (white - black))
    return np.asarray(offsets * scale, np.uint8)


def _check_16_bit_range(pixels: np.ndarray) -> None:
    if pixels.dtype.kind == "f":
        finite_values = np.nan_to_num(pixels)
        raise UnknownRangeError(f"its pixels are floats from {finite_values.min():g} to {finite_values.max():g}")
    minimum = int(pixels.min())
    maximum = int(pixels.max())
    if minimum >= 0 and maximum < 2**16:
        uses_16_bits = maximum >= MIN_PEAK and (maximum - minimum >= MIN_SPAN or maximum == minimum)
        if uses_16_bits or not (pixels % _WIDENING_FACTOR).any():
            return
    raise UnknownRangeError(f"its values run from {minimum} to {maximum}, not over 8 or 16 bits")
