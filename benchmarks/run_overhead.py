"""Measure the fraction of a step of BEVCar's demo that `Run` takes, besides the data, the model and the optimizer.

It takes the training script's arguments: python benchmarks/run_overhead.py --out DIR train.steps=200
"""

import time
from collections import Counter
from functools import wraps

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

from segwright.train.bevcar import train
from segwright.train.engine import run as run_module
from segwright.train.engine.run import Run
from segwright.train.engine.throughput import ThroughputMeter
from segwright.train.launch import launch
from segwright.train.recipes.bevcar import RECIPES

RUN_FUNCTIONS = [
    (Run, "accumulate_metrics"),
    (Run, "update_weights"),
    (Run, "log_training"),
    (Run, "_finish_step"),
    (run_module, "seed_micro_batch"),
    (run_module, "get_sample_keys"),
]
# `Run.update_weights` calls these, and any training loop would.
OPTIMIZER_FUNCTIONS = [
    (Accelerator, "clip_grad_norm_"),
    (AcceleratedOptimizer, "step"),
    (AcceleratedOptimizer, "zero_grad"),
]


def install_timer(owner, name, durations, key):
    """Replace the function `name` of `owner` by one that adds its seconds to `durations[key]`."""
    function = getattr(owner, name)

    @wraps(function)
    def call_timed(*arguments, **keywords):
        start_time = time.perf_counter()
        result = function(*arguments, **keywords)
        durations[key] += time.perf_counter() - start_time
        return result

    setattr(owner, name, call_timed)


def main():
    durations = Counter()
    for owner, name in RUN_FUNCTIONS:
        install_timer(owner, name, durations, "run")
    for owner, name in OPTIMIZER_FUNCTIONS:
        install_timer(owner, name, durations, "optimizer")
    add_step = ThroughputMeter.add_step

    def record_step(meter, sample_count, seconds):
        durations["steps"] += seconds
        add_step(meter, sample_count, seconds)

    ThroughputMeter.add_step = record_step
    try:
        launch("bevcar", RECIPES, train)
    finally:  # `launch` ends with `SystemExit`
        if step_seconds := durations["steps"]:
            overhead = durations["run"] - durations["optimizer"]
            print(f"overhead: {overhead:.2f} s of {step_seconds:.1f} s, {overhead / step_seconds:.2%}")


if __name__ == "__main__":
    main()
