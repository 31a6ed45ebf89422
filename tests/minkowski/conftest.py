import sys

import pytest

from support.commands import run_process
from support.surveys import FINETUNE, SHORT_RUN, generate_survey, write_survey


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The run directory of a short demo, with its synthetic rooms under data/."""
    run_directory = tmp_path_factory.mktemp("rooms") / "run"
    run_process(
        sys.executable, "train/minkowski.py", "--out", run_directory, "train.steps=12", "data.generated_rooms=7"
    )
    return run_directory


@pytest.fixture(scope="session")
def survey_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("survey")
    path = write_survey(directory / "survey.las", *generate_survey(0))
    run_process(sys.executable, *FINETUNE, "--data", path, "--out", directory / "run", *SHORT_RUN)
    return directory / "run"
