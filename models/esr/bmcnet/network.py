"""BMCNet-plain (Huang, Liang et al., CVPR 2024), with the upstream layer names and an explicit recurrent state."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.esr.base import EventModel, check_window_shape
from segwright.models.esr.bmcnet.config import BMCNetConfig
from segwright.models.esr.bmcnet.layers import ConvolvingModule, ExchangeBlock, create_conv, get_weight_and_bias

WINDOW_COUNT = 2  # of a step: the previous and the current window
INPUT_REPEAT_COUNT = 3  # the upstream code gives the first layers each count image this many times


class BMCNet(EventModel, ConvolvingModule):
    """A recurrent network from two count images on the input grid to the high-resolution counts of the second.

    The state has shape (B, channels + 2 * scale², h, w): the hidden features, and then the previous output with each
    input pixel's sub-pixels as channels. The output has no final ReLU, so some counts are negative.
    """

    captures_inference = True

    def __init__(self, config: BMCNetConfig, scale: int) -> None:
        super().__init__()
        self.config = config
        self.fixed_scale: int = scale
        channels = config.channels
        branch_channels = WINDOW_COUNT * INPUT_REPEAT_COUNT + scale**2
        self.conv_f1 = create_conv(channels + branch_channels, channels, 3)
        self.conv_fs = nn.Conv2d(channels + 2 * branch_channels, channels, 3, padding=1)
        self.block = ExchangeBlock(channels)
        self.conv_h = create_conv(channels, channels, 3)
        self.conv_o = create_conv(2 * channels, 2 * scale**2, 3)

    def forward(
        self, windows: Tensor, state: Tensor | None = None, *, every_step: bool = False, clipped: bool = True
    ) -> tuple[Tensor, Tensor]:
        """See `EventModel.forward`. `windows` is (B, 2, 2, h, w), and the counts are (B, 2, scale * h, scale * w)."""
        check_window_shape(windows, WINDOW_COUNT, every_step=every_step)
        windows = windows.to(self.conv_o.weight.dtype)
        if self.config.flip_rows:
            windows = windows.flip(-2)
        if state is None:
            batch_size, _, _, height, width = windows.shape
            state = windows.new_zeros(batch_size, height, width, self._count_state_channels()).permute(0, 3, 1, 2)
        outputs = []
        for start in range(windows.shape[1] - 1):
            # Other strides would compile another graph.
            step_windows = windows[:, start : start + WINDOW_COUNT].clone(memory_format=torch.contiguous_format)
            output, state = self.forward_static(step_windows, state)
            outputs.append(output)
        counts = torch.stack(outputs, 1) if every_step else outputs[0]
        if self.training and len(outputs) == 1:  # `conv_h` affects only later steps, and DDP needs its gradient
            counts = counts + 0 * state.mean()
        return counts.flip(-2) if self.config.flip_rows else counts, state

    def forward_static(self, windows: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one step, without `flip_rows`."""
        scale = self.fixed_scale
        branches, shared = self._encode_inputs(windows, state.permute(0, 2, 3, 1))
        for _ in range(self.config.rounds):
            branches, shared = self.block(branches, shared)
        hidden = self.apply_conv(shared, "conv_h", lambda: get_weight_and_bias(self.conv_h)).relu()
        residual = self.apply_conv(torch.cat(branches.unbind(), -1), "conv_o", lambda: get_weight_and_bias(self.conv_o))
        interpolated = F.interpolate(windows[:, -1], scale_factor=scale, mode="bilinear")
        sub_pixels = residual + _fold_sub_pixels(interpolated, scale)
        next_state = torch.cat([hidden.to(sub_pixels.dtype), sub_pixels], -1).contiguous()
        return F.pixel_shuffle(sub_pixels.permute(0, 3, 1, 2), scale), next_state.permute(0, 3, 1, 2)

    def create_example_inputs(self, seed: int, size: tuple[int, int] = (13, 18)) -> dict[str, Tensor]:
        rates = torch.full((1, WINDOW_COUNT, 2, *size), 0.1)
        return {"windows": torch.poisson(rates, torch.Generator().manual_seed(seed))}

    def get_state_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        return 1, self._count_state_channels(), *size

    def get_optimized_modules(self) -> Iterable[nn.Module]:
        """Return none: the layers only hold parameters, and are never called."""
        return []

    def _count_state_channels(self) -> int:
        return self.config.channels + 2 * self.fixed_scale**2

    def _encode_inputs(self, windows: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of each polarity (2, B, h, w, C) and the shared ones. `state` is channels-last."""
        hidden, sub_pixels = state.split([self.config.channels, 2 * self.fixed_scale**2], -1)
        counts = windows.permute(2, 0, 3, 4, 1)  # (polarity, B, h, w, window)
        branch_inputs = torch.cat([counts, torch.stack(sub_pixels.chunk(2, -1))], -1)
        branches = self.apply_conv(branch_inputs, "conv_f1, branch", self._select_branch_parameters)
        branches = branches + self.apply_conv(hidden, "conv_f1, hidden", self._select_hidden_parameters)
        shared = self.apply_conv(torch.cat([*counts.unbind(), state], -1), "conv_fs", self._fold_shared_parameters)
        return branches.relu(), shared.relu()

    def _select_branch_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the part of `conv_f1` that reads one polarity's counts and sub-pixels."""
        weight, bias = get_weight_and_bias(self.conv_f1)
        count_weight, state_weight = _split_input_weight(weight, WINDOW_COUNT)
        return torch.cat([count_weight, state_weight[:, self.config.channels :]], 1), bias

    def _select_hidden_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the part of `conv_f1` that reads the hidden features. Its result is the same for both polarities."""
        weight, bias = get_weight_and_bias(self.conv_f1)
        _, state_weight = _split_input_weight(weight, WINDOW_COUNT)
        return state_weight[:, : self.config.channels].contiguous(), torch.zeros_like(bias)

    def _fold_shared_parameters(self) -> tuple[Tensor, Tensor]:
        """Return `conv_fs` for an input that has each count image once."""
        weight, bias = get_weight_and_bias(self.conv_fs)
        return torch.cat(_split_input_weight(weight, 2 * WINDOW_COUNT), 1), bias


def _fold_sub_pixels(images: Tensor, scale: int) -> Tensor:
    """Return `pixel_unshuffle` of `images` (B, 2, H, W) as channels-last."""
    blocks = torch.unflatten(torch.unflatten(images, 3, (-1, scale)), 2, (-1, scale))  # (B, 2, h, scale, w, scale)
    return blocks.permute(0, 2, 4, 1, 3, 5).flatten(3)


def _split_input_weight(weight: Tensor, image_count: int) -> tuple[Tensor, Tensor]:
    """Return a first layer's weight for `image_count` count images, summed over their repeats, and for the state."""
    repeated_count = image_count * INPUT_REPEAT_COUNT
    count_weight = torch.unflatten(weight[:, :repeated_count], 1, (image_count, INPUT_REPEAT_COUNT)).sum(2)
    return count_weight, weight[:, repeated_count:]
