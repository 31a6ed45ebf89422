"""Sparse tensors, and convolutions over them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.common.torch_internals import disable_compilation
from segwright.models.ops.sparse.convolution import apply_kernel_map
from segwright.models.ops.sparse.fallback import Epilogue
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.offsets import Offsets
from segwright.models.ops.sparse.voxels import Voxels, build_pyramid
from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast


@dataclass(frozen=True)
class SparseTensor:
    """One row of `features` per voxel. The `voxels` are sorted by batch index and then by each axis."""

    features: Tensor
    voxels: Voxels

    @classmethod
    @disable_compilation
    def from_rows(cls, coords: Tensor, features: Tensor) -> tuple["SparseTensor", Tensor]:
        """Create a sparse tensor from unsorted rows. Of rows with equal coordinates, the first is kept.

        Args:
            coords: Integer tensor of shape (N, 1 + D), batch index first.
            features: Tensor of shape (N, C).

        Returns:
            The tensor, and each row's voxel index, of shape (N,). `tensor.features[indices]` restores the input order.
        """
        check_coords(coords, features)
        (voxels,), first_rows, voxel_indices = build_pyramid(coords)
        return cls(features.index_select(0, first_rows), voxels), voxel_indices

    @property
    def coords(self) -> Tensor:
        """Coordinates of shape (voxel_count, 1 + D), in the input's units: multiples of `voxels.stride`."""
        return self.voxels.coords

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Return a tensor on the same voxels with other `features`, of shape (voxel_count, C)."""
        return SparseTensor(features, self.voxels)


def check_coords(coords: Tensor, features: Tensor) -> None:
    """Raise `ValueError` unless `coords` has a batch index and integer coordinates for each row of `features`."""
    if coords.is_floating_point() or coords.ndim != 2 or coords.shape[1] < 2 or len(coords) != len(features):
        raise ValueError(
            f"Expected integer coords of shape ({len(features)}, 1 + D), one row for each row of features, "
            f"got {coords.dtype} of shape {tuple(coords.shape)}."
        )


class SparseConv(CachingModule):
    """y[u] = Σ x[u + offset · dilation · input stride] @ kernel[offset], over the voxels that exist.

    With stride 1 the output has the input's voxels. Otherwise it has the coarse cells that contain any of them.

    Args:
        inputs: Number of input channels.
        outputs: Number of output channels.
        offsets: The kernel shape, such as `cube(3, 3, 3)`.
        stride: Downsampling factor, for all axes or for each.
        dilation: Factor applied to `offsets`.
        bias: Whether to add a learned bias.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        offsets: Offsets,
        stride: int | Sequence[int] = 1,
        dilation: int = 1,
        *,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.offsets = tuple(tuple(step * dilation for step in offset) for offset in offsets)
        self.stride = (stride,) * len(offsets[0]) if isinstance(stride, int) else tuple(stride)
        self.is_pointwise = len(offsets) == 1 and not any(offsets[0]) and max(self.stride) == 1
        bound = (len(offsets) * (outputs if isinstance(self, SparseConvTranspose) else inputs)) ** -0.5
        shape = (inputs, outputs) if self.is_pointwise else (len(offsets), inputs, outputs)
        self.kernel = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(1, outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, x: SparseTensor, epilogue: Epilogue | None = None) -> SparseTensor:
        """Return the convolution of `x`. The `epilogue` is applied before the bias."""
        if len(x.voxels.stride) != len(self.stride) or x.features.shape[1] != self.kernel.shape[-2]:
            raise ValueError(
                f"Expected {len(self.stride)} axes after the batch index and {self.kernel.shape[-2]} channels, "
                f"got {len(x.voxels.stride)} axes and {x.features.shape[1]} channels."
            )
        kernel: Tensor = self.kernel
        if not torch.is_grad_enabled():  # with gradients, the operator casts it and keeps the gradient in float32
            kernel = self.compute_once("kernel", lambda: cast_for_autocast(self.kernel))
        if self.is_pointwise:
            voxels = x.voxels
            output = apply_kernel_map(x.features, kernel[None], None, epilogue)
        else:
            voxels, kernel_map = self._find_output_voxels(x.voxels)
            output = apply_kernel_map(x.features, kernel, kernel_map, epilogue)
        return SparseTensor(output if self.bias is None else output + self.bias, voxels)

    def _find_output_voxels(self, voxels: Voxels) -> tuple[Voxels, KernelMap]:
        if max(self.stride) == 1:
            return voxels, voxels.get_submanifold_map(self.offsets)
        coarser = voxels.downsample(self.stride)
        return coarser, coarser.get_strided_map(self.offsets)


class SparseConvTranspose(SparseConv):
    """y[v + offset · dilation · output stride] += x[v] @ kernel[offset], on the voxels that x was downsampled from."""

    def _find_output_voxels(self, voxels: Voxels) -> tuple[Voxels, KernelMap]:
        finer = voxels.finer
        if tuple(size * step for size, step in zip(finer.stride, self.stride, strict=True)) != voxels.stride:
            raise ValueError(
                f"stride={self.stride} does not upsample voxels of stride {voxels.stride} to their finer level of "
                f"stride {finer.stride}. Use the stride of the convolution that downsampled them."
            )
        return finer, voxels.get_strided_map(self.offsets).transpose()
