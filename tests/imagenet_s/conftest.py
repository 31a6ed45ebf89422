import sys

import pytest

from support.commands import run_process


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """The directory of a short demo run, whose data has five classes."""
    directory = tmp_path_factory.mktemp("imagenet_s") / "run"
    settings = ("train.steps=30", "data.generated_images=60", "train.eval_epochs=2")
    run_process(sys.executable, "train/imagenet_s.py", "--out", directory, *settings)
    return directory
