"""The video writer of `segwright predict`."""

import cv2
import numpy as np
import pytest

from segwright.evaluate.video_writer import open_video_writer


def test_video_is_vp9_and_keeps_frames_of_odd_and_different_sizes(tmp_path):
    path = tmp_path / "scène 100%d.mp4"
    colors = [(250, 0, 0), (0, 250, 0), (0, 0, 250)]
    with open_video_writer(path, 29.97) as write_frame:
        for color, size in zip(colors, [(33, 47), (33, 47), (60, 20)], strict=True):
            write_frame(np.full((*size, 3), color, np.uint8))

    contents = path.read_bytes()
    assert contents[4:8] == b"ftyp"
    assert b"vp09" in contents
    capture = cv2.VideoCapture(str(path))
    assert capture.get(cv2.CAP_PROP_FPS) == pytest.approx(29.97)
    for color in colors:
        np.testing.assert_allclose(capture.read()[1][..., ::-1], np.full((34, 48, 3), color), atol=6)
    assert not capture.read()[0]


def test_missing_directory_is_an_error(tmp_path):
    with pytest.raises(OSError, match="cannot start"), open_video_writer(tmp_path / "no/a.mp4", 2) as write_frame:
        write_frame(np.zeros((16, 16, 3), np.uint8))
