"""The initial weights of `quick_start`, for short runs."""

import torch
from torch import nn


@torch.no_grad()
def init_identity_weights(model: nn.Module, scale: int) -> None:
    """Initialize an `ESR` in place, so that it starts as a blur of its input, multiplied by `scale`².

    PyTorch's default weights attenuate the signal in each layer, and training takes many steps to undo that. These
    weights preserve its magnitude on the shortest path to the output, where two channels carry a copy of the input.
    """
    for block_name in ("head", "feat_extract", "spacetime_fuse.recons"):
        for module in model.get_submodule(block_name).modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
    if len(model.get_parameter("head.conv2d.weight")) < 2:
        return
    identity = torch.zeros(3, 3)
    identity[1, 1] = 1
    blur = torch.tensor([1, 2, 1]).outer(torch.tensor([1, 2, 1])) / 16
    kernels = {
        "head": identity,
        "feat_extract.convblock.0": 4 * blur,
        "spacetime_fuse.recons.2": identity,
        "tail": scale**2 / 2 * identity,  # attention starts near 0.5, and an input event represents scale² events
    }
    for name, kernel in kernels.items():
        conv = model.get_submodule(f"{name}.conv2d")
        for parameter in conv.parameters():
            parameter[:2] = 0
        conv.get_parameter("weight")[[0, 1], [0, 1]] = kernel
    for parameter in model.get_submodule("spacetime_fuse.recons.1.conv2d").parameters():
        parameter[:2] = 0  # the deeper path contributes to these two channels only as it learns
