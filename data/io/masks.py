"""Read label masks, whose pixels are gray levels, palette indices or colors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.io.images import (
    apply_exif_orientation,
    get_exif_orientation,
    has_16_bit_channels,
    open_image,
    read_16_bit_channels,
)

WHITE = 0xFFFFFF
GRAY_STEP = 0x010101  # a gray level times this is its color 0xRRGGBB


@dataclass(frozen=True)
class StoredMask:
    """The pixels of a mask file. Every array except `palette` has the shape (height, width).

    Attributes:
        channels: The gray levels or palette indices, or else the red, green and blue values.
        palette: The color 0xRRGGBB of each index, of shape (256,). A 1-bit file has black and white.
        alpha: The opacity, if the file has an alpha channel.
    """

    path: Path
    channels: tuple[np.ndarray, ...]
    palette: np.ndarray | None = None
    alpha: np.ndarray | None = None

    def decode_ids(self) -> np.ndarray | None:
        """Return each pixel's gray level, palette index or red + 256 × green as uint16. None means a color mask."""
        if len(self.channels) == 1:
            ids = self.channels[0].astype(np.uint16)
        else:
            red, green, blue = self.channels
            if not blue.any():
                ids = (green.astype(np.uint16) << 8) | red
            elif (red != green).any() or (red != blue).any():
                return None
            else:
                ids = red.astype(np.uint16)
        if self.alpha is not None and np.ptp(self.alpha) > 0 and np.ptp(ids) == 0:
            raise UserError(
                f"{self.path}: has the value {ids.flat[0]} everywhere, and its labels are only in the alpha channel. "
                "Save that channel as a grayscale image."
            )
        return ids

    def decode_colors(self) -> np.ndarray:
        """Return each pixel's color 0xRRGGBB as uint32. Transparent pixels are black."""
        colors: np.ndarray
        if self.palette is not None:
            colors = self.palette.take(self.channels[0])
        elif len(self.channels) == 1:
            colors = self.channels[0].astype(np.uint32) * GRAY_STEP
        else:
            colors = _pack_colors(*self.channels)
        return colors if self.alpha is None else np.where(self.alpha > 0, colors, 0)


def read_stored_mask(path: Path, exif: bool) -> StoredMask:
    """Read a lossless mask. If `exif` is true, its EXIF orientation is applied."""
    with open_image(path, "a mask") as image:
        if image.format in ("JPEG", "MPO") or image.mode == "CMYK":
            raise UserError(
                f"{path}: a {image.format} file in mode {image.mode} does not hold exact ids. Export the mask again "
                "as a grayscale, palette or RGB PNG."
            )
        if has_16_bit_channels(image):
            bands = [Image.fromarray(_get_gray_levels(read_16_bit_channels(image)))]
        else:
            bands = list(image.split())
        orientation = get_exif_orientation(image) if exif else 1
        channels = [np.asarray(apply_exif_orientation(band, orientation)) for band in bands]
        alpha = channels.pop() if len(channels) in (2, 4) else None
        if channels[0].itemsize > 1 and (channels[0] != channels[0].clip(0, 2**16 - 1).round()).any():
            raise ValueError("it has values that are not integers from 0 to 65,535")
        return StoredMask(path, tuple(channels), _get_palette(image), alpha)


def read_mask(path: Path, exif: bool) -> np.ndarray:
    """Return the result of `StoredMask.decode_ids`. A color mask is an error."""
    ids = read_stored_mask(path, exif).decode_ids()
    if ids is None:
        raise UserError(f"{path}: holds colours, not ids. Name the colors in a table, and set data.class_file to it.")
    return ids


def read_binary_mask(path: Path) -> np.ndarray:
    """Return whether each pixel is neither black nor transparent, as a boolean array of shape (height, width)."""
    mask = read_stored_mask(path, exif=False)
    is_set = mask.decode_colors() != 0
    if mask.palette is not None:
        # Index 0 is the background in any color, unless an optimizer has moved black to a later index.
        indices = mask.channels[0]
        has_moved_black = mask.palette[0] != 0 and not is_set.all()
        is_all_white = mask.palette[0] == WHITE and not indices.any()
        if not (has_moved_black or is_all_white):
            is_set = indices != 0
    if mask.alpha is not None and not is_set.any() and np.ptp(mask.alpha) > 0:
        raise UserError(f"{path}: is black, and its shapes are only in the alpha channel. Draw them in white.")
    return np.asarray(is_set)


def find_distinct_values(mask: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values of `mask`."""
    # Masks consist of long runs, so sorting one value per run is much faster than sorting every pixel.
    pixels = mask.ravel()
    run_values = pixels[1:][pixels[1:] != pixels[:-1]]
    return np.unique(np.append(run_values, pixels[0]))


def format_color(color: int) -> str:
    """Return the color 0xRRGGBB as "(red, green, blue)"."""
    return str(tuple(color.to_bytes(3)))


def _pack_colors(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    return np.asarray((red.astype(np.uint32) << 16) | (green.astype(np.uint32) << 8) | blue)


def _get_palette(image: Image.Image) -> np.ndarray | None:
    if image.mode not in ("1", "P", "PA"):
        return None
    palette = np.zeros(256, np.uint32)
    if image.mode == "1":
        palette[1:] = WHITE
        return palette
    entries = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    palette[: len(entries)] = _pack_colors(*entries.T)
    return palette


def _get_gray_levels(pixels: np.ndarray) -> np.ndarray:
    if (pixels != pixels[..., :1]).any():
        raise ValueError("it has 16-bit colors, and a mask has 8-bit colors or one 16-bit channel")
    return np.ascontiguousarray(pixels[..., 0])
