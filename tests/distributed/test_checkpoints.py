"""A valid checkpoint remains after a killed process, a full disk or a damaged file."""

import json
import shutil
import sys

import pytest
from safetensors import safe_open

from segwright.common.errors import UserError
from segwright.common.launcher import has_ended
from segwright.train.engine.checkpointing import (
    get_checkpoint_path,
    list_checkpoints,
    prune_checkpoints,
    read_training_checkpoint,
)
from support.commands import (
    TOY_SCRIPT,
    assert_same_run,
    get_child_processes,
    read_metrics,
    run_expecting_error,
    run_process,
    start_process,
    wait_for_exit,
    wait_until,
)

TOY_COMMAND = sys.executable, TOY_SCRIPT


@pytest.fixture
def finished_run(get_reference_run, tmp_path):
    return shutil.copytree(get_reference_run(1), tmp_path / "run")


def test_full_disk_keeps_the_previous_checkpoint(get_reference_run, tmp_path):
    message = run_expecting_error(
        *TOY_COMMAND, "--out", tmp_path, "train.keep=1", TOY_FAULTS=json.dumps({"full_disk": [5]})
    )
    assert "step-000000006.safetensors: cannot be written" in message
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000004.safetensors"]
    run_process(*TOY_COMMAND, "--out", tmp_path)
    assert_same_run(tmp_path, get_reference_run(1))


def test_any_changed_byte_is_detected(finished_run):
    path = list_checkpoints(finished_run / "checkpoints")[-1]
    original = path.read_bytes()
    header_offsets = [original.index(key) + len(key) for key in (b'total_steps\\": ', b'best_score\\": ')]
    for offset in [0, 9, *header_offsets, *range(len(original) - 1, 8000, -997)]:
        damaged = bytearray(original)
        damaged[offset] ^= 2
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=path.name):
            read_training_checkpoint(path)


def test_damaged_checkpoint_is_reported_and_the_previous_one_is_used(finished_run, get_reference_run):
    path = get_checkpoint_path(finished_run / "checkpoints", 12)
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path.name} is damaged, so step-000000009" in run_process(*TOY_COMMAND, "--out", finished_run).stderr
    assert_same_run(finished_run, get_reference_run(1))


def test_run_without_a_valid_checkpoint_is_not_overwritten(finished_run):
    for path in list_checkpoints(finished_run / "checkpoints"):
        path.write_bytes(b"")
    assert "Every checkpoint is damaged" in run_expecting_error(*TOY_COMMAND, "--out", finished_run)
    shutil.rmtree(finished_run / "checkpoints")
    assert "would overwrite its best.safetensors" in run_expecting_error(*TOY_COMMAND, "--out", finished_run)


def test_resuming_writes_missing_weights_and_removes_temporary_files(finished_run, get_reference_run):
    (finished_run / "last.safetensors").unlink()
    (finished_run / "checkpoints/.segwright-draft-x").mkdir()
    run_process(*TOY_COMMAND, "--out", finished_run)
    assert_same_run(finished_run, get_reference_run(1))
    assert not list(finished_run.rglob(".segwright-draft-*"))


def test_pruning_keeps_the_newest_and_the_best(tmp_path):
    for step in (2, 9, 10, 100):
        get_checkpoint_path(tmp_path, step).touch()
    for keep_count, best_step, expected_steps in [(2, 2, [2, 10, 100]), (1, None, [100]), (1, 7, [100])]:
        prune_checkpoints(tmp_path, keep_count, best_step)
        assert list_checkpoints(tmp_path) == [get_checkpoint_path(tmp_path, step) for step in expected_steps]


def test_save_minutes_writes_checkpoints_and_best_weights_have_the_highest_score(tmp_path):
    overrides = "train.save_every=0", "train.save_minutes=1e-9", "train.keep=3", "train.eval_every=1", "lr=0.3"
    run_process(*TOY_COMMAND, "--out", tmp_path, *overrides)
    # The last of equal scores is the best.
    _, best_step = max((row["val/correct"], row["step"]) for row in read_metrics(tmp_path) if "val/correct" in row)
    saved_steps = {read_training_checkpoint(path).metadata.step for path in list_checkpoints(tmp_path / "checkpoints")}
    assert saved_steps == {best_step, 10, 11, 12}
    assert safe_open(tmp_path / "best.safetensors", "pt").metadata()["step"] == str(best_step)


def test_run_directory_is_locked_until_its_process_dies(get_reference_run, tmp_path):
    process = start_process(*TOY_COMMAND, "--out", tmp_path, "train.workers=1", TOY_FAULTS=json.dumps({"hang": [5]}))
    wait_until(lambda: len(read_metrics(tmp_path)) == 3, process)
    assert "in use by a run" in run_expecting_error(*TOY_COMMAND, "--out", tmp_path)
    (worker,) = get_child_processes(process)
    worker.suspend()  # a worker that outlives its rank must not hold the lock
    process.kill()
    try:
        run_process(*TOY_COMMAND, "--out", tmp_path)
    finally:
        worker.resume()
    wait_for_exit(process, status=-9, timeout=10)
    wait_until(lambda: has_ended(worker), timeout=10)
    assert_same_run(tmp_path, get_reference_run(1))
