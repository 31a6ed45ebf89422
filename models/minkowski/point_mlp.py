"""An ensemble of small MLPs that classifies each point from its own input channels."""

from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import wrap_read_errors
from segwright.models.ops.memory import split_for_cpu_inference
from segwright.models.spec import ModelConfig, ModelIO, TaskModel

MAX_INPUT = 8  # in standard deviations; limits the effect of outliers
# Soft thresholds, also in standard deviations. They let a layer split a feature as sharply as a decision tree does.
THRESHOLDS = (-1, -1 / 3, 1 / 3, 1)
THRESHOLD_SLOPE = 3
CPU_CHUNK_SIZE = 1024  # points


class PointMLPConfig(ModelConfig):
    architecture: Literal["point_mlp"] = "point_mlp"
    """The network."""
    hidden_channels: Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=8)] = (128, 128)
    """The width of each hidden layer."""
    encoded_channels: NonNegativeInt = 44
    """The number of leading input channels that are also encoded by soft thresholds. The default covers colour, the
    sensor fields and the finest scales of `data.geometry`."""
    members: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of MLPs whose probabilities are averaged. In training, each gets its own part of a batch."""

    @property
    def is_4d(self) -> bool:
        return False


class _EnsembleLinear(nn.Module):
    """One linear layer for each member, on tensors of shape (members, N, channels)."""

    def __init__(self, members: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        bound = in_channels**-0.5
        self.weight = nn.Parameter(torch.empty(members, in_channels, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class PointMLP(TaskModel):
    """The network sees a point's surroundings only through its inputs, so it needs `data.geometry`."""

    input_mean: Tensor
    input_deviation: Tensor

    def __init__(self, config: PointMLPConfig, model_io: ModelIO) -> None:
        super().__init__()
        self.config = config
        self.in_channels = model_io.in_channels
        self.num_classes = model_io.num_classes
        self.register_buffer("input_mean", torch.zeros(self.in_channels))
        self.register_buffer("input_deviation", torch.ones(self.in_channels))
        encoding_channels = len(THRESHOLDS) * min(config.encoded_channels, self.in_channels)
        channels = (self.in_channels + encoding_channels, *config.hidden_channels)
        self.hidden = nn.Sequential()
        for in_channels, out_channels in pairwise(channels):
            self.hidden.extend([_EnsembleLinear(config.members, in_channels, out_channels), nn.SiLU()])
        self.final = _EnsembleLinear(config.members, channels[-1], self.num_classes)

    def set_input_statistics(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        """Store the values of shape (in_channels,) with which `forward` standardizes its input."""
        self.input_mean.copy_(torch.from_numpy(mean))
        self.input_deviation.copy_(torch.from_numpy(deviation))

    def forward(self, coords: Tensor | None, feats: Tensor, colors: Tensor | None = None) -> Tensor:
        """Return logits (N, num_classes) for `feats` (N, in_channels). The other arguments are not used.

        In training mode, each member classifies one block of consecutive rows. Otherwise the logits are the logarithm
        of the members' mean probabilities.
        """
        if not self.training:
            return torch.cat([self._average_members(chunk) for chunk in split_for_cpu_inference(feats, CPU_CHUNK_SIZE)])
        members = self.config.members
        x = self._encode_inputs(feats)
        blocks = torch.unflatten(F.pad(x, (0, 0, 0, -len(x) % members)), 0, (members, -1))
        logits: Tensor = self.final(self.hidden(blocks))
        return logits.flatten(0, 1)[: len(x)]

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        point_count = 170 if seed % 2 else 300
        return {
            "coords": torch.zeros(point_count, 4, dtype=torch.int32),
            "feats": torch.randn(point_count, self.in_channels, generator=torch.Generator().manual_seed(seed)),
        }

    def get_class_axes(self) -> dict[str, int | None]:
        return {"final.weight": -1, "final.bias": -1}

    def _encode_inputs(self, feats: Tensor) -> Tensor:
        x = ((feats - self.input_mean) / self.input_deviation).clamp(-MAX_INPUT, MAX_INPUT)
        encoded = x[:, : self.config.encoded_channels]
        encodings = [torch.tanh(THRESHOLD_SLOPE * (encoded - threshold)) for threshold in THRESHOLDS]
        return torch.cat([x, *encodings], 1)

    def _average_members(self, feats: Tensor) -> Tensor:
        x = self._encode_inputs(feats).expand(self.config.members, -1, -1)
        member_logits: Tensor = self.final(self.hidden(x))
        return member_logits.float().softmax(2).mean(0).clamp(min=1e-30).log()


def read_model_io(_config: PointMLPConfig, checkpoint: Checkpoint) -> ModelIO:
    """Return the input channel count and the class count of a checkpoint."""
    state_dict = checkpoint.state_dict
    with wrap_read_errors(checkpoint.path, "a point MLP", KeyError, IndexError):
        return ModelIO(state_dict["input_mean"].shape[0], state_dict["final.bias"].shape[-1], state_dict)
