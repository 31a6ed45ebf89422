"""Time ESR at the sizes of the published recipe, optionally next to a peer implementation.

    python benchmarks/esr.py [CASE ...] [--peer COMMAND]

The generated file has 0.5 M input and 2 M target events. `sequence` loads 20 sequences, and `stream` converts 20 count
images of 8,192 events. `steps` runs 32 steps in passes, and `lone-steps` runs one per call. `predictor` runs 32 steps
from events to events: its excess over `steps` is the predictor's overhead. `inference` scores 32 windows, with images.
"""

from functools import partial

import h5py
import numpy as np
import torch
from accelerate import Accelerator
from side_by_side import run_benchmark_cases

from segwright import load_predictor
from segwright.common.allocator import reuse_freed_memory
from segwright.data.esr.counts import generate_events, round_counts
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.levels import LEVEL_FACTORS, get_level_name
from segwright.data.esr.windows import WindowedRecording
from segwright.evaluate.esr.config import ESREvalConfig
from segwright.evaluate.esr.datasets import RecordingDataset
from segwright.evaluate.esr.metric import prepare_metric
from segwright.evaluate.esr.predictor import WindowBatch, get_steps_per_pass
from segwright.evaluate.evaluator import run_evaluation
from segwright.models.esr.losses import compute_step_losses
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.esr import RECIPES
from support.events import write_checkpoint, write_lpips

REPEATS = dict.fromkeys(("index", "sequence", "stream", "steps", "lone-steps", "predictor", "train"), 4)
REPEATS |= {"inference": 3, "inference-without-chamfer": 3}
STEP_COUNT = 32
EVENT_COUNTS = {16: 500_000, 8: 2_000_000}  # by downsampling factor
RECIPE = RECIPES["esr"]


def write_inputs(_case, directory, _arguments):
    """Write the weights, one count image and the recording."""
    rng = np.random.default_rng(0)
    write_checkpoint("esr", directory)
    write_lpips(directory)
    counts = rng.multinomial(8192, np.full(28_800, 1 / 28_800)).reshape(2, 90, 160)
    np.save(directory / "counts.npy", counts.astype(np.float32))
    with h5py.File(directory / "events.h5", "w") as file:
        file.attrs["sensor_resolution"] = 720, 1280
        for factor in LEVEL_FACTORS:
            count = EVENT_COUNTS.get(factor, 0)
            x, y, p = (rng.integers(limit, size=count, dtype="i2") for limit in (1280 // factor, 720 // factor, 2))
            for name, values in {"xs": x, "ys": y, "ts": np.sort(rng.random(count)), "ps": 2.0 * p - 1}.items():
                file.create_dataset(
                    f"{get_level_name(factor)}_events/{name}", data=values, maxshape=(None,), chunks=True
                )
        for index in range(8):
            frame = file.create_dataset(f"ori_images/image{index:09d}", (720, 1280, 3), "u1", fillvalue=99)
            frame.attrs["timestamp"] = index / 240


def create_workload(case, directory, _arguments):
    """Return the function to time."""
    reuse_freed_memory(torch.device("cpu"))  # as the commands do; the peer keeps the default
    rng = np.random.default_rng(0)
    predictor = load_predictor(directory / "esr.pth", device="cpu", data={"window": RECIPE.data.window})
    recording = WindowedRecording(directory / "events.h5", "events", RECIPE.data)
    dataset = SequenceDataset([recording], RECIPE.data, predictor.layout, "")
    if case == "index":
        return lambda: WindowedRecording(recording.path, "", RECIPE.data)
    if case == "sequence":
        return lambda: [dataset.load_sample(index, rng) for index in range(20)]
    if case == "stream":
        counts = np.load(directory / "counts.npy")
        return lambda: [generate_events(round_counts(counts, None), None) for _ in range(20)]
    if case == "train":
        batch = dataset.collate([dataset.load_sample(index, rng) for index in (0, 1)])
        optimizer = create_optimizer(predictor.model, RECIPE.optimizer)
        return partial(run_training_step, predictor.model, optimizer, batch.inputs, batch.targets)
    if case == "predictor":
        x, y, t, p = recording.input_level.read_columns(
            0, recording.input_ranges[STEP_COUNT, 0], "xs", "ys", "ts", "ps"
        )
        events = np.rec.fromarrays([x, y, np.rint(1e6 * t).astype(np.int64), p > 0], names="x,y,t,p")
        return lambda: (predictor.predict(events, recording.input_level.size), predictor.flush())
    recording.keep_windows(np.arange(STEP_COUNT + 2))
    if case.startswith("inference"):
        return create_evaluation_workload(predictor, recording, directory, with_chamfer=case == "inference")
    pass_length = get_steps_per_pass(recording.output_size, predictor.device) if case == "steps" else 1
    return partial(run_steps, predictor, recording.read_inputs(slice(None)), pass_length)


def create_evaluation_workload(predictor, recording, directory, *, with_chamfer):
    accelerator = Accelerator(cpu=True)
    scores = [name for name in ESREvalConfig().scores if with_chamfer or name != "chamfer"]
    config = ESREvalConfig(scores=scores, lpips_weights=write_lpips(directory))
    dataset = RecordingDataset([recording], RECIPE.data, config, predictor.layout, predictor.device, directory / "out")
    create_metric = prepare_metric(predictor, dataset, None, accelerator, record_samples=True)
    return lambda: run_evaluation(predictor, dataset, create_metric(), config, accelerator)


def run_steps(predictor, windows, pass_length):
    predictor.reset()
    for start in range(0, len(windows), pass_length):
        predictor.predict_batch(WindowBatch(windows[start : start + pass_length]))


def run_training_step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    outputs, _ = model.train()(inputs, every_step=True, clipped=False)
    compute_step_losses(outputs, targets, straight_through=False, clipped=model.clips_outputs).sum().backward()
    optimizer.step()


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEATS, write_inputs, create_workload)
