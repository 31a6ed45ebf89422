"""What the weights record about their training data, as the commands use it."""

import json
import sys

import pytest

from support.commands import invoke_cli, read_outcome, run_process
from support.split_data import write_recording
from support.tasks import TASK_CASES


def evaluate_weights(task_name, weights, data_root, json_path, *options):
    invoke_cli("evaluate", task_name, weights, data_root, "--json", json_path, *options)
    return json.loads(json_path.read_text())


@pytest.mark.slow
def test_result_states_the_overlap_with_training(task, trained_run_directory, tmp_path):
    name, data_root = task

    def get_overlap(weights, *options):
        options = (*options, *TASK_CASES[name].evaluate_settings)
        return evaluate_weights(name, weights, data_root, tmp_path / "a.json", *options)["protocol"]["training_overlap"]

    assert get_overlap(trained_run_directory).startswith("0 of the ")
    trained_count, _, _, scored_count, *_ = get_overlap(trained_run_directory, "--split", "train").split()
    assert trained_count == scored_count
    invoke_cli("export", trained_run_directory, tmp_path / "public.safetensors", "training_record=false")
    assert get_overlap(tmp_path / "public.safetensors").startswith("unknown")


@pytest.mark.slow
def test_esr_run_inside_its_data_resumes_and_finds_its_end_in_a_prepared_copy(tmp_path):
    root = tmp_path / "data"
    write_recording(root, "street", 0, event_count=12_000)
    time_unit = "stream.time_unit=us"
    settings = ("model.basech=2", "data.length=3", "data.density=0.3", "data.augment.mix=0", "train.workers=0")
    for step_count in (1, 2):
        arguments = ("--data", root, "--out", root / "runs/first", f"train.steps={step_count}", *settings)
        run_process(sys.executable, "train/esr.py", *arguments, "eval.scores=mse", time_unit)
    assert read_outcome(root / "runs/first")["step"] == 2
    invoke_cli("prepare", "esr", root, tmp_path / "prepared", time_unit)
    expected, actual = (
        evaluate_weights("esr", root / "runs/first", data_root, tmp_path / "a.json", "eval.scores=mse", time_unit)
        for data_root in (root, tmp_path / "prepared")
    )
    assert actual["protocol"]["split"] == "the end of street.h5"
    assert (actual["samples"], actual["scores"]) == (expected["samples"], expected["scores"])
