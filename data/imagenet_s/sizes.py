"""Read image sizes from file headers, and check them against mask sizes."""

from collections.abc import Sequence
from pathlib import Path

from segwright.common.errors import UserError
from segwright.data.imagenet_s.samples import ImageMaskPair
from segwright.data.io.images import read_image_header

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


def read_image_size(path: Path, apply_exif: bool) -> tuple[int, int]:
    """Return the (height, width) that the decoded image will have. Only the header is read."""
    (height, width), orientation = read_image_header(path)
    if apply_exif and orientation in _TRANSPOSING_ORIENTATIONS:
        return width, height
    return height, width


def check_mask_size(pair: ImageMaskPair, image_size: Sequence[int], mask_size: Sequence[int], apply_exif: bool) -> None:
    """Raise a `UserError` unless the two sizes, each (height, width), are equal."""
    image_height, image_width = image_size
    mask_height, mask_width = mask_size
    if (image_height, image_width) == (mask_height, mask_width):
        return
    remedy = "Resize or redraw the mask." if pair.shapes is None else "Restore the image that was annotated."
    if (image_height, image_width) == (mask_width, mask_height):
        _, orientation = read_image_header(pair.image_path)
        if orientation in _TRANSPOSING_ORIENTATIONS:
            remedy = f"The image has an EXIF rotation. The sizes match with data.exif={str(not apply_exif).lower()}."
    raise UserError(
        f"{pair.mask_path}: is {mask_width}×{mask_height}, but {pair.image_path} is {image_width}×{image_height}. "
        f"{remedy}"
    )
