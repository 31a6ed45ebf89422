"""Stand-in weights of Point Transformer V3 in the layouts of the published files."""

from pathlib import Path

import numpy as np
import torch

from support.clouds import RECORDING_DIRECTORY
from support.recorded import generate_state_dict


def write_model_file(case, path):
    """Write the weights of recording `case` as Pointcept's training does on several GPUs, and return `path`."""
    state_dict = {f"module.{key}": tensor for key, tensor in generate_state_dict(case, RECORDING_DIRECTORY).items()}
    torch.save({"epoch": 100, "state_dict": state_dict, "scaler": None, "best_metric_value": np.float64(0.7)}, path)
    return path


def write_encoder_files(state_dict, directory, name="sonata", **config):
    """Write `state_dict` as an encoder with `config` and a linear head. Return the paths of both."""
    encoder_state = {key.removeprefix("backbone."): tensor for key, tensor in state_dict.items()}
    head_state = {key: encoder_state.pop(key) for key in ("seg_head.weight", "seg_head.bias")}
    class_count, channel_count = head_state["seg_head.weight"].shape
    encoder_path = Path(directory, f"{name}.pth")
    head_path = Path(directory, f"{name}_linear_prob_head_sc.pth")
    config = {"enc_patch_size": (1024,) * 5, "stride": (2, 2, 2, 2), "enc_mode": True} | config
    torch.save({"config": config, "state_dict": encoder_state}, encoder_path)
    head_config = {"backbone_out_channels": channel_count, "num_classes": class_count}
    torch.save({"config": head_config, "state_dict": head_state}, head_path)
    return encoder_path, head_path
