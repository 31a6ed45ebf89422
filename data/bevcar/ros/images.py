"""Image and CameraInfo messages."""

import re
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from segwright.data.io.value_range import ValueRange, scale_to_8_bits

RAW_IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
_FILE_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "WEBP": ".webp"}
_BAYER_CONVERSIONS = {
    "bayer_rggb": cv2.COLOR_BayerRGGB2BGR,
    "bayer_bggr": cv2.COLOR_BayerBGGR2BGR,
    "bayer_gbrg": cv2.COLOR_BayerGBRG2BGR,
    "bayer_grbg": cv2.COLOR_BayerGRBG2BGR,
}
# By encoding without its bit depth: the channel count, and the conversion to BGR
_ENCODINGS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("mono", "8uc1", "16uc1"), (1, None)),
    **dict.fromkeys(("bgr", "8uc3"), (3, None)),
    **dict.fromkeys(("bgra", "8uc4"), (4, cv2.COLOR_BGRA2BGR)),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    **dict.fromkeys(("yuv422", "uyvy"), (2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (2, cv2.COLOR_YUV2BGR_YUYV)),
    **{name: (1, conversion) for name, conversion in _BAYER_CONVERSIONS.items()},
}


def get_encoding(message: Any) -> str:
    """Return the `encoding` of a raw image or the `format` of a compressed one, in lower case."""
    return str(message.encoding if message.__msgtype__ == RAW_IMAGE else message.format).lower()


def encode_image_file(message: Any) -> tuple[str, bytes]:
    """Return a file's suffix and contents. A compressed image keeps its bytes, unless it is a Bayer mosaic."""
    if message.__msgtype__ == COMPRESSED_IMAGE and not get_encoding(message).startswith("bayer"):
        with _open_compressed_image(message) as image:
            return _FILE_SUFFIXES[str(image.format)], message.data.tobytes()
    return ".png", cv2.imencode(".png", _decode_bgr(message))[1].tobytes()


def decode_image(message: Any, value_range: ValueRange | None) -> np.ndarray:
    """Return the uint8 RGB pixels (H, W, 3) that a rig gives for the file from `encode_image_file`."""
    if message.__msgtype__ == COMPRESSED_IMAGE and not get_encoding(message).startswith("bayer"):
        with _open_compressed_image(message) as image:
            if image.format != "PNG":  # which may have 16 bits
                return np.asarray(image.convert("RGB"))
    pixels = _decode_bgr(message)
    if pixels.dtype != np.uint8:
        pixels = scale_to_8_bits(pixels, value_range)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB)


def _open_compressed_image(message: Any) -> Image.Image:
    try:
        return Image.open(BytesIO(message.data), formats=("JPEG", "PNG", "WEBP"))
    except UnidentifiedImageError:
        raise ValueError(f"expected JPEG, PNG or WebP data, got other data of format {message.format!r}") from None


def _decode_bgr(message: Any) -> np.ndarray:
    """Return uint8 or uint16 pixels, (H, W, 3) in BGR order or (H, W) if they are gray."""
    encoding = get_encoding(message)
    if message.__msgtype__ == COMPRESSED_IMAGE:
        _open_compressed_image(message).close()
        conversion = _BAYER_CONVERSIONS.get(encoding[: len("bayer_rggb")])
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        decoded = cv2.imdecode(message.data, flags | cv2.IMREAD_ANYCOLOR if conversion is None else flags)
        if decoded is None:
            raise ValueError("its image data is corrupt")
        return decoded if conversion is None else cv2.cvtColor(decoded, conversion)

    layout = re.sub(r"(8|16)$", "", encoding)
    if layout not in _ENCODINGS:
        raise ValueError(f"expected an RGB, BGR, mono, Bayer or YUV 4:2:2 encoding, got {message.encoding!r}")
    channel_count, conversion = _ENCODINGS[layout]
    dtype = np.dtype(np.uint16 if "16" in encoding else np.uint8)
    row_bytes = message.width * channel_count * dtype.itemsize
    if not 0 < row_bytes <= message.step or not 0 < message.height * message.step == len(message.data):
        raise ValueError(f"{len(message.data):,} bytes do not fit {message.width}×{message.height} {encoding}")
    rows = np.ascontiguousarray(message.data.reshape(message.height, message.step)[:, :row_bytes])
    pixels = rows.view(dtype.newbyteorder(">" if message.is_bigendian else "<")).astype(dtype)
    if channel_count > 1:
        pixels = pixels.reshape(message.height, message.width, channel_count)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def get_camera_matrices(info: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a CameraInfo's K (3, 3), D and P (3, 4), whose names are upper case in ROS 1."""
    fields = {name.lower(): value for name, value in vars(info).items()}
    return np.array(fields["k"]).reshape(3, 3), np.array(fields["d"]), np.array(fields["p"]).reshape(3, 4)


def is_rectified_topic(topic: str) -> bool:
    """Return whether the name marks undistorted images, as `image_rect_color` does."""
    return bool(re.search(r"(?<![a-z])(rect|undistort)", topic.lower()))


def convert_camera_info(info: Any, *, is_rectified: bool) -> dict[str, Any]:
    """Return a camera's keys of a rig's calibration, or none if the camera is uncalibrated."""
    intrinsics, distortion, projection = get_camera_matrices(info)
    if is_rectified and projection[0, 0]:
        intrinsics = projection[:, :3]
    if not intrinsics[0, 0]:
        return {}
    # The matrices refer to the whole sensor. Binning only scales the image, which `size` covers.
    size = [info.width, info.height]
    if info.roi.width and info.roi.height:
        intrinsics[:2, 2] -= [info.roi.x_offset, info.roi.y_offset]
        size = [info.roi.width, info.roi.height]
    camera: dict[str, Any] = {"intrinsics": intrinsics.tolist(), "size": size if all(size) else None}
    if not is_rectified:
        camera |= {"distortion_model": info.distortion_model, "distortion": distortion.tolist()}
    return camera
