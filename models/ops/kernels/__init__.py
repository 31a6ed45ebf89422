"""Triton kernels. An operator imports its kernel only if `kernel_selection.py` selects it."""
