"""A setting of the C allocator, for commands that compute on a CPU. It affects the whole process."""

import ctypes
import platform

import torch

# The options' numbers in malloc.h
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def reuse_freed_memory(device: torch.device) -> None:
    """If `device` is a CPU, make glibc keep freed memory instead of returning it to the system.

    Mapping the pages of large tensors again takes a sixth of a training step. Keeping them fragments the heap, which
    can nearly double the peak when activations are recomputed.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MMAP_MAX, 0)
