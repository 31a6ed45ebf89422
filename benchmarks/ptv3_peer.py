"""The peer of ptv3.py's `forward` cases: the network of Pointcept v1.5.1, which must reproduce our logits.

    ptv3_peer.py POINTCEPT_DIRECTORY {plain,fused} CASE REPEAT_COUNT DIRECTORY

`plain` is its attention without flash attention. `fused` puts PyTorch's fused attention, in float32, in place of flash
attention. It needs spconv's CPU wheel and addict; `torch.segment_reduce` replaces torch_scatter.
"""

import json
import sys
import timeit
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
import torch.nn.functional as F
from side_by_side import get_peak_memory_gb

from segwright.models import load


def compute_fused_attention(qkv, _patch_starts, max_seqlen, dropout_p, softmax_scale):
    """Replace `flash_attn_varlen_qkvpacked_func` for one cloud, whose patches all have the same length."""
    queries, keys, values = qkv.unflatten(0, (-1, min(max_seqlen, len(qkv)))).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, None, dropout_p, scale=softmax_scale).transpose(1, 2)


def reduce_segments(values, offsets, reduce):
    """Replace `torch_scatter.segment_csr`."""
    return torch.segment_reduce(values, reduce, offsets=offsets, unsafe=True)


def import_network_module(source_directory):
    """Import Pointcept's network without its other models, which need compiled CUDA operators."""
    sys.path.insert(0, str(source_directory))
    module_attributes = {
        "pointcept.models": {"__path__": [str(source_directory / "pointcept" / "models")]},
        "pointcept.models.point_prompt_training": {"PDNorm": None},
        "flash_attn": {"flash_attn_varlen_qkvpacked_func": compute_fused_attention},
        "torch_scatter": {"segment_csr": reduce_segments},
    }
    for name, attributes in module_attributes.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    return import_module("pointcept.models.point_transformer_v3.point_transformer_v3m1_base")


def create_peer_pass(source_directory, attention, model, coords, feats):
    """Return a function that computes the logits of our `model` with Pointcept's network."""
    module = import_network_module(source_directory)
    backbone = module.PointTransformerV3(
        order=model.config.curves,
        enc_patch_size=(1024,) * 5,
        dec_patch_size=(1024,) * 4,
        enable_flash=attention == "fused",
        upcast_attention=False,
        upcast_softmax=False,
    ).eval()
    backbone.load_state_dict(model.backbone.state_dict())
    for layer in backbone.modules():
        if isinstance(layer, module.spconv.SubMConv3d):
            layer.train()  # on a CPU, spconv adds a bias only in this mode
    inputs = {"coord": feats[:, :3], "grid_coord": coords[:, 1:], "feat": feats, "batch": coords[:, 0].long()}

    @torch.no_grad()
    def run_pass():
        with patch.object(torch, "randperm", torch.arange), patch.object(torch.Tensor, "half", torch.Tensor.float):
            return model.seg_head(backbone(inputs).feat)

    return run_pass


if __name__ == "__main__":
    source, attention_name, _, repeat_count, directory = sys.argv[1:]
    network = load(Path(directory, "weights.pth"), release="v1.5.1", patch_size=1024).requires_grad_(False)
    network_inputs = torch.load(Path(directory, "inputs.pt"))
    function = create_peer_pass(Path(source), attention_name, network, *network_inputs)
    seconds = timeit.repeat(function, "import gc; gc.enable()", number=1, repeat=int(repeat_count))
    print(f"largest difference: {(function() - network(*network_inputs)).abs().max():.1e}", file=sys.stderr)
    print(json.dumps({"seconds": seconds, "peak_gb": get_peak_memory_gb()}))
