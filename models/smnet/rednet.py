"""RedNet (Jiang et al., 2018), the published frame encoder.

It is never trained here, so checkpoints store its batch norms folded into the convolutions.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.checkpoint import Checkpoint, read_checkpoint_file
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.ops.images import normalize_images

COLOR_MEAN = (0.485, 0.456, 0.406)
COLOR_STD = (0.229, 0.224, 0.225)
DEPTH_RANGE = 10  # meters
DEPTH_MEAN = 0.213  # as a fraction of DEPTH_RANGE
DEPTH_STD = 0.285
OUTPUT_STRIDE = 32
FEATURE_CHANNELS = {"lastlayer": 64, "encoder": 512}  # the other feature types have one channel per class
_BATCH_NORM_EPSILON = 1e-5
_ENCODER_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # ResNet-50: width, block count, stride
_DECODER_STAGES = ((512, 256, 6), (256, 128, 4), (128, 64, 3), (64, 64, 3))  # in and out channels, block count


class RedNet(nn.Module):
    """Two ResNet-50 branches, for color and for depth, and a residual decoder. Module names are upstream's.

    Args:
        feature_type: The output: "encoder", "lastlayer", or any other value for the class scores.
        num_classes: Number of class scores.
    """

    def __init__(self, feature_type: str, num_classes: int) -> None:
        super().__init__()
        self.feature_type = feature_type
        self.out_channels = FEATURE_CHANNELS.get(feature_type, num_classes)
        for suffix, image_channels in (("", 3), ("_d", 1)):
            self.add_module(f"conv1{suffix}", nn.Conv2d(image_channels, 64, 7, stride=2, padding=3))
            in_channels = 64
            for stage, (width, block_count, stride) in enumerate(_ENCODER_STAGES, 1):
                blocks = [_create_bottleneck(in_channels, width, stride)]
                blocks += [_create_bottleneck(4 * width, width, 1) for _ in range(block_count - 1)]
                self.add_module(f"layer{stage}{suffix}", nn.Sequential(*blocks))
                in_channels = 4 * width
        for stage, in_channels in enumerate((64, 256, 512, 1024, 2048)):
            projection = nn.Conv2d(in_channels, max(in_channels // 4, 64), 1)
            self.add_module(f"agant{stage}", nn.Sequential(projection, nn.ReLU(inplace=True)))
        for stage, (in_channels, out_channels, block_count) in enumerate(_DECODER_STAGES, 1):
            blocks = [_create_basic_block(in_channels) for _ in range(block_count - 1)]
            blocks.append(_create_upsampling_block(in_channels, out_channels))
            self.add_module(f"deconv{stage}", nn.Sequential(*blocks))
        self.final_conv = nn.Sequential(*(_create_basic_block(64) for _ in range(3)))
        self.final_deconv_custom = nn.ConvTranspose2d(64, num_classes, 2, stride=2)

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        """Compute the features of `feature_type`.

        Args:
            color: (B, 3, H, W) RGB, as uint8 or in [0, 1].
            depth: (B, 1, H, W) meters.

        Returns:
            (B, out_channels, h, w), at 1/32 of the resolution for "encoder", 1/2 for "lastlayer", or else in full.
        """
        normalized_depth = ((depth / DEPTH_RANGE).clamp(0, 1) - DEPTH_MEAN) / DEPTH_STD
        depth_features = self.get_submodule("conv1_d")(normalized_depth).relu_()
        depth_features = depth_features.contiguous(memory_format=torch.channels_last)
        fused = self.get_submodule("conv1")(normalize_images(color, COLOR_MEAN, COLOR_STD)).relu_().add_(depth_features)
        skip_features: list[Tensor] = [self.get_submodule("agant0")(fused)]
        fused = F.max_pool2d(fused, 3, stride=2, padding=1)
        depth_features = F.max_pool2d(depth_features, 3, stride=2, padding=1)
        for stage in range(1, 5):
            depth_features = self.get_submodule(f"layer{stage}_d")(depth_features)
            fused = self.get_submodule(f"layer{stage}")(fused).add_(depth_features)
            skip_features.append(self.get_submodule(f"agant{stage}")(fused))

        features = skip_features.pop()
        if self.feature_type == "encoder":
            return features
        for stage in range(1, 5):
            features = self.get_submodule(f"deconv{stage}")(features).add_(skip_features.pop())
        features = self.final_conv(features)
        output: Tensor = features if self.feature_type == "lastlayer" else self.final_deconv_custom(features)
        return output


class _ResidualBlock(nn.Module):
    def __init__(self, *convs: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.convs[0](features)
        for conv in self.convs[1:]:
            residual = conv(residual.relu_())
        return residual.add_(self.shortcut(features)).relu_()


def _create_bottleneck(in_channels: int, width: int, stride: int) -> _ResidualBlock:
    out_channels = 4 * width
    return _ResidualBlock(
        nn.Conv2d(in_channels, width, 1),
        nn.Conv2d(width, width, 3, stride=stride, padding=1),
        nn.Conv2d(width, out_channels, 1),
        shortcut=nn.Conv2d(in_channels, out_channels, 1, stride=stride) if in_channels != out_channels else None,
    )


def _create_basic_block(channels: int) -> _ResidualBlock:
    return _ResidualBlock(nn.Conv2d(channels, channels, 3, padding=1), nn.Conv2d(channels, channels, 3, padding=1))


def _create_upsampling_block(in_channels: int, out_channels: int) -> _ResidualBlock:
    return _ResidualBlock(
        nn.Conv2d(in_channels, in_channels, 3, padding=1),
        nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1),
        shortcut=nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2),
    )


def is_rednet_state_dict(state_dict: Mapping[str, Tensor]) -> bool:
    """Return whether `state_dict` comes from the upstream RedNet."""
    return "conv1_d.weight" in state_dict or "module.conv1_d.weight" in state_dict


def read_rednet_state_dict(path: Path) -> dict[str, Tensor]:
    """Read an upstream RedNet checkpoint, and return the state dict of `RedNet` with the batch norms folded."""
    contents = read_checkpoint_file(path)
    upstream = None if isinstance(contents, Checkpoint) else contents.get("model_state", contents)
    if not (isinstance(upstream, Mapping) and is_rednet_state_dict(upstream)):
        raise UserError(f"{path}: holds no RedNet. Set model.encoder.weights to rednet_mp3d_best_model.pkl.")
    upstream = {key.removeprefix("module."): tensor for key, tensor in upstream.items()}
    with wrap_read_errors(path, "RedNet's weights", KeyError, RuntimeError, AttributeError):
        state_dict = {key: tensor for key, tensor in upstream.items() if key.startswith("final_deconv_custom.")}
        for key, tensor in upstream.items():
            if tensor.ndim == 4 and "custom" not in key:
                state_dict |= _fold_batch_norm(upstream, key.removesuffix(".weight"))
    return state_dict


def _fold_batch_norm(upstream: Mapping[str, Tensor], conv_name: str) -> dict[str, Tensor]:
    """Return the weight and the bias of one upstream convolution and its batch norm, under `RedNet`'s keys."""
    if conv_name.endswith(".0"):
        norm_name = conv_name.removesuffix(".0") + ".1"
    else:
        norm_name = re.sub(r"conv(\d(_d)?)$", r"bn\1", conv_name)
    scale = upstream[f"{norm_name}.weight"] / (upstream[f"{norm_name}.running_var"] + _BATCH_NORM_EPSILON).sqrt()
    # A transposed convolution has its output channels on axis 1.
    is_transposed = "upsample" in conv_name or conv_name.removesuffix("conv2") + "upsample.0.weight" in upstream
    scale_shape = (-1, 1, 1) if is_transposed else (-1, 1, 1, 1)

    name = re.sub(r"(?<=\.)conv(\d)$", lambda match: f"convs.{int(match[1]) - 1}", conv_name)
    name = re.sub(r"(down|up)sample\.0", "shortcut", name)
    return {
        f"{name}.weight": upstream[f"{conv_name}.weight"] * scale.view(scale_shape),
        f"{name}.bias": upstream[f"{norm_name}.bias"] - upstream[f"{norm_name}.running_mean"] * scale,
    }
