"""The one scoring loop, for `segwright evaluate` and for validation."""

from contextlib import closing
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from segwright.common.distributed import broadcast_buffers, reduce_any
from segwright.common.errors import format_list
from segwright.common.loader import Dataset, EvalConfig, load_inference_batches, plan_inference_batches
from segwright.common.progress import ProgressBar
from segwright.common.watchdog import StopRequest, StopRequested
from segwright.evaluate.predictor import NonFiniteOutputError, Predictor
from segwright.evaluate.result import EvaluationResult


class Metric[Output, Target](Protocol):
    """Accumulates a task's counts. Integer counts make the scores independent of the number of ranks."""

    def update(self, outputs: list[Output], targets: Target, /) -> None:
        """Add the results of one model pass, with the targets that `Dataset.iterate_passes` gave for it."""

    def all_reduce(self, accelerator: Accelerator, /) -> None:
        """Combine the counts of all ranks. It is called once on every rank, also on one that had no samples."""

    def compute(self) -> EvaluationResult:
        """Return the scores, which must be the same on every rank."""


@torch.no_grad()
def run_evaluation[Output](
    predictor: Predictor[Any, Output],
    dataset: Dataset[Any],
    metric: Metric[Output, Any],
    config: EvalConfig,
    accelerator: Accelerator,
    stop_request: StopRequest | None = None,
) -> EvaluationResult:
    """Score a predictor. Each batch goes to exactly one rank, and all ranks must call this.

    Args:
        predictor: Is reset before each batch. Its model is put into evaluation mode.
        dataset: The labeled samples.
        metric: A new metric, without counts.
        config: Gives the batch size and the worker count.
        accelerator: Gives the rank and the device.
        stop_request: If it gets a reason while passes remain, all ranks raise `StopRequested`.

    Returns:
        The result of `metric.compute`.
    """
    broadcast_buffers(predictor.model.eval(), accelerator)
    plan = plan_inference_batches(dataset, config, accelerator)
    is_complete = False
    error_messages = []
    try:
        is_complete = _update_metric(predictor, dataset, metric, plan, config, stop_request or StopRequest())
    except NonFiniteOutputError as error:
        error_messages.append(str(error))
    predictor.reset()
    if reduce_any(accelerator, not is_complete):
        # All ranks raise the same exception, so that a training run can still save.
        error_messages = gather_object(error_messages)
        raise NonFiniteOutputError(error_messages[0]) if error_messages else StopRequested
    metric.all_reduce(accelerator)
    return metric.compute()


def _update_metric[Output](
    predictor: Predictor[Any, Output],
    dataset: Dataset[Any],
    metric: Metric[Output, Any],
    plan: list[list[int]],
    config: EvalConfig,
    stop_request: StopRequest,
) -> bool:
    """Return False if a stop was requested before the last pass."""
    with (
        closing(load_inference_batches(dataset, plan, config, predictor.device)) as batches,
        ProgressBar("scoring", sum(map(dataset.count_passes, plan))) as progress_bar,
    ):
        for indices, batch in batches:
            predictor.reset()
            pass_count = dataset.count_passes(indices)
            for pass_index, (inputs, targets) in enumerate(dataset.iterate_passes(indices, batch)):
                if stop_request.reason:
                    return False
                try:
                    metric.update(predictor.predict_batch(inputs), targets)
                except NonFiniteOutputError as error:
                    sample_names = format_list([dataset.names[index] for index in indices])
                    raise NonFiniteOutputError(f"{sample_names}: {error}") from None
                if pass_index < pass_count:  # the count may be a lower bound
                    progress_bar.advance()
    return True
