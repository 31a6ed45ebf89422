"""Starting from a pretrained encoder of Point Transformer V3, whose file has no decoder or no classifier."""

from dataclasses import replace

from segwright.common.checkpoint import Checkpoint
from segwright.common.logging import log
from segwright.common.state_dict import has_module_prefix
from segwright.models.minkowski.ptv3.network import PointTransformer

_DECODER = "backbone.dec"
_CLASSIFIER = "seg_head"


def adapt_ptv3_checkpoint(checkpoint: Checkpoint, network: PointTransformer, *, is_inherited: bool) -> Checkpoint:
    """Return the initial weights of `network`. With `is_inherited`, the run took its settings from `checkpoint`."""
    if is_inherited:  # the voxel size is not among them
        checkpoint = replace(checkpoint, metadata=checkpoint.metadata.remove_assumed_settings(["data.voxel"]))
    return _complete_encoder(checkpoint, network)


def _complete_encoder(checkpoint: Checkpoint, network: PointTransformer) -> Checkpoint:
    """Return `checkpoint` with the decoder and the classifier of `network` where its own are absent or cannot fit.

    The log lists both modules. Any other difference remains, and is an error when the result is loaded.
    """
    stored_modules = _list_modules(list(checkpoint.state_dict))
    initial_state = network.state_dict()
    network_modules = _list_modules(list(initial_state))
    if (_DECODER in stored_modules) != (_DECODER in network_modules):
        replaced_modules = [_DECODER, _CLASSIFIER]
    elif _CLASSIFIER not in stored_modules:
        replaced_modules = [_CLASSIFIER]
    else:
        return checkpoint
    new_modules = [name for name in replaced_modules if name in network_modules]
    unused_modules = [name for name in replaced_modules if name in stored_modules]
    message = f"Not loaded from {checkpoint.path}, and initialized at random: {', '.join(new_modules)}."
    log.info(f"{message} The file's own are not used: {', '.join(unused_modules)}." if unused_modules else message)
    state_dict = {
        key: value for key, value in checkpoint.state_dict.items() if not has_module_prefix(key, unused_modules)
    }
    state_dict |= {key: value for key, value in initial_state.items() if has_module_prefix(key, new_modules)}
    model_config = {**checkpoint.metadata.model_config, "decoder": network.config.decoder}
    return replace(checkpoint, state_dict=state_dict).replace_metadata(model_config=model_config, class_names=())


def _list_modules(keys: list[str]) -> list[str]:
    return [name for name in (_DECODER, _CLASSIFIER) if any(has_module_prefix(key, [name]) for key in keys)]
