"""Time BMCNet-plain at ×4 on the published input size of 80×45, optionally next to a peer implementation.

    python benchmarks/bmcnet.py [CASE ...] [--data WEIGHTS] [--peer COMMAND]

`steps` runs the network for 8 steps, and `train` takes one update on 2 sequences of 3 steps. The other cases convert
the same recording of 8,192 events to events, through the predictor:

    recording          windows of 2,048 events without overlap
    recording-overlap  the same windows with the upstream overlap of a half
    recording-default  the windows that the published file gets by default

The case's directory has weights.pth, events.npy, windows.npy and our outputs for these windows in expected.npy, which
a peer compares with its own. Without `--data`, the weights are generated.
"""

import shutil
from functools import partial

import numpy as np
import torch
from esr import run_training_step
from side_by_side import run_benchmark_cases  # also puts tests/ on the path

# isort: split
from segwright import load_predictor
from segwright.common.allocator import reuse_freed_memory
from segwright.evaluate.esr.predictor import EVENT_DTYPE, WindowBatch
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.esr import RECIPES
from support.events import write_bmcnet_checkpoint

WINDOW_SETTINGS = {
    "recording": {"window": 2048},
    "recording-overlap": {"window": 2048, "overlap": 1024},
    "recording-default": {},
}
REPEATS = dict.fromkeys(("steps", *WINDOW_SETTINGS), 4) | {"train": 2}
SENSOR_SIZE = (45, 80)
EVENT_COUNT = 8192
STEP_COUNT = 8
TRAINING_STEP_COUNT = 3


def write_inputs(case, directory, weights_path):
    """Write the weights, the events, and count images with their outputs."""
    if weights_path:
        shutil.copyfile(weights_path, directory / "weights.pth")
    else:
        write_bmcnet_checkpoint("weights", directory)
    rng = np.random.default_rng(0)
    events = np.empty(EVENT_COUNT, EVENT_DTYPE)
    for field, limit in zip("yxp", (*SENSOR_SIZE, 2), strict=True):
        events[field] = rng.integers(limit, size=EVENT_COUNT)
    events["t"] = np.linspace(0, 1e6, EVENT_COUNT)
    np.save(directory / "events.npy", events)
    windows = rng.poisson(0.07, (STEP_COUNT + 1, 2, *SENSOR_SIZE)).astype(np.float32)
    np.save(directory / "windows.npy", windows)
    if case == "steps":
        np.save(directory / "expected.npy", run_steps(load_predictor(directory / "weights.pth", "cpu"), windows))


def create_workload(case, directory, _weights_path):
    """Return the function to time."""
    reuse_freed_memory(torch.device("cpu"))  # as the commands do; the peer keeps the default
    predictor = load_predictor(directory / "weights.pth", "cpu", data=WINDOW_SETTINGS.get(case, {}))
    if case in WINDOW_SETTINGS:
        events = np.load(directory / "events.npy")
        return lambda: (predictor.predict(events, SENSOR_SIZE), predictor.flush())
    windows = np.load(directory / "windows.npy")
    if case == "steps":
        return partial(run_steps, predictor, windows)
    inputs = torch.from_numpy(windows[: 2 * (TRAINING_STEP_COUNT + 1)]).unflatten(0, (2, -1))
    targets = inputs[:, 1:].repeat_interleave(4, -1).repeat_interleave(4, -2)
    optimizer = create_optimizer(predictor.model, RECIPES["bmcnet"].optimizer)
    return partial(run_training_step, predictor.model, optimizer, inputs, targets)


def run_steps(predictor, windows):
    predictor.reset()
    return predictor.predict_batch(WindowBatch(windows))[0].counts


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEATS, write_inputs, create_workload)
