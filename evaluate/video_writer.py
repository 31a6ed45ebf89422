"""Write a video that browsers play, one frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

# VP9 is the only codec that both browsers and OpenCV's wheels have in an MP4 container.
CODEC = cv2.VideoWriter.fourcc(*"vp09")


@contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a uint8 RGB frame (H, W, 3) to the MP4 file `path`. No frames give no file.

    The first frame determines the size. An odd height or width is padded by one pixel, which OpenCV would otherwise
    crop, and a frame of another size is resized.

    Raises:
        OSError: The file cannot be created, or is incomplete.
    """
    writer = cv2.VideoWriter()
    frame_size = None
    frame_count = 0

    def write_frame(frame: np.ndarray) -> None:
        nonlocal frame_size, frame_count
        height, width, _ = frame.shape
        frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if frame_size is None:
            frame_size = (frame.shape[1], frame.shape[0])
            if not writer.open(str(path.absolute()), cv2.CAP_FFMPEG, CODEC, frame_rate, frame_size):
                raise OSError(f"OpenCV cannot start a VP9 video of {width}×{height} at {frame_rate:g} frames a second")
        writer.write(cv2.cvtColor(cv2.resize(frame, frame_size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR))
        frame_count += 1

    try:
        yield write_frame
    finally:
        writer.release()
    # OpenCV does not report a failed write, as on a full disk.
    if frame_count and cv2.VideoCapture(str(path.absolute())).get(cv2.CAP_PROP_FRAME_COUNT) != frame_count:
        raise OSError(f"OpenCV did not write all {frame_count:,} frames")
