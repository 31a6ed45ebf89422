"""Recorded outputs of the upstream Minkowski code, and checkpoints in its format."""

from pathlib import Path

import numpy as np
import torch

from support.commands import run_evaluate_command
from support.recorded import generate_state_dict

RECORDING_DIRECTORY = Path(__file__).parents[1] / "recorded" / "minkowski"


def evaluate_weights(weights, root, *arguments):
    """Run `segwright evaluate minkowski`, and return its JSON result."""
    return run_evaluate_command("minkowski", weights, root, *arguments)


def load_arrays(name):
    """Return the arrays of recording `name`."""
    return dict(np.load(RECORDING_DIRECTORY / f"{name}.npz"))


def load_tensors(name):
    """Return the numeric arrays of recording `name` as tensors."""
    return {key: torch.from_numpy(array) for key, array in load_arrays(name).items() if array.dtype.kind != "U"}


def write_checkpoint(case, directory):
    """Write the weights of `case` in PyTorch's pre-zip format, with a NumPy scalar, and return the path."""
    path = Path(directory, f"{case}.pth")
    state_dict = generate_state_dict(case, RECORDING_DIRECTORY)
    contents = {"state_dict": state_dict, "iteration": 7, "arch": "?", "best_val": np.float64(70)}
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    return path
