"""Conversion of the upstream code's checkpoints, whose network is identified by its tensor shapes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.meta_device import use_meta_device
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.unet import MinkowskiUNet
from segwright.models.minkowski.variants import VARIANTS
from segwright.models.spec import ModelIO

_RES16_STEM_KEY = "conv0p1s1.kernel"
_RES8_STEM_KEY = "conv1p1s1.kernel"
_CRF_KEY = "filter.conv.kernel"


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint for the `contents` of an upstream file, or None if they are not a Minkowski network."""
    upstream_state = contents.get("state_dict", contents)
    if not isinstance(upstream_state, Mapping):
        return None
    if not all(isinstance(value, Tensor) for value in upstream_state.values()):
        return None
    state_dict = {
        str(key).removeprefix("module.").removeprefix("model."): tensor for key, tensor in upstream_state.items()
    }
    stem_kernel = state_dict.get(_RES16_STEM_KEY, state_dict.get(_RES8_STEM_KEY))
    if stem_kernel is None:
        return None
    if "filter.kernel" in state_dict:  # the upstream CRF registers its kernel under two keys
        state_dict.setdefault(_CRF_KEY, state_dict.pop("filter.kernel"))
    stem_size = round(len(stem_kernel) ** (1 / 3)) if stem_kernel.ndim == 3 else 1
    config = MinkowskiUNetConfig().apply_overrides({"stem": stem_size, "crf": _CRF_KEY in state_dict}, path)
    config = config.apply_overrides({"name": _find_closest_variant(config, state_dict, path)})
    model_config = config.model_dump(mode="json")
    assumed_names = ["block_order", "stride_order"]
    if config.crf:
        assumed_names += ["crf_iterations", "crf_spatial_sigma", "crf_colour_sigma"]
    step = contents.get("iteration")
    metadata = ModelMetadata(
        task="minkowski",
        model_config=model_config,
        step=step if isinstance(step, int) else None,
        assumed_settings={f"model.{name}": model_config[name] for name in assumed_names},
    )
    return Checkpoint(metadata, state_dict, path=path)


def read_model_io(state_dict: Mapping[str, Tensor], path: Path) -> ModelIO:
    """Return the input channel count of the stem and the class count of the classifier. Errors name `path`."""
    stem_key = _RES8_STEM_KEY if _RES8_STEM_KEY in state_dict else _RES16_STEM_KEY
    classifier_key = "final.3.kernel" if "final.3.kernel" in state_dict else "final.kernel"
    with wrap_read_errors(path, "a Minkowski network", KeyError, IndexError):
        return ModelIO(state_dict[stem_key].shape[-2], state_dict[classifier_key].shape[-1], state_dict)


def _find_closest_variant(config: MinkowskiUNetConfig, state_dict: Mapping[str, Tensor], path: Path) -> str:
    """Compare shapes, since the network names in upstream files changed over time. Loading reports any mismatch."""
    block_paths = {tuple(key.split(".")[:2]) for key in state_dict if key.startswith("block")}
    blocks_per_stage = Counter(block_path[0] for block_path in block_paths)
    stage_names = [f"block{stage}" for stage in range(1, 9)]
    block_counts = tuple(blocks_per_stage[name] for name in stage_names if name in blocks_per_stage)
    candidates = [name for name, variant in VARIANTS.items() if variant.block_counts == block_counts]
    if not candidates:
        raise UserError(f"{path}: no known Minkowski network has {block_counts} blocks in its stages. Check the file.")
    model_io = read_model_io(state_dict, path)
    shapes = {(key, tensor.shape) for key, tensor in state_dict.items()}

    def count_mismatches(name: str) -> int:
        with use_meta_device():
            model = MinkowskiUNet(config.apply_overrides({"name": name}), model_io.in_channels, model_io.num_classes)
        return len(shapes ^ {(key, tensor.shape) for key, tensor in model.state_dict().items()})

    return min(candidates, key=count_mismatches)
