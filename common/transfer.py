"""Copies from the host to a device that do not wait for the device."""

import torch
from torch import Tensor


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the CPU `tensor` on `device`. A GPU copies it asynchronously from a pinned copy, so it may be reused."""
    if device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)
