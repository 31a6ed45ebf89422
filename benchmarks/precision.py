"""Print the share of predicted labels that half precision changes on a validation split.

    python benchmarks/precision.py TASK WEIGHTS DATA [key=value ...]

A label is a cell's set of classes (bevcar), a pixel's rounded count (esr), or the class of a pixel, a voxel or an
observed cell. All labels are kept in memory.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from segwright.common.config import parse_assignments
from segwright.common.loader import load_inference_batches, plan_inference_batches
from segwright.evaluate.model_loading import load_command_predictor
from segwright.evaluate.tasks import EvaluationRequest, get_task


def get_map_labels(output):
    return output.argmax(0).cpu().numpy() if isinstance(output, torch.Tensor) else output.labels[output.observed]


LABEL_GETTERS = {
    "bevcar": lambda output: np.tensordot(2 ** np.arange(len(output.masks)), output.masks, 1),
    "esr": lambda output: output.counts.round().short().cpu().numpy(),
    "imagenet_s": lambda output: output.labels,
    "minkowski": lambda output: output.voxel_probabilities.argmax(1).cpu().numpy(),
    "smnet": get_map_labels,
}


def predict_labels(task_name, weights, overrides, request):
    """Return the labels of all samples as one flat array."""
    task = get_task(task_name)
    config_class = task.evaluation_config_class or task.config_class
    predictor = load_command_predictor(task_name, weights, config_class, overrides, request.accelerator)
    dataset = task.open_dataset(predictor, request)
    plan = plan_inference_batches(dataset, predictor.config.eval, request.accelerator)
    labels = []
    for indices, batch in load_inference_batches(dataset, plan, predictor.config.eval, predictor.device):
        predictor.reset()
        passes = dataset.iterate_passes(indices, batch)
        outputs = [output for inputs, _ in passes for output in predictor.predict_batch(inputs)]
        if task_name == "smnet" and not outputs:  # the passes of a floor only add frames
            outputs = [predictor.get_map()]
        labels += [LABEL_GETTERS[task_name](output).ravel() for output in outputs]
    return np.concatenate(labels)


def main():
    if len(sys.argv) < 4:
        raise SystemExit(__doc__)
    task_name, weights, data_root, *assignments = sys.argv[1:]
    overrides = {"data.root": Path(data_root)} | parse_assignments(assignments)
    accelerator = Accelerator()
    with tempfile.TemporaryDirectory() as directory:
        request = EvaluationRequest(Path(data_root), None, None, Path(directory), accelerator)
        expected = predict_labels(task_name, Path(weights), overrides | {"dtype": "float32"}, request)
        for dtype in ("bfloat16",) if accelerator.device.type == "cpu" else ("bfloat16", "float16"):
            labels = predict_labels(task_name, Path(weights), overrides | {"dtype": dtype}, request)
            print(f"{task_name}, {dtype}: {(labels != expected).mean():.3%} of {len(labels):,} labels change")


if __name__ == "__main__":
    main()
