"""Compile each kernel for real GPUs, with the arguments that the operators launch it with. Needs no GPU."""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from segwright.models.ops.kernels import convolution, deformable, indexing, search
from segwright.models.ops.sparse.fallback import Epilogue

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.kernels import get_kernels

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32", torch.int64: "i64"}
reports = []


def get_argument_type(value):
    if torch.is_tensor(value):
        return f"*{TYPES[value.dtype]}"
    if isinstance(value, tuple):
        return tuple(map(get_argument_type, value))
    return "fp32" if isinstance(value, float) else "i32"


class KernelCompiler:
    """Replaces a kernel. Like a real launch, it specializes on the value 1 and on multiples of 16."""

    def __init__(self, name, kernel):
        self.name = name
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile_kernel

    def compile_kernel(self, *arguments, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | keywords
        signature = {}
        constants = {}
        attributes = {}
        for index, parameter in enumerate(self.kernel.params):
            value = values[parameter.name]
            is_specialized = isinstance(value, int) and not parameter.do_not_specialize
            if parameter.is_constexpr or value is None or (is_specialized and value == 1):
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = value
                continue
            signature[parameter.name] = get_argument_type(value)
            if torch.is_tensor(value) or (is_specialized and value % 16 == 0):
                attributes[index,] = [["tt.divisibility", 16]]
        for architecture in (80, 90):
            source = ASTSource(self.kernel, signature, constants, attributes)
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            report = {
                "name": self.name,
                "architecture": architecture,
                "shared_bytes": compiled.metadata.shared,
                "uses_tensor_cores": "mma.sync" in compiled.asm["ptx"] or "wgmma" in compiled.asm["ptx"],
                "uses_async_copies": "cp.async" in compiled.asm["ptx"],
            }
            reports.append(report)


for name, (module, attribute) in get_kernels().items():
    setattr(module, attribute, KernelCompiler(name, getattr(module, attribute)))
convolution._select_precision = lambda features: "tf32x3" if features.dtype == torch.float32 else "tf32"

rows = torch.arange(5)
table = search.search_lines(rows, rows, rows[:2], [[0, 2], [1]])
block_index = indexing.build_block_index(table)
pair_index = list(indexing.build_pair_index(table))
for dtype, in_channels, out_channels, head_channels in [
    (torch.float32, 96, 128, 16),
    (torch.float16, 8, 32, 5),
    (torch.bfloat16, 384, 256, 128),
]:
    features = torch.zeros(5, in_channels, dtype=dtype)
    weight = features.new_zeros(3, in_channels, out_channels)
    epilogue = Epilogue([torch.ones(out_channels)] * 4, 1e-5, features.new_zeros(5, out_channels), has_relu=True)
    is_pointwise = dtype == torch.bfloat16
    output = convolution.compute_convolution(features, weight, None if is_pointwise else block_index, epilogue)
    convolution.compute_convolution(output, weight.mT, block_index, weight_indices=rows[:3])
    convolution.compute_weight_gradient(features, output, pair_index)

    values = features.new_zeros(1, 8, 2, head_channels)
    weights = torch.zeros(5, 2, 2, 4)
    offsets = None if dtype == torch.float16 else features.new_zeros(5, 2, 2, 4, 2)  # lifting has no offsets
    inputs = deformable.AttentionInputs(values, [2, 2, 2, 2], rows, torch.zeros(5, 1, 4, 2), offsets, weights)
    point_gradients = (torch.zeros(0),) * 2 if offsets is None else (offsets.float(), weights)
    deformable.compute_attention_gradients(
        inputs, deformable.compute_attention(inputs), values.float(), *point_gradients
    )
print(json.dumps(reports))
