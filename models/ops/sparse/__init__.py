"""Sparse tensors and convolution in any number of dimensions, in plain PyTorch. See docs/sparse.md."""

from segwright.models.ops.sparse.layers import SparseConv, SparseConvTranspose, SparseTensor
from segwright.models.ops.sparse.offsets import cross, cube, hybrid

__all__ = ["SparseConv", "SparseConvTranspose", "SparseTensor", "cross", "cube", "hybrid"]
