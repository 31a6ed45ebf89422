"""Device tuning, as one pass over a finished model."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.torch_internals import BatchNorm
from segwright.models.ops.cpu import CpuConv2d, CpuConv3d, CpuLinear
from segwright.models.ops.gpu import GpuConv2d, GpuConv3d, GpuLinear, GpuPatchConv2d, prepare_convolution_weight
from segwright.models.ops.norms import ChannelsLastInstanceNorm2d, get_batch_norm_affine
from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast
from segwright.models.spec import TaskModel

_BASE_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    **dict.fromkeys((CpuLinear, GpuLinear), nn.Linear),
    **dict.fromkeys((CpuConv2d, GpuConv2d, GpuPatchConv2d), nn.Conv2d),
    **dict.fromkeys((CpuConv3d, GpuConv3d), nn.Conv3d),
}


def optimize_for_device[M: TaskModel](model: M, device: torch.device) -> M:
    """Replace layers of `model` by faster subclasses, in place, and return it.

    The state dict stays the same and outputs change only by rounding. The model can still be trained, moved to another
    device and exported.
    """
    for root in model.get_optimized_modules():
        for module in root.modules():
            module.__class__ = _BASE_CLASSES.get(type(module), type(module))  # undoes a pass for another device
            if type(module) is nn.Sequential and any(_can_fold(*pair) for pair in pairwise(module)):
                module.__class__ = FoldingSequential
            elif type(module) is nn.InstanceNorm2d and not module.affine and not module.track_running_stats:
                module.__class__ = ChannelsLastInstanceNorm2d
            else:
                module.__class__ = _select_cpu_class(module) if device.type == "cpu" else _select_gpu_class(module)
    return model


class FoldingSequential(CachingModule, nn.Sequential):
    """Runs a convolution and the batch norm after it as one convolution, while that norm uses stored statistics."""

    def forward(self, input: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if layers and not layers[0].training and _can_fold(layer, layers[0]):
                assert isinstance(layer, nn.Conv2d)
                weight, bias = self.compute_once(len(layers), partial(_fold_weights, layer, layers[0]))
                input = F.conv2d(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
                layers.pop(0)
            else:
                input = layer(input)
        return input


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    """Exact types only: a subclass, such as timm's `BatchNormAct2d`, may do more."""
    if not isinstance(conv, nn.Conv2d) or _BASE_CLASSES.get(type(conv), type(conv)) is not nn.Conv2d:
        return False
    if not isinstance(norm, BatchNorm) or type(norm) not in (nn.BatchNorm2d, nn.SyncBatchNorm):
        return False
    return conv.bias is None and conv.padding_mode == "zeros" and norm.affine and norm.track_running_stats


def _fold_weights(conv: nn.Conv2d, norm: nn.Module) -> tuple[Tensor, Tensor]:
    assert isinstance(norm, BatchNorm)
    scale, shift = get_batch_norm_affine(norm)
    return prepare_convolution_weight(conv.weight * scale.view(-1, 1, 1, 1)), cast_for_autocast(shift)


def _select_cpu_class(module: nn.Module) -> type[nn.Module]:
    if type(module) is nn.Linear:
        return CpuLinear
    if type(module) is nn.Conv2d and _is_dense_with_same_padding(module):
        return CpuConv2d
    if type(module) is nn.Conv3d and _is_dense_with_same_padding(module) and set(module.stride) == {1}:
        return CpuConv3d
    return type(module)


def _select_gpu_class(module: nn.Module) -> type[nn.Module]:
    if type(module) is nn.Linear:
        return GpuLinear
    if type(module) is nn.Conv2d and module.padding_mode == "zeros":
        return GpuPatchConv2d if _is_patch_embedding(module) else GpuConv2d
    if type(module) is nn.Conv3d and module.padding_mode == "zeros":
        return GpuConv3d
    return type(module)


def _is_patch_embedding(conv: nn.Conv2d) -> bool:
    size = conv.kernel_size[0]
    is_dense = conv.groups == 1 and set(conv.dilation) == {1} and conv.padding == (0, 0)
    return is_dense and size > 1 and conv.kernel_size == conv.stride == (size, size)


def _is_dense_with_same_padding(conv: nn.Conv2d | nn.Conv3d) -> bool:
    """Of the last two axes."""
    size = conv.kernel_size[-1]
    is_dense = conv.groups == 1 and set(conv.dilation) == {1} and len(set(conv.stride)) == 1
    has_same_padding = conv.padding_mode == "zeros" and conv.padding[-2:] == (size // 2, size // 2)
    return is_dense and has_same_padding and conv.kernel_size[-2] == size
