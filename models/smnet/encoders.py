"""Frozen encoders that compute a feature vector for selected pixels: RedNet, a timm backbone, or the color alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.errors import UserError, format_suggestion
from segwright.common.features import convert_logits, sample_features
from segwright.common.hub import is_hub_path
from segwright.common.transfer import upload_tensor
from segwright.models.ops.images import normalize_images
from segwright.models.pretrained import read_backbone, wrap_download_errors
from segwright.models.smnet import rednet
from segwright.models.smnet.config import EncoderConfig
from segwright.models.smnet.projection import HighestPoints

ENCODER_PREFIX = "encoder."
POINT_CHANNELS = 4  # RGB and height


class FrameEncoder(nn.Module):
    """Computes pixel features. Every encoder except RedNet appends the point's color and height.

    Args:
        config: The `model.encoder.*` settings.
        state_dict: Determines only the number of RedNet's classes. The caller loads the weights.
    """

    def __init__(self, config: EncoderConfig, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config = config
        self.out_channels = POINT_CHANNELS
        self.network: Any = None
        if config.name == "rednet":
            num_classes = len(state_dict.get("network.final_deconv_custom.bias", ()))
            self.network = rednet.RedNet(config.features, num_classes)
            self.out_channels = self.network.out_channels
        elif config.name != "colour":
            with torch.device("cpu"):  # some backbones compute buffers that their state dict does not contain
                self.network = _create_timm_backbone(config)
            self.out_channels += sum(self.network.feature_info.channels())
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "FrameEncoder":
        """Stay in evaluation mode."""
        return super().train(False)

    def forward(self, color: Tensor, depth: Tensor, pixel_indices: Tensor, heights: Tensor) -> Tensor:
        """Encode a frame, and sample its features.

        Args:
            color: (H, W, 3) uint8 RGB.
            depth: (H, W) float32 meters.
            pixel_indices: (N,) flat indices of the pixels to sample.
            heights: (N,) height of each pixel's point above the camera, in meters.

        Returns:
            Features of shape (N, out_channels).
        """
        frame_size = (depth.shape[0], depth.shape[1])
        if self.config.name == "rednet":
            images = _resize_color(color, self._compute_input_size(frame_size, rednet.OUTPUT_STRIDE))
            feature_map = self.network(images, _resize_depth(depth, images.shape[2:]))[0]
            return sample_features(convert_logits(feature_map, self.config.features), pixel_indices, frame_size)
        feature_maps = [] if self.network is None else self._run_timm_backbone(color, frame_size)
        features = [sample_features(feature_map[0], pixel_indices, frame_size) for feature_map in feature_maps]
        # Both are scaled to a standard deviation of about 1.
        features.append(color.flatten(0, 1)[pixel_indices] / 64 - 2)
        features.append(2 * heights[:, None] + 1)
        return torch.cat(features, 1)

    def encode_points(
        self, color: Tensor, depth: Tensor, points: HighestPoints, pose: np.ndarray, device: torch.device
    ) -> Tensor:
        """Upload a frame and its `points` from the host, and return their features on `device` without waiting."""
        inputs = (color, depth, points.pixel_indices, points.compute_relative_heights(pose))
        features: Tensor = self(*(upload_tensor(tensor, device) for tensor in inputs))
        return features

    def _run_timm_backbone(self, color: Tensor, frame_size: tuple[int, int]) -> list[Tensor]:
        """Return a (1, C, h, w) feature map for each configured stage."""
        timm_config = self.network.pretrained_cfg
        if timm_config.get("fixed_input_size"):
            input_size = timm_config["input_size"][1:]
        else:
            input_size = self._compute_input_size(frame_size, max(self.network.feature_info.reduction()))
        images = normalize_images(_resize_color(color, input_size), timm_config["mean"], timm_config["std"])
        feature_maps: list[Tensor] = self.network(images)
        if getattr(self.network, "output_fmt", "NCHW") == "NHWC":
            return [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return feature_maps

    def _compute_input_size(self, frame_size: tuple[int, int], stride: int) -> tuple[int, ...]:
        """Return `frame_size` reduced to `config.longest_side`, and rounded to multiples of `stride`."""
        scale = min(self.config.longest_side / max(frame_size), 1)
        return tuple(max(round(length * scale / stride), 1) * stride for length in frame_size)


def load_pretrained_encoder(config: EncoderConfig) -> dict[str, Tensor] | None:
    """Return a `FrameEncoder`'s state dict from `config.weights` or the hub, or None for RedNet without a file."""
    if config.name == "colour":
        return {}
    if config.name == "rednet":
        if config.weights is None:
            return None
        state_dict = rednet.read_rednet_state_dict(config.weights)
    else:
        _create_timm_backbone(config)  # reports invalid settings before they can be mistaken for a failed download
        overlay = None
        if config.weights:
            # `read_backbone` would take a relative path that does not exist for the name of a repository.
            source = config.weights if is_hub_path(config.weights) else config.weights.absolute()
            overlay = {"state_dict": read_backbone(str(source))[1]}
        with wrap_download_errors(str(config.weights or f"timm's {config.name}"), "model.encoder.weights"):
            state_dict = _create_timm_backbone(config, pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
    return {f"network.{key}": tensor for key, tensor in state_dict.items()}


def require_pretrained_encoder(config: EncoderConfig) -> dict[str, Tensor]:
    """Return the result of `load_pretrained_encoder`. Raise `UserError` instead of returning None."""
    state_dict = load_pretrained_encoder(config)
    if state_dict is None:
        raise UserError(
            "model.encoder.name=rednet needs its weights: set model.encoder.weights=rednet_mp3d_best_model.pkl. "
            "Or use a timm model, such as model.encoder.name=resnet18.a1_in1k."
        )
    return state_dict


def extract_encoder_state_dict(state_dict: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor] | None:
    """Return the encoder's entries of a model's `state_dict`, or None if an encoder with weights has none there."""
    encoder_state_dict = {
        key.removeprefix(ENCODER_PREFIX): tensor for key, tensor in state_dict.items() if key.startswith(ENCODER_PREFIX)
    }
    return encoder_state_dict if encoder_state_dict or config.name == "colour" else None


def replace_encoder_state_dict(
    state_dict: Mapping[str, Tensor], encoder_state_dict: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """Return a model's `state_dict` with another encoder's entries, or with none."""
    result = {key: tensor for key, tensor in state_dict.items() if not key.startswith(ENCODER_PREFIX)}
    return result | {ENCODER_PREFIX + key: tensor for key, tensor in (encoder_state_dict or {}).items()}


def _resize_color(color: Tensor, size: tuple[int, ...]) -> Tensor:
    """Convert (H, W, 3) uint8 to (1, 3, *size) in [0, 1]."""
    images = color.permute(2, 0, 1)[None] / 255
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def _resize_depth(depth: Tensor, size: tuple[int, ...]) -> Tensor:
    """Convert (H, W) to (1, 1, *size)."""
    images = depth[None, None]
    return images if depth.shape == size else F.interpolate(images, size, mode="nearest-exact")


def _create_timm_backbone(config: EncoderConfig, **pretrained_options: Any) -> nn.Module:
    import timm  # the import takes a second, and only this encoder needs it

    if ":" in config.name or not timm.is_model(config.name):
        suggestion = format_suggestion(config.name, ["rednet", "colour", *timm.list_models()])
        raise UserError(f"model.encoder.name: there is no {config.name}. {suggestion}")
    try:
        return timm.create_model(config.name, features_only=True, out_indices=config.stages, **pretrained_options)
    except (RuntimeError, IndexError, AssertionError) as error:
        if pretrained_options:
            raise
        raise UserError(
            f"model.encoder.stages={list(config.stages)}: {config.name} does not provide these feature maps: {error}."
        ) from None
