"""A stopped run of release 0.1.0 whose data trips a later guard resumes with the setting that the error names."""

import cv2
import numpy as np
import pytest
from PIL import Image

from support.commands import read_outcome
from support.released import extract_archive, run_command, run_expecting_error

RESUME_COMMAND = ["train/imagenet_s.py", "--data", "data", "--out", "run"]


@pytest.mark.slow
def test_run_resumes_with_a_value_range_and_an_ignored_value(tmp_path):
    extract_archive("imagenet_s", tmp_path)
    image_path = tmp_path / "data/images/000000.JPEG"
    image_path.write_bytes(cv2.imencode(".png", cv2.imread(image_path).astype(np.uint16) * 16)[1].tobytes())
    mask_path = tmp_path / "data/masks/000001.png"
    Image.fromarray(np.asarray(Image.open(mask_path).convert("L")) > 0).convert("L").save(mask_path)

    assert "Set data.value_range" in run_expecting_error(RESUME_COMMAND, tmp_path)
    command = [*RESUME_COMMAND, "data.value_range=[0, 4095]"]
    assert "data.values={255: ignore}" in run_expecting_error(command, tmp_path)
    assert "data.ignore was auto and is now 2" in run_expecting_error([*command, "data.ignore=2"], tmp_path)
    assert "which its earlier steps did not have" in run_command([*command, "data.values={255: ignore}"], tmp_path)
    assert read_outcome(tmp_path / "run")["outcome"] == "finished"
    message = run_expecting_error([*RESUME_COMMAND, "data.value_range=[0, 1023]"], tmp_path)
    assert "data.value_range was [0.0, 4095.0]" in message
