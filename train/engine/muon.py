"""Muon (Jordan et al., 2024) for hidden weight matrices, with AdamW for all other parameters.

`torch.optim.Muon` takes no convolution kernels and no other parameters, and iterates in bfloat16, which most CPUs
emulate.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
ITERATION_COUNT = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
UPDATE_RMS = 0.2  # that of a typical AdamW update, so that both take the same learning rate


class MuonAdamW(torch.optim.AdamW):
    """Applies Muon to the parameter groups whose "is_hidden_matrix" is true, and AdamW to the others."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all parameters. It consumes the gradients of the hidden matrices, so that AdamW skips them."""
        for group in self.param_groups:
            if group.get("is_hidden_matrix"):
                for parameter in group["params"]:
                    self._update_matrix(parameter, group)
        super().step(closure)

    def _update_matrix(self, parameter: Tensor, group: dict[str, Any]) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros(())  # AdamW's `load_state_dict` requires this slot
            state["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM)
        update = orthogonalize_matrix(gradient.lerp(momentum, MOMENTUM).flatten(1))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(update.reshape(parameter.shape), alpha=group["lr"] * UPDATE_RMS * max(update.shape) ** 0.5)
        parameter.grad = None


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the singular vectors of `matrix` (rows, columns), and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    # Each iteration multiplies the matrix by a polynomial of its Gram matrix. These factors have only shape
    # (rows, rows), so they are combined first, and the wide matrix takes part in two products instead of ten.
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(ITERATION_COUNT):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return reduce(torch.matmul, reversed(factors)) @ matrix
