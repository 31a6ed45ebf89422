"""Files for ESR's tests and benchmarks."""

from pathlib import Path

import numpy as np
import torch

from segwright.data.esr.streams import Events, StreamConfig, open_recording, write_recording
from segwright.data.esr.streams.events import concatenate_events
from support.recorded import generate_state_dict

RECORDED = Path(__file__).parents[1] / "recorded" / "esr"
UNIX_TIME = 1_744_227_144_732_712  # microseconds


def write_checkpoint(name, directory, **model_arguments):
    """Write the generated weights `name` in the upstream checkpoint format, and return the path."""
    path = Path(directory, f"{name}.pth")
    model_config = {"name": "DeepRecurrNet", "args": {"basech": 8} | model_arguments}
    model = {"name": model_config["name"], "states": generate_state_dict(name, RECORDED)}
    torch.save({"model": model, "config": {"model": model_config}}, path)
    return path


def write_bmcnet_checkpoint(name, directory):
    """Write generated weights in the format of the published BMCNet-plain file, and return the path."""
    path = Path(directory, f"{name}.pth")
    torch.save(generate_state_dict("bmcnet", RECORDED), path)
    return path


def write_lpips(directory):
    """Write generated weights in the format of the two published LPIPS files, and return their paths."""
    state_dict = generate_state_dict("lpips_alex", RECORDED)
    paths = [Path(directory, name) for name in ("alexnet.pth", "alex.pth")]
    for path, prefix in zip(paths, ("features", "lin"), strict=True):
        torch.save({key: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}, path)
    return paths


def create_moving_bar(count=6000, size=(24, 40)):
    """Return the events of a bar that moves right for 0.6 s: positive in the upper half, negative in the lower."""
    t = np.linspace(0, 600_000, count).astype(np.int64)
    y = np.random.default_rng(0).integers(size[0], size=count)
    return Events((t * size[1] // 600_001).astype(np.int16), y.astype(np.int16), UNIX_TIME + t, y < size[0] // 2)


def write_moving_bar(path, count=6000, size=(24, 40)):
    """Write the events of `create_moving_bar`, and return `path`."""
    write_recording(path, size, [create_moving_bar(count, size)])
    return path


def read_recording(path):
    """Return the sensor size and all events of a file."""
    recording = open_recording(path, StreamConfig())
    return recording.size, concatenate_events(recording.iterate_chunks())
