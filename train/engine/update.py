"""One optimizer step, which all ranks apply together or skip together."""

import math
from dataclasses import dataclass
from itertools import groupby

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from segwright.common.torch_internals import copy_tensors


@dataclass(frozen=True)
class StepResult:
    """The outcome of a step. It is the same on every rank."""

    is_applied: bool
    is_loss_scale_search: bool  # skipped because fp16's loss scale is still too high, which is no error
    non_finite_micro_batches: list[int]  # the indices of the micro-batches whose loss was not finite
    metric_sums: dict[str, list[float]]  # flattened, over all micro-batches of all ranks
    flags: list[bool]  # each is true if it was on any rank


class Updater:
    """Applies the accumulated gradient, or restores the model's buffers if the step is skipped."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, accelerator: Accelerator) -> None:
        self.optimizer = optimizer
        self._accelerator = accelerator
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._buffers = sorted(model.buffers(), key=lambda buffer: str(buffer.dtype))
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        self._micro_batch_metrics: list[dict[str, Tensor]] = []

    def accumulate_metrics(self, values: dict[str, Tensor]) -> None:
        """Record one micro-batch's values, which must include "loss". It does not wait for the device."""
        self._micro_batch_metrics.append({name: value.detach() for name, value in values.items()})

    def apply_step(self, learning_rate: float, clip: float | None, flags: list[bool]) -> StepResult:
        """Step unless a loss or the gradient is not finite, and clear the gradients. It waits for the device once.

        Args:
            learning_rate: The rate, which each parameter group multiplies by its "lr_scale".
            clip: The gradient's maximum norm, if any.
            flags: Values to combine with those of the other ranks, in the step's one collective operation.
        """
        gradient_norm = self._accelerator.clip_grad_norm_(self._parameters, clip or math.inf)
        reduced_flags, losses, metric_sums = self._reduce_step_values(flags, gradient_norm)
        non_finite_indices = [index for index, loss in enumerate(losses) if not math.isfinite(loss)]
        is_applied = not non_finite_indices and math.isfinite(metric_sums["gradient_norm"][0])
        is_loss_scale_search = False
        scaler = self._accelerator.scaler
        if is_applied:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_scale", 1)
            self.optimizer.step()
            _copy_by_dtype(self._saved_buffers, self._buffers)
        elif scaler is not None:
            is_loss_scale_search = not non_finite_indices and scaler.get_scale() > 1
            scaler.update()
        self.discard_step(keep_buffers=is_applied)
        return StepResult(is_applied, is_loss_scale_search, non_finite_indices, metric_sums, reduced_flags)

    def discard_step(self, *, keep_buffers: bool = False) -> None:
        """Clear the gradients and metrics. Unless `keep_buffers`, also undo the changes to batch-norm statistics."""
        if not keep_buffers:
            _copy_by_dtype(self._buffers, self._saved_buffers)
        self._micro_batch_metrics.clear()
        self.optimizer.zero_grad()

    def _reduce_step_values(
        self, flags: list[bool], gradient_norm: Tensor
    ) -> tuple[list[bool], list[float], dict[str, list[float]]]:
        """Return the combined flags, the loss of each micro-batch of all ranks, and the sums of the metrics."""
        accelerator = self._accelerator
        device = accelerator.device
        records = self._micro_batch_metrics
        # Integers stay exact in float64, so that one tensor can hold the counts too.
        metrics = {name: torch.stack([record[name] for record in records]).double() for name in records[0]}
        losses = torch.zeros(len(records), accelerator.num_processes, dtype=torch.float64, device=device)
        losses[:, accelerator.process_index] = metrics["loss"]
        chunks = [torch.full((1,), float(flag), dtype=torch.float64, device=device) for flag in flags]
        chunks.append(losses.flatten())
        chunks.append(gradient_norm.double().view(1) * len(records))  # it is logged as a mean over micro-batches
        chunks += [values.sum(0).flatten() for values in metrics.values()]

        reduced = accelerator.reduce(torch.cat(chunks)).cpu().split([len(chunk) for chunk in chunks])
        reduced_flags = [bool(chunk) for chunk in reduced[: len(flags)]]
        reduced_losses, *sums = (chunk.tolist() for chunk in reduced[len(flags) :])
        return reduced_flags, reduced_losses, dict(zip(["gradient_norm", *metrics], sums, strict=True))


def _copy_by_dtype(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy consecutive tensors of one dtype together, since only then does a GPU need a single launch."""
    for _, pairs in groupby(zip(targets, sources, strict=True), lambda pair: pair[0].dtype):
        group_targets, group_sources = zip(*pairs, strict=True)
        copy_tensors(group_targets, group_sources)
