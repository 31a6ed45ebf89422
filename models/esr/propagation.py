"""Temporal propagation of features: between neighboring frames, and through a bidirectional convolutional GRU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.layers import ConvNormAct, ResidualBlock, apply_2d, create_double_conv

type RecurrentState = tuple[Tensor, Tensor]  # forward and backward, each (B, C, H / 8, W / 8)


class TimePropagation(nn.Module):
    """The local (`has_ltc`) and the global (`has_gtc`) temporal correlation."""

    def __init__(self, config: ESRModelConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.feature_channels
        if config.has_ltc:
            self.pred_map = create_double_conv(config, 2 * channels, 1, "sigmoid")
            self.local_fusion = nn.Sequential(
                ResidualBlock(config, 3 * channels), ConvNormAct(config, 3 * channels, channels, None)
            )
        if config.has_gtc:
            self.lstm = BidirectionalGRU(config, channels)
            self.global_fusion = ConvNormAct(config, 2 * channels, channels, config.activation, kernel_size=1)

    def forward(self, frames: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState | None]:
        """Compute the features of each step's `num_frame` frames.

        Args:
            frames: Features of shape (L, B, H, W, C), for L - num_frame + 1 steps.
            state: The state after the previous step, or None at the start of a stream.

        Returns:
            Features of shape (num_frame, step_count, B, H, W, C), and the state after the last step.
        """
        frame_count = self.config.num_frame
        step_count = len(frames) - frame_count + 1
        step_frames = torch.cat([frames[index : index + step_count] for index in range(frame_count)])
        x = step_frames
        if self.config.has_ltc:
            x = step_frames + self.local_fusion(self._concatenate_neighbors(frames, step_frames, step_count))
        if self.config.has_gtc:
            hidden_states, state = self.lstm(x, state)
            x = self.global_fusion(hidden_states, joint_statistics=True)
        return torch.unflatten(x + step_frames, 0, (frame_count, step_count)), state

    def _concatenate_neighbors(self, frames: Tensor, step_frames: Tensor, step_count: int) -> Tensor:
        """Return `step_frames` between their gated previous and next frames: (num_frame * step_count, B, H, W, 3C).

        The first and the last frame of a step are their own outer neighbors. Each gate is computed once.
        """
        pairs = torch.cat([torch.cat([frames, frames[:-1]]), torch.cat([frames, frames[1:]])], -1)
        if 2 * step_count < len(frames):  # the central frames are never the first or last of a step
            pairs = torch.cat([pairs[:step_count], pairs[len(frames) - step_count :]])
        self_gates, neighbor_gates = self.pred_map(pairs).split([len(pairs) - len(frames) + 1, len(frames) - 1])
        gated_previous = frames[:-1] * neighbor_gates
        gated_next = frames[1:] * neighbor_gates
        slices = [slice(index, index + step_count) for index in range(self.config.num_frame - 1)]
        gated_first = frames[:step_count] * self_gates[:step_count]
        previous_frames = torch.cat([gated_first, *(gated_previous[steps] for steps in slices)])
        next_slices = [gated_next[steps] for steps in slices]
        next_frames = torch.cat([*next_slices, frames[-step_count:] * self_gates[-step_count:]])
        return torch.cat([previous_frames, step_frames, next_frames], -1)


class BidirectionalGRU(nn.Module):
    """A convolutional GRU that runs over each step's frames in both directions, with shared weights."""

    def __init__(self, config: ESRModelConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.channels = channels
        self.conv = ConvNormAct(config, channels, channels, config.activation)
        self.recurrent_block = nn.ModuleDict(
            {f"{name}_gate": nn.Conv2d(2 * channels, channels, 3, padding=1) for name in ("reset", "update", "out")}
        )
        for name, parameter in self.recurrent_block.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif not parameter.is_meta:  # PyTorch 2.11 would import the compiler
                nn.init.orthogonal_(parameter)

    def forward(self, x: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState | None]:
        """Run the steps in order.

        Args:
            x: Features of shape (num_frame * step_count, B, H, W, C).
            state: The state after the previous step, or None for zeros.

        Returns:
            Each frame's forward and backward hidden state, of shape (num_frame * step_count, B, H, W, 2C), and the
            final state, which is None with `gtc_frozen`.
        """
        frame_count = self.config.num_frame
        channels = self.channels
        gate_parameters = tuple(self.recurrent_block.parameters())
        weight = torch.cat(gate_parameters[::2])
        bias = torch.cat(gate_parameters[1::2])
        # The input's term of each gate is the same in both directions, so it is computed outside the loop.
        input_terms = _apply_conv(self.conv(x), weight[:, :channels], bias)
        if self.config.gtc_frozen:
            _, update_term, candidate_term = input_terms.chunk(3, -1)
            return (update_term.sigmoid() * candidate_term.tanh()).repeat(1, 1, 1, 1, 2), None

        hidden_weight = weight[:, channels:].contiguous(memory_format=torch.channels_last)
        gate_weight, candidate_weight = hidden_weight.split(2 * channels)
        if state is None:
            hidden = torch.zeros_like(x[:1]).expand(2, -1, -1, -1, -1)
        else:
            hidden = torch.stack(state).permute(0, 1, 3, 4, 2)
        frame_terms = input_terms.unbind()
        step_count = len(x) // frame_count
        hidden_states = []
        for step in range(step_count):
            for index in range(frame_count):
                forward_terms = frame_terms[index * step_count + step]
                backward_terms = frame_terms[(frame_count - 1 - index) * step_count + step]
                terms = torch.stack([forward_terms, backward_terms])
                gate_terms, candidate_term = terms.split([2 * channels, channels], -1)
                reset, update = (gate_terms + _apply_conv(hidden, gate_weight)).sigmoid().chunk(2, -1)
                candidate = (candidate_term + _apply_conv(reset * hidden, candidate_weight)).tanh()
                hidden = torch.lerp(hidden.to(candidate.dtype), candidate, update)
                hidden_states.append(hidden)
        states_by_frame = torch.unflatten(torch.stack(hidden_states), 0, (step_count, frame_count)).transpose(0, 1)
        forward_states, backward_states = states_by_frame.unbind(2)
        final_state = hidden.permute(0, 1, 4, 2, 3)
        return torch.cat([forward_states, backward_states.flip(0)], -1).flatten(0, 1), (final_state[0], final_state[1])


def _apply_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply_2d(partial(F.conv2d, weight=weight, bias=bias, padding=1), x)
