"""Selecting the best weights by any logged value, and stopping early."""

import sys

from segwright.common.checkpoint import read_checkpoint_file
from support.commands import TOY_SCRIPT, assert_same_run, read_metrics, read_outcome, run_expecting_error, run_process


def test_early_stopping_state_survives_a_restart(tmp_path):
    """The loss decreases, so the first validation remains the `max`."""
    command = sys.executable, TOY_SCRIPT, "train.steps=40", "train.log_every=100", "train.monitor=max train/loss"
    reference = tmp_path / "reference"
    resumed = tmp_path / "resumed"
    run_process(*command, "--out", reference, "train.early_stop=3")
    for _ in range(2):  # the second start finds the run finished, and must not train
        run_process(*command, "--out", resumed, "train.early_stop=1")
        assert read_outcome(resumed) == {"outcome": "finished", "step": 12, "reason": "train.early_stop"}
    run_process(*command, "--out", resumed, "train.early_stop=3")
    assert_same_run(resumed, reference)
    assert read_checkpoint_file(resumed).metadata.step == 4
    assert read_metrics(resumed)[-1]["step"] == 20


def test_misspelled_name_saves_the_run_and_a_tie_counts_as_better(tmp_path):
    command = sys.executable, TOY_SCRIPT, "--out", tmp_path, "train.early_stop=0"
    assert "Did you mean val/points?" in run_expecting_error(*command, "train.monitor=min val/pionts")
    assert "Resuming at step 4" in run_process(*command, "train.monitor=min val/points").stderr
    assert read_checkpoint_file(tmp_path).metadata.step == 12
