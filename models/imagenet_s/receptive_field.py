"""RF-ConvNeXt (Gao et al., RF-Next): depthwise convolutions that search for their dilation."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.imagenet_s.config import RFMode

MAX_BRANCHES = 3
INITIAL_BRANCH_WEIGHT = 0.01
EXPANSION_FACTORS = (0.5, 1, 1.5)


class RFConv2d(nn.Module):
    """A depthwise convolution that applies one kernel at up to three dilations, and mixes the results.

    Attributes:
        sample_weights: The learned, unnormalized weight of each branch.
        dilations: The vertical and horizontal dilation of each branch.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach())
        self.bias = nn.Parameter(bias.detach())
        self.sample_weights = nn.Parameter(torch.full((MAX_BRANCHES,), INITIAL_BRANCH_WEIGHT))
        self.dilations = [(1, 1)]  # Python integers, so that `forward` does not synchronize with the device

    def forward(self, x: Tensor) -> Tensor:
        if len(self.dilations) == 1:
            return self._convolve(x, self.weight, self.bias, self.dilations[0])
        # The branch weights sum to 1, so scaling the small kernels equals scaling the large outputs.
        outputs: list[Tensor] = []
        for branch_weight, dilation in zip(self.compute_branch_weights(), self.dilations, strict=True):
            bias = None if outputs else self.bias
            outputs.append(self._convolve(x, branch_weight * self.weight, bias, dilation))
        return sum(outputs[1:], outputs[0])

    @staticmethod
    def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: tuple[int, int]) -> Tensor:
        return F.conv2d(x, kernel, bias, padding="same", dilation=dilation, groups=len(kernel))

    def compute_branch_weights(self) -> Tensor:
        """Return one non-negative weight for each of `dilations`. They sum to 1."""
        magnitudes = self.sample_weights[: len(self.dilations)].abs()
        return magnitudes / magnitudes.sum()

    def collapse_branches(self) -> None:
        """Replace the branches by a single one at the weighted mean of their dilations."""
        weights = self.compute_branch_weights().tolist() if len(self.dilations) > 1 else [1]
        means = []
        for axis_dilations in zip(*self.dilations, strict=True):
            weighted_sum = sum(weight * dilation for weight, dilation in zip(weights, axis_dilations, strict=True))
            means.append(max(1, round(weighted_sum / sum(weights))))
        self.dilations = [(means[0], means[1])]

    def expand_branches(self) -> None:
        """Replace the branches by equally weighted ones around the weighted mean of their dilations."""
        self.collapse_branches()
        vertical, horizontal = self.dilations[0]
        candidates = [
            (max(1, round(vertical * factor)), max(1, round(horizontal * factor))) for factor in EXPANSION_FACTORS
        ]
        self.dilations = list(dict.fromkeys(candidates))
        nn.init.constant_(self.sample_weights, INITIAL_BRANCH_WEIGHT)

    @torch.no_grad()
    def merge_branches(self) -> None:
        """Replace the branches by one large, undilated kernel that computes the same function."""
        row_radius = self.weight.shape[2] // 2
        column_radius = self.weight.shape[3] // 2
        center_row = row_radius * max(vertical for vertical, _ in self.dilations)
        center_column = column_radius * max(horizontal for _, horizontal in self.dilations)
        merged_kernel = self.weight.new_zeros(*self.weight.shape[:2], 2 * center_row + 1, 2 * center_column + 1)
        for branch_weight, (vertical, horizontal) in zip(self.compute_branch_weights(), self.dilations, strict=True):
            rows = _get_tap_slice(center_row, row_radius, vertical)
            columns = _get_tap_slice(center_column, column_radius, horizontal)
            merged_kernel[:, :, rows, columns] += branch_weight * self.weight
        self.weight = nn.Parameter(merged_kernel)
        self.dilations = [(1, 1)]
        nn.init.constant_(self.sample_weights, INITIAL_BRANCH_WEIGHT)

    def has_enlarged_receptive_field(self, mode: RFMode) -> bool:
        """Return whether a finished search gave this layer a dilation above 1.

        A dilation of 1 expands to the branches 1 and 2, and those merge into a kernel of size 13.
        """
        if mode == "search":
            return False
        if mode == "merge":
            return self.weight.shape[2] > 13
        max_dilation, _ = self.dilations[-1]
        return max_dilation > (1 if mode == "single" else 2)

    def get_extra_state(self) -> Tensor:
        """Return the dilations as an int64 tensor of shape (3, 2), with zeros for unused branches."""
        return torch.tensor(self.dilations + [(0, 0)] * (MAX_BRANCHES - len(self.dilations)), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the dilations from the result of `get_extra_state`."""
        self.dilations = [(vertical, horizontal) for vertical, horizontal in state.tolist() if vertical != 0]


def get_rf_layers(model: nn.Module) -> list[RFConv2d]:
    """Return the RF layers of `model`, in order."""
    return [module for module in model.modules() if isinstance(module, RFConv2d)]


def insert_rf_layers(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Replace each depthwise convolution of a ConvNeXt by an `RFConv2d`, in place.

    A layer that is in `state_dict` takes its kernel size and its dilations from there.
    """
    block: Any
    for name, block in list(model.named_modules()):
        if not hasattr(block, "conv_dw"):
            continue
        kernel = block.conv_dw.weight
        stored_kernel = state_dict.get(f"{name}.conv_dw.weight")
        if stored_kernel is not None and stored_kernel.shape[2:] != kernel.shape[2:]:
            kernel = kernel.new_zeros(*kernel.shape[:2], *stored_kernel.shape[2:])
        block.conv_dw = RFConv2d(kernel, block.conv_dw.bias)
        stored_dilations = state_dict.get(f"{name}.conv_dw._extra_state")
        if stored_dilations is not None:
            block.conv_dw.set_extra_state(stored_dilations)


def _get_tap_slice(center: int, radius: int, dilation: int) -> slice:
    return slice(center - radius * dilation, center + radius * dilation + 1, dilation)
