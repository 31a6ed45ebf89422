"""Measures the overhead of `evaluate`, `predict` and `Predictor.predict` over their forward passes.

    python benchmarks/bevcar_commands.py NUSCENES [--model RECORDED_MODEL] [--cases CASE ...]

A command is timed from reading the weights to writing its last file.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import side_by_side  # noqa: F401 (it adds `support` to the import path)

from segwright import load_predictor
from segwright.common.distributed import run_distributed_command
from segwright.data.bevcar.rig.layout import find_scenes
from segwright.evaluate.commands import run_evaluate, run_predict, run_prepare
from segwright.models.bevcar.base import BevModel
from support.recorded import write_upstream_checkpoint

CASES = ("evaluate", "predict", "predictor")


def record_forward_durations():
    """Wrap `BevModel.forward`, and return the list to which each call appends its duration."""
    durations = []
    original_forward = BevModel.forward

    def run_timed_forward(*arguments, **keywords):
        start_time = time.perf_counter()
        logits = original_forward(*arguments, **keywords)
        durations.append(time.perf_counter() - start_time)
        return logits

    BevModel.forward = run_timed_forward
    return durations


def create_predictor_call(weights_path, nuscenes_root, directory, accelerator):
    """Return a function that predicts one frame whose full-size images are already in memory."""
    run_prepare("bevcar", nuscenes_root, directory / "rig", {"splits": ["val"]}, accelerator)
    scene = find_scenes(directory / "rig")[0]
    images = {
        name: np.asarray(scene.load_camera_frame(name, scene.frames[0]).image) for name in scene.calibration.cameras
    }
    radar = scene.load_radar_sweeps(0, sweep_count=1)[0].points
    predictor = load_predictor(weights_path, device="cpu")
    return lambda: predictor.predict(images, scene.calibration_path, radar).masks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, metavar="NUSCENES")
    parser.add_argument("--model", default="bevcar_resnet")
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    options = parser.parse_args()
    forward_durations = record_forward_durations()
    with tempfile.TemporaryDirectory() as directory_name, run_distributed_command() as accelerator:
        directory = Path(directory_name)
        weights_path = write_upstream_checkpoint(options.model, directory)
        for case in options.cases:
            if case == "evaluate":
                function = partial(
                    run_evaluate, "bevcar", weights_path, options.root, "all", None, None, {}, accelerator
                )
            elif case == "predict":
                function = partial(
                    run_predict, "bevcar", weights_path, [options.root], directory / "output", {}, accelerator
                )
            else:
                function = create_predictor_call(weights_path, options.root, directory, accelerator)
            forward_durations.clear()
            start_time = time.perf_counter()
            function()
            duration = time.perf_counter() - start_time
            overhead = duration / sum(forward_durations) - 1
            print(f"{case}: {duration:.1f} s for {len(forward_durations)} samples, {overhead:.1%} over the passes")


if __name__ == "__main__":
    main()
