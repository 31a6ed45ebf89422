"""The layers of Point Transformer V3. Attribute names and list positions are Pointcept's state-dict keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.minkowski.layers import apply_batch_norm
from segwright.models.minkowski.ptv3.attention import PatchAttention, Patches
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.indices import BLOCK_KERNEL_SIZE, STEM_SIZE
from segwright.models.ops.memory import split_for_cpu_inference
from segwright.models.ops.sparse.convolution import apply_kernel_map
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast

MLP_EXPANSION = 4
CPU_MLP_CHUNK_SIZE = 2048  # rows


class SubmanifoldConv(CachingModule):
    """A sparse convolution with stride 1, whose weight has spconv's shape (out_channels, x, y, z, in_channels)."""

    def __init__(self, in_channels: int, out_channels: int, size: int, *, bias: bool) -> None:
        super().__init__()
        bound = (size**3 * in_channels) ** -0.5
        self.weight = nn.Parameter(torch.empty(out_channels, size, size, size, in_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, kernel_map: KernelMap) -> Tensor:
        if torch.is_grad_enabled():  # the operator casts the weight, and keeps its gradient in float32
            matrices = self._get_matrices()
        else:
            matrices = self.compute_once("matrices", lambda: cast_for_autocast(self._get_matrices()))
        output = apply_kernel_map(x, matrices, kernel_map)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _get_matrices(self) -> Tensor:
        """Return the weight in the shape (offset_count, in_channels, out_channels). A CPU needs no copy."""
        matrices = self.weight.flatten(1, 3).permute(1, 2, 0)
        return matrices if matrices.is_cpu else matrices.contiguous()


def create_norm(config: PointTransformerConfig, channels: int) -> nn.Module:
    """Return the norm of the layers outside the blocks."""
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01) if config.family == "ptv3" else nn.LayerNorm(channels)


def apply_norm_gelu(norm: nn.Module, x: Tensor) -> Tensor:
    """Return `gelu(norm(x))` for a result of `create_norm`."""
    return F.gelu(apply_batch_norm(norm, x))


class Stem(nn.Module):
    def __init__(self, config: PointTransformerConfig, in_channels: int, channels: int) -> None:
        super().__init__()
        if config.family == "ptv3":
            self.conv = SubmanifoldConv(in_channels, channels, STEM_SIZE, bias=False)
        else:
            self.linear = nn.Linear(in_channels, channels)
        self.norm = create_norm(config, channels)

    def forward(self, x: Tensor, kernel_map: KernelMap | None) -> Tensor:
        """Only the convolutional stem gets a `kernel_map`."""
        return apply_norm_gelu(self.norm, self.linear(x) if kernel_map is None else self.conv(x, kernel_map))


class Downsample(nn.Module):
    def __init__(self, config: PointTransformerConfig, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(in_channels, channels)
        self.norm = nn.ModuleList([create_norm(config, channels)])

    def forward(self, x: Tensor, children: Tensor) -> Tensor:
        """Pool the rows of `x` in `children`, of shape (8, coarse_voxel_count), where -1 is a missing child."""
        children = torch.where(children >= 0, children, children.amax(0))  # a repeated row leaves the maximum as it is
        return apply_norm_gelu(self.norm[0], F.embedding(children, self.proj(x)).amax(0))


class Upsample(nn.Module):
    def __init__(self, config: PointTransformerConfig, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = nn.ModuleList([nn.Linear(in_channels, channels), create_norm(config, channels)])
        self.proj_skip = nn.ModuleList([nn.Linear(skip_channels, channels), create_norm(config, channels)])
        self._convolves_skip_branch = config.family == "ptv3"

    def forward(self, x: Tensor, skip: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of the finer level, and the input of the next block's convolution."""
        x = apply_norm_gelu(self.proj[1], self.proj[0](x))
        skip = apply_norm_gelu(self.proj_skip[1], self.proj_skip[0](skip))
        x = skip + x.index_select(0, parents)
        return x, skip if self._convolves_skip_branch else x


class Mlp(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, MLP_EXPANSION * channels)
        self.fc2 = nn.Linear(MLP_EXPANSION * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        chunks = split_for_cpu_inference(x, CPU_MLP_CHUNK_SIZE)
        outputs: list[Tensor] = [self.fc2(F.gelu(self.fc1(chunk))) for chunk in chunks]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class Block(nn.Module):
    """Three residual branches: a convolution as the position encoding, attention, and an MLP."""

    def __init__(self, config: PointTransformerConfig, channels: int, drop_rate: float) -> None:
        super().__init__()
        conv = SubmanifoldConv(channels, channels, BLOCK_KERNEL_SIZE, bias=True)
        self.cpe = nn.ModuleList([conv, nn.Linear(channels, channels), nn.LayerNorm(channels)])
        self.norm1 = nn.Sequential(nn.LayerNorm(channels))
        self.attn = PatchAttention(config, channels)
        self.norm2 = nn.Sequential(nn.LayerNorm(channels))
        self.mlp = nn.Sequential(Mlp(channels))
        self.drop_rate = drop_rate
        self._convolves_mlp_branch = config.family == "ptv3" and config.release == "v1.5.1"

    def forward(self, x: Tensor, conv_input: Tensor, kernel_map: KernelMap, patches: Patches) -> tuple[Tensor, Tensor]:
        """Return the new `x`, and the next block's `conv_input`. All have shape (voxel_count, channels)."""
        conv, linear, norm = self.cpe
        x = x + norm(linear(conv(conv_input, kernel_map)))
        x = x + self._drop_rows(self.attn(self.norm1(x), patches))
        mlp_branch = self._drop_rows(self.mlp(self.norm2(x)))
        x = x + mlp_branch
        return x, mlp_branch if self._convolves_mlp_branch else x

    def _drop_rows(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_rate):
            return branch
        return branch * F.dropout(branch.new_ones(branch.shape[0], 1), self.drop_rate)
