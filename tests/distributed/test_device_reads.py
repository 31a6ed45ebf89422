"""How often the training engine waits for the device."""

import json
import sys

from support.commands import TOY_SCRIPT, run_process


def test_step_reads_from_the_device_once(tmp_path):
    overrides = "train.eval_every=0", "train.save_every=0", "train.log_every=1"
    result = run_process(
        sys.executable, TOY_SCRIPT, "--out", tmp_path, *overrides, TOY_FAULTS=json.dumps({"count_reads": True})
    )
    assert json.loads(result.stdout.splitlines()[0]) == [1] * 11
