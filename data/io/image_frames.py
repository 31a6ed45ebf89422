"""Find the pages or frames of an image file, as opposed to its embedded previews."""

from collections.abc import Iterator
from itertools import count, islice

from PIL import Image, ImageSequence, MpoImagePlugin, TiffImagePlugin

_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_OVERVIEW_OR_MASK_BITS = 0b101
_MPO_ENTRIES_TAG = 0xB002


def has_further_frames(image: Image.Image) -> bool:
    """Return whether the newly opened `image` has more than one picture. It stays at its first frame."""
    if not getattr(image, "is_animated", False):  # Pillow defines it only for formats that can have several frames
        return False
    if isinstance(image, MpoImagePlugin.MpoImageFile):
        # Phones add thumbnails, depth maps and gain maps. Stereo and panorama frames have a type of their own.
        entries = (image.mpinfo or {})[_MPO_ENTRIES_TAG]
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries[1:])
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    try:
        return next(islice(_iterate_tiff_pages(image), 1, None), None) is not None
    except SyntaxError:  # a page that is no preview, in a pixel format that Pillow cannot decode
        return True
    finally:
        image.seek(0)


def iterate_frames(image: Image.Image) -> Iterator[Image.Image]:
    """Seek the newly opened `image` to each of its pictures in turn, and yield it."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _iterate_tiff_pages(image)
    return ImageSequence.Iterator(image)


def _iterate_tiff_pages(image: TiffImagePlugin.TiffImageFile) -> Iterator[Image.Image]:
    width, height = image.size
    yield image
    for index in count(1):
        try:
            image.seek(index)
        except EOFError:
            return
        except SyntaxError:  # Pillow cannot decode this page's pixel format, as with GDAL's transparency masks
            if _is_marked_as_preview(image):
                continue
            raise
        # Some programs do not mark their overviews. Rounding changes each axis by less than a pixel.
        has_same_aspect = abs(image.width * height - image.height * width) < width + height
        if not (_is_marked_as_preview(image) or (2 * image.width <= width + 1 and has_same_aspect)):
            yield image


def _is_marked_as_preview(image: TiffImagePlugin.TiffImageFile) -> bool:
    return bool(image.tag_v2.get(_TIFF_SUBFILE_TYPE_TAG, 0) & _TIFF_OVERVIEW_OR_MASK_BITS)
