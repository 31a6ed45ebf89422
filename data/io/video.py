"""Stream the frames of a video file or of a multi-page image."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
from PIL import Image

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.io.image_frames import has_further_frames, iterate_frames
from segwright.data.io.images import check_image_size, convert_to_rgb, open_multi_frame_image
from segwright.data.io.value_range import ValueRange
from segwright.data.unsupported_files import VIDEO_FORMATS

DEFAULT_FRAME_RATE = 10.0  # for a file without timing, such as a TIFF
MAX_FRAME_RATE = 1000
_MULTI_FRAME_IMAGE_SUFFIXES = (".tif", ".tiff", ".gif", ".png", ".webp", ".avif")
_FRAME_RATE_TOLERANCE = 0.01  # containers round their timestamps
_MAX_SKIPPED_FRAMES = 1000  # how far to look for a decodable frame after a failure
_MIN_ANIMATION_DELAY_MS = 11  # browsers show a frame with a shorter delay for 100 ms
_REMEDY = "Restore the file, or keep its readable frames with `ffmpeg -i INPUT OUTPUT.mp4`."
_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"


class VideoInfo(NamedTuple):
    frame_count: int
    frame_rate: float  # frames per second; the mean if it varies
    pixel_aspect: float = 1  # a pixel's displayed width divided by its height, in the upright frame


def is_frame_sequence(path: Path) -> bool:
    """Return whether `path` is a video, an animation or a multi-page image. An unreadable image is none of these."""
    if path.suffix.lower() in _MULTI_FRAME_IMAGE_SUFFIXES:
        with suppress(UserError), open_multi_frame_image(path, "an image") as image:
            return has_further_frames(image)
    return _is_video(path)


def scan_frames(path: Path) -> VideoInfo:
    """Read through a frame sequence once. The counts and rates in video headers are only estimates."""
    return _scan_video(path) if _is_video(path) else _scan_image(path)


def read_frames(path: Path, value_range: ValueRange | None, range_setting: str) -> Generator[Image.Image, None, None]:
    """Yield the upright frames of a frame sequence in mode RGB. For the other arguments, see `convert_to_rgb`."""
    if _is_video(path):
        with _open_video(path) as capture:
            while capture.grab():
                is_decoded, pixels = capture.retrieve()
                if not is_decoded:
                    raise ValueError("OpenCV cannot convert its pixel format")
                yield Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        return
    with open_multi_frame_image(path, "an image") as image:
        for index, frame in enumerate(iterate_frames(image)):
            check_image_size(frame.height, frame.width)
            yield convert_to_rgb(frame, f"{path}, frame {index}", True, value_range, range_setting).copy()


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_FORMATS


def _scan_image(path: Path) -> VideoInfo:
    delays_ms = []
    with open_multi_frame_image(path, "an image") as image:
        for frame in iterate_frames(image):
            if frame.format in ("WEBP", "AVIF"):  # Pillow reads their delays only while decoding
                check_image_size(frame.height, frame.width)
                frame.load()
            delay_ms = frame.info.get("duration", 0)
            delays_ms.append(delay_ms if delay_ms >= _MIN_ANIMATION_DELAY_MS else 1000 / DEFAULT_FRAME_RATE)
    return VideoInfo(len(delays_ms), 1000 * len(delays_ms) / sum(delays_ms))


def _scan_video(path: Path) -> VideoInfo:
    with _open_video(path) as capture:
        timestamps_ms = []
        while capture.grab():
            timestamps_ms.append(capture.get(cv2.CAP_PROP_POS_MSEC))
        # OpenCV reports a decoding error and the end of the file in the same way.
        if any(capture.grab() for _ in range(_MAX_SKIPPED_FRAMES)):
            raise UserError(f"{path}: is corrupt after {len(timestamps_ms):,} frames. {_REMEDY}")
        if not timestamps_ms:
            raise UserError(f"{path}: has no frame that OpenCV can decode. Convert it to H.264 in an MP4 file.")
        frame_rate = _compute_frame_rate(timestamps_ms, capture.get(cv2.CAP_PROP_FPS))
        aspect_terms = [capture.get(cv2.CAP_PROP_SAR_NUM), capture.get(cv2.CAP_PROP_SAR_DEN)]
        if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90:
            aspect_terms.reverse()
    pixel_aspect = aspect_terms[0] / aspect_terms[1] if min(aspect_terms) > 0 else 1
    return VideoInfo(len(timestamps_ms), frame_rate, pixel_aspect)


def _compute_frame_rate(timestamps_ms: list[float], header_rate: float) -> float:
    """Return the rate at which the frames keep their total duration."""
    last_index = timestamps_ms.index(max(timestamps_ms))  # the final frames of an MPEG stream may have no timestamp
    frame_rate = 1000 * last_index / (timestamps_ms[last_index] - timestamps_ms[0]) if last_index else header_rate
    if math.isclose(frame_rate, header_rate, rel_tol=_FRAME_RATE_TOLERANCE):
        frame_rate = header_rate
    return frame_rate if 0 < frame_rate <= MAX_FRAME_RATE else DEFAULT_FRAME_RATE


@contextmanager
def _open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    with wrap_read_errors(path, "a video", cv2.error):
        with path.open("rb") as file:
            file_size = path.stat().st_size
            declared_size = _read_declared_size(file, file_size)
        if declared_size > file_size:
            raise UserError(f"{path}: is truncated: it has {file_size:,} of {declared_size:,} bytes. {_REMEDY}")
        capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        try:
            if not capture.isOpened():
                raise ValueError("it is incomplete, or has no video stream in a format that OpenCV decodes")
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # off by default in OpenCV 4.11
            check_image_size(int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)))
            yield capture
        finally:
            capture.release()


def _read_declared_size(file: BinaryIO, file_size: int) -> int:
    """Return the size in bytes that an MP4, AVI or Matroska container declares, or 0 if it declares none.

    OpenCV ends silently at a truncation. Its frame count cannot reveal one, since it is too high for intact files too:
    those that were trimmed without encoding, have a longer audio track, or vary their frame rate.
    """
    header = file.read(8)
    if header.startswith(b"RIFF"):
        chunk_size = int.from_bytes(header[4:], "little")
        return 0 if chunk_size == 2**32 - 1 else 8 + chunk_size
    if header.startswith(_MATROSKA_SIGNATURE):
        file.seek(len(_MATROSKA_SIGNATURE))
        header_size = _read_matroska_size(file)
        file.seek(file.tell() + header_size + 4)  # past the id of the segment, which holds all the rest
        segment_size = _read_matroska_size(file)
        return file.tell() + segment_size
    if header[4:] not in _MP4_FIRST_BOXES:
        return 0
    offset = 0
    while offset < file_size:
        file.seek(offset)
        box_header = file.read(16)
        box_size = int.from_bytes(box_header[:4])
        if box_size == 1:
            box_size = int.from_bytes(box_header[8:])
        if box_size < 8:  # the box extends to the end of the file
            break
        offset += box_size
        # Cameras append trailers that are no boxes, so only the boxes of the video count.
        if offset > file_size and box_header[4:8] in (b"mdat", b"moov", b"moof"):
            return offset
    return 0


def _read_matroska_size(file: BinaryIO) -> int:
    """Read an EBML variable-length integer. Return 0 for the value that means "unknown", as in a live recording."""
    first_byte = file.read(1)
    byte_count = 9 - int.from_bytes(first_byte).bit_length()
    value_mask = (1 << 7 * byte_count) - 1
    size = int.from_bytes(first_byte + file.read(byte_count - 1)) & value_mask
    return 0 if size == value_mask else size
