"""`train.class_weights`: the factor on each class's labels in the loss."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from segwright.common.errors import UserError, format_list, format_suggestion
from segwright.common.loader import Dataset, SampleKey, load_batches
from segwright.common.logging import log
from segwright.common.progress import ProgressBar
from segwright.train.engine.config import TrainConfig
from segwright.train.engine.setup import RunSetup

MAX_COUNTED_SAMPLES = 500  # for `train.class_weights=frequency`


def compute_class_weights[Batch](
    setup: RunSetup,
    class_names: Sequence[str],
    dataset: Dataset[Batch],
    count_labels: Callable[[Batch], Tensor],
    count_elements: Callable[[Batch], Tensor] | None = None,
) -> Tensor | None:
    """Return the weights that `train.class_weights` specifies, or a resumed run's. All ranks must call this.

    Args:
        setup: Gives the settings, the device and the checkpoint that is resumed.
        class_names: The classes, in the order of the model's outputs.
        dataset: The training samples. They are read only for `train.class_weights=frequency`.
        count_labels: Returns a batch's label count for each class, as an int64 tensor of shape (class_count,).
        count_elements: For classes that overlap and have no background: returns a batch's number of labeled elements.

    Returns:
        A float32 tensor of shape (class_count,) on the device, or None if the setting is empty.
    """
    config = setup.config.train
    accelerator = setup.accelerator
    if stored_weights := setup.get_stored_progress().get("class_weights"):
        return torch.tensor(stored_weights, dtype=torch.float32, device=accelerator.device)
    configured = config.class_weights
    if not configured:
        return None
    # A resumed run without stored weights is from 0.1.0, which normalized overlapping classes like exclusive ones.
    if isinstance(configured, str) and count_elements and not setup.is_resuming:

        def count_labels_and_elements(batch: Batch) -> Tensor:
            return torch.cat([count_labels(batch), count_elements(batch)[None]])

        counts = _count_dataset_labels(config, len(class_names) + 1, dataset, count_labels_and_elements, accelerator)
        weights = _compute_positive_weights(counts[:-1].double() / counts[-1].clamp(min=1))
    elif isinstance(configured, str):
        label_counts = _count_dataset_labels(config, len(class_names), dataset, count_labels, accelerator)
        weights = _compute_frequency_weights(label_counts)
    elif isinstance(configured, dict):
        for name in configured:
            if name not in class_names:
                suggestion = format_suggestion(name, class_names)
                raise UserError(f"train.class_weights: there is no class {name}. {suggestion}")
        weights = [configured.get(name, 1) for name in class_names]
    else:
        weights = list(configured)
    if len(weights) != len(class_names):
        raise UserError(
            f"train.class_weights: has {len(weights)} weights for {len(class_names)} classes: "
            f"{format_list(class_names)}. Give one weight for each class."
        )
    if not any(weights):
        raise UserError("train.class_weights: all weights are 0. Give at least one class a positive weight.")
    descriptions = [f"{name} {weight:.3g}" for name, weight in zip(class_names, weights, strict=True)]
    log.info(f"Class weights: {format_list(descriptions, max_count=30)}.")
    return torch.tensor(weights, dtype=torch.float32, device=accelerator.device)


def _count_dataset_labels[Batch](
    config: TrainConfig,
    class_count: int,
    dataset: Dataset[Batch],
    count_labels: Callable[[Batch], Tensor],
    accelerator: Accelerator,
) -> Tensor:
    """Count in a seeded subset of augmented samples: the result is the same on resuming and on any number of ranks."""
    indices = np.random.default_rng(config.seed).permutation(len(dataset.names))[:MAX_COUNTED_SAMPLES].tolist()
    local_indices = indices[accelerator.process_index :: accelerator.num_processes]
    batch_keys: list[list[SampleKey]] = [[(index, (config.seed, index))] for index in local_indices]
    local_counts = torch.zeros(class_count, dtype=torch.int64)
    with (
        closing(load_batches(dataset, batch_keys, config.workers, torch.device("cpu"))) as batches,
        ProgressBar("counting labels", len(batch_keys)) as progress_bar,
    ):
        for _, batch in batches:
            local_counts += count_labels(batch)
            progress_bar.advance()
    counts: Tensor = accelerator.reduce(local_counts.to(accelerator.device)).cpu()
    return counts


def _compute_frequency_weights(label_counts: Tensor) -> list[float]:
    """Return ENet's weights (Paszke et al., 2016), which stay bounded for an absent class. The mean label gets 1."""
    frequencies = label_counts.double() / label_counts.sum().clamp(min=1)
    weights = 1 / (1.02 + frequencies).log()
    mean_weight = (weights * frequencies).sum()
    return (weights / mean_weight if mean_weight else weights).tolist()


def _compute_positive_weights(frequencies: Tensor) -> list[float]:
    """Return ENet's weight of each class's positive elements, relative to that of its negative ones."""
    return ((2.02 - frequencies).log() / (1.02 + frequencies).log()).tolist()
