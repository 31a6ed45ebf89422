"""The first message of `segwright check` names the cause, and not one of its consequences."""

import numpy as np
import pytest

from support.commands import invoke_cli
from support.masks import create_image, create_mask, save_image


def run_failing_check(task_name, root):
    """Return the lines of the output that are errors or warnings."""
    output = invoke_cli("check", task_name, root, "--out", root.with_name("check"), status=2)
    return [line for line in output.splitlines() if line.startswith(("error:", "data error:", "warning:"))]


@pytest.mark.parametrize(
    ("task_name", "file_name", "cause"),
    [
        ("minkowski", "a.ptx", "unsupported format .ptx"),
        ("esr", "a.mat", "unsupported format .mat"),
        ("smnet", "a.sens", "unsupported format .sens"),
        ("minkowski", "a.csv", "it is not UTF-8 text. Save it with the encoding UTF-8."),
    ],
)
def test_directory_of_unsupported_files(task_name, file_name, cause, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / file_name).write_text("x,y,z,label\n1,2,3,0\n", encoding="utf-16")
    message = run_failing_check(task_name, tmp_path / "data")[0]
    assert cause in message
    assert "Repair" not in message


def test_masks_in_an_unsupported_format(tmp_path):
    save_image(create_image(0), tmp_path / "data/images/a.png")
    (tmp_path / "data/masks").mkdir()
    np.save(tmp_path / "data/masks/a.npy", create_mask(0))
    assert "unsupported mask format .npy" in run_failing_check("imagenet_s", tmp_path / "data")[0]


def test_invalid_value_in_many_masks_is_one_message(tmp_path):
    for index in range(6):
        save_image(create_image(index), tmp_path / f"data/images/{'abcdef'[index]}.png")
        save_image(create_mask(index), tmp_path / f"data/masks/{'abcdef'[index]}.png")
    (tmp_path / "data/classes.txt").write_text("background\nroad\n")
    data_error, final_error = run_failing_check("imagenet_s", tmp_path / "data")
    assert "has the value 2" in data_error
    assert "This applies to 6 files" in data_error
    assert "6 errors" in final_error
