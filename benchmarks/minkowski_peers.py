"""The peers of minkowski.py: spconv for a forward pass, and gather, multiply and `index_add_` for a training pass.

Each replaces the convolution inside our network, and must reproduce our logits.
"""

import copy
import json
import sys
import timeit
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from minkowski import create_model_workload, load_scene
from side_by_side import get_peak_memory_gb
from torch import nn

from segwright.models import load
from segwright.models.ops.sparse import SparseConv, SparseConvTranspose, SparseTensor, cube, layers


def use_index_add():
    """Replace the convolution with `index_add_`. It uses our neighbor search, and caches each map's pairs."""

    original_function = layers.apply_kernel_map

    def apply_kernel_map(features, weight, kernel_map, epilogue):
        if kernel_map is None:
            return original_function(features, weight, kernel_map, epilogue)
        neighbors = kernel_map.neighbors
        if not hasattr(neighbors, "pairs"):
            neighbors.pairs = [(rows := (row >= 0).nonzero()[:, 0], row[rows].long()) for row in neighbors.table]
        output = features.new_zeros(neighbors.table.shape[1], weight.shape[2])
        for matrix, (output_rows, input_rows) in zip(weight, neighbors.pairs, strict=True):
            output.index_add_(0, output_rows, features.index_select(0, input_rows) @ matrix)
        return output if epilogue is None else epilogue.apply_to(output)

    return patch.object(layers, "apply_kernel_map", apply_kernel_map)


class SpconvLayer(nn.Module):
    """Replaces a `SparseConv`. The `voxels` of its input and output are spconv's tensors."""

    def __init__(self, convolution):
        super().__init__()
        self.convolution = convolution

    def forward(self, x, epilogue=None):
        output = self.convolution(x.voxels.replace_feature(x.features))
        return SparseTensor(output.features if epilogue is None else epilogue.apply_to(output.features), output)


class SpconvUNet(nn.Module):
    """A copy of a 3D `MinkowskiUNet` on spconv's layers. They are submodules, so an optimizer sees their weights."""

    def __init__(self, model, package="spconv"):
        super().__init__()
        self.spconv = import_module(f"{package}.pytorch")
        self.network = copy.deepcopy(model)
        level = 0
        for name, layer in model.named_modules():  # the U-Net registers its layers in execution order
            if not isinstance(layer, SparseConv):
                continue
            if layer.is_pointwise:
                self.network.set_submodule(name, PointwiseLayer(copy.deepcopy(layer)))
                continue
            size = round(len(layer.offsets) ** (1 / 3))
            channels = layer.kernel.shape[1:]
            if isinstance(layer, SparseConvTranspose):
                level -= 1
                converted = self.spconv.SparseInverseConv3d(*channels, 2, indice_key=f"down {level}", bias=False)
            elif size == 2:
                converted = self.spconv.SparseConv3d(*channels, 2, 2, indice_key=f"down {level}", bias=False)
                level += 1
            else:
                converted = self.spconv.SubMConv3d(*channels, size, indice_key=f"{size} {level}", bias=False)
            order = [layer.offsets.index(offset) for offset in cube(size, size, size, last_axis_fastest=True)]
            weight = layer.kernel.detach()[order].permute(2, 0, 1)
            converted.weight.data = weight.reshape(converted.weight.shape).contiguous()
            self.network.set_submodule(name, SpconvLayer(converted))
        self.train(model.training)

    def cast_kernels(self, dtype):
        """Cast the convolutions once, so that inference under autocast does not cast them in each call."""
        for module in self.modules():
            if isinstance(module, SpconvLayer | PointwiseLayer):
                module.to(dtype)

    def forward(self, coords, feats, _colors=None):
        """The rows of `coords` must be distinct and not negative."""
        last_item, *upper_limits = coords.amax(0).tolist()
        shape = [(limit // 16 + 1) * 16 for limit in upper_limits]
        tensor = self.spconv.SparseConvTensor(feats, coords, shape, last_item + 1)
        return self.network.compute_voxel_logits(SparseTensor(feats, tensor))


class PointwiseLayer(nn.Module):
    """Runs a pointwise `SparseConv` as a matrix product, like spconv."""

    def __init__(self, layer):
        super().__init__()
        self.kernel = layer.kernel
        self.bias = layer.bias

    def forward(self, x, epilogue=None):
        output = x.features @ self.kernel
        output = output if self.bias is None else output + self.bias
        return x.with_features(output if epilogue is None else epilogue.apply_to(output))


if __name__ == "__main__":
    case = sys.argv[1]
    repeat_count = int(sys.argv[2])
    directory = Path(sys.argv[3])
    network = load(next(directory.glob("*.pth")))
    scene = load_scene(directory)
    expected = create_model_workload("forward", network, scene)()
    if case.startswith("forward"):
        network = SpconvUNet(network)
    with nullcontext() if case.startswith("forward") else use_index_add():
        difference = (create_model_workload("forward", network, scene)() - expected).abs().max()
        function = create_model_workload(case, network, scene)
        seconds = timeit.repeat(function, "import gc; gc.enable()", number=1, repeat=repeat_count)
    print(f"largest difference: {difference:.1e}", file=sys.stderr)
    print(json.dumps({"seconds": seconds, "peak_gb": get_peak_memory_gb()}))
