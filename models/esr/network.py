"""ESR (Weng et al., ECCV 2022): the upstream `DeepRecurrNet`, with its layer names and an explicit recurrent state."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.esr.base import EventModel, check_window_shape
from segwright.models.esr.config import LEVEL_COUNT, TOTAL_STRIDE, ESRModelConfig
from segwright.models.esr.fusion import SpatiotemporalFusion
from segwright.models.esr.initialization import init_identity_weights
from segwright.models.esr.layers import ConvNormAct
from segwright.models.esr.propagation import RecurrentState, TimePropagation

COMPILED_STEP_COUNT = 8  # of one graph in inference. The recurrence is unrolled, so each length compiles separately


class ESR(EventModel):
    """A recurrent encoder-decoder from `num_frame` count images to the high-resolution counts of the center one."""

    captures_inference = True
    captures_training = True
    clips_outputs = True

    def __init__(self, config: ESRModelConfig) -> None:
        super().__init__()
        self.config = config
        self.head = ConvNormAct(config, config.inch, config.basech, config.activation)
        level_channels = [config.basech * 2**level for level in range(LEVEL_COUNT)]
        stages = [ConvNormAct(config, count, 2 * count, config.activation, stride=2) for count in level_channels]
        self.feat_extract = nn.ModuleDict({"convblock": nn.ModuleList(stages)})
        self.time_propagate = TimePropagation(config)
        self.spacetime_fuse = SpatiotemporalFusion(config)
        self.tail = ConvNormAct(config, config.basech, config.inch, None)

    def forward(
        self, windows: Tensor, state: RecurrentState | None = None, *, every_step: bool = False, clipped: bool = True
    ) -> tuple[Tensor, RecurrentState | None]:
        """Run one step, or several consecutive steps.

        Args:
            windows: Counts on the high-resolution grid, of shape (B, num_frame, 2, H, W).
            state: The state that the previous call returned, or None at the start of a stream.
            every_step: Accept L ≥ num_frame windows. The result equals sliding over them, and is faster.
            clipped: Whether to apply the final ReLU.

        Returns:
            The counts of the center window (B, 2, H, W), or with `every_step` (B, L - num_frame + 1, 2, H, W); and
            the next state.
        """
        check_window_shape(windows, self.config.num_frame, every_step=every_step)
        windows = windows.to(self.tail.conv2d.weight.dtype)
        if self.is_compiled and not self.training:
            return self._run_compiled_steps(windows, state, every_step=every_step, clipped=clipped)
        return self.forward_static(windows, state, every_step=every_step, clipped=clipped)

    def forward_static(
        self, windows: Tensor, state: RecurrentState | None = None, *, every_step: bool = False, clipped: bool = True
    ) -> tuple[Tensor, RecurrentState | None]:
        frame_count = self.config.num_frame
        sequences: Iterable[Tensor] = [windows]
        if self.training and self.config.norm == "BN":
            # Batch statistics cover one step's frames, so the steps cannot share features.
            sequences = windows.unfold(1, frame_count, 1).movedim(-1, 2).unbind(1)
        outputs = []
        for sequence in sequences:
            output, state = self._forward_sequence(sequence, state)
            outputs.append(output)
        counts = torch.cat(outputs, 1) if every_step else outputs[0][:, 0]
        return counts.relu() if clipped else counts, state

    def create_example_inputs(self, seed: int, size: tuple[int, int] = (37, 50)) -> dict[str, Tensor]:
        """Return Poisson counts for one step on a grid of `size`."""
        rates = torch.full((1, self.config.num_frame, self.config.inch, *size), 0.5)
        return {"windows": torch.poisson(rates, torch.Generator().manual_seed(seed))}

    def get_state_shape(self, size: tuple[int, int]) -> tuple[int, ...] | None:
        """The first axis stacks the forward and the backward state."""
        if not self.config.has_gtc or self.config.gtc_frozen:
            return None
        return 2, 1, self.config.feature_channels, *(math.ceil(length / TOTAL_STRIDE) for length in size)

    def run_export_step(self, windows: Tensor, state: Tensor | None = None) -> list[Tensor]:
        counts, next_state = self(windows, None if state is None else (state[0], state[1]))
        return [counts] if next_state is None else [counts, torch.stack(next_state)]

    def init_quick_start(self, scale: int) -> None:
        init_identity_weights(self, scale)

    def get_optimized_modules(self) -> Iterable[nn.Module]:
        """Return none: the layers are applied to stacked channels-last maps, and need no CPU forms."""
        return []

    def _run_compiled_steps(
        self, windows: Tensor, state: RecurrentState | None, *, every_step: bool, clipped: bool
    ) -> tuple[Tensor, RecurrentState | None]:
        """Run any number of steps with two graphs: one for `COMPILED_STEP_COUNT` steps, and one for a single step."""
        config = self.config
        batch_size, window_count, _, height, width = windows.shape
        state_shape = self.get_state_shape((height, width))
        if state is None and state_shape:
            zeros = windows.new_zeros(batch_size, *state_shape[2:])
            state = (zeros, zeros)
        full_count, remainder = divmod(window_count - config.num_frame + 1, COMPILED_STEP_COUNT)
        outputs = []
        start = 0
        for step_count in [COMPILED_STEP_COUNT] * full_count + [1] * remainder:
            sequence = _copy_contiguous(windows[:, start : start + step_count + config.num_frame - 1])
            if state is not None:
                state = (_copy_contiguous(state[0]), _copy_contiguous(state[1]))
            output, state = self.forward_static(sequence, state, every_step=True, clipped=clipped)
            outputs.append(output)
            start += step_count
        return torch.cat(outputs, 1) if every_step else outputs[0][:, 0], state

    def _forward_sequence(self, windows: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState | None]:
        height, width = windows.shape[3:]
        vertical_padding = -height % TOTAL_STRIDE
        horizontal_padding = -width % TOTAL_STRIDE
        top = (vertical_padding + 1) // 2
        left = (horizontal_padding + 1) // 2
        x = windows.permute(1, 0, 3, 4, 2)  # (L, B, H, W, C)
        x = F.pad(x, (0, 0, left, horizontal_padding - left, top, vertical_padding - top)).contiguous()
        x = self.head(x, joint_statistics=True)
        skip_features = []
        for stage in self.feat_extract["convblock"].children():
            x = stage(x, joint_statistics=True)
            skip_features.append(x)
        x, state = self.time_propagate(x, state)
        x = self.tail(self.spacetime_fuse(x, skip_features[::-1]))
        return x[:, :, top : top + height, left : left + width].permute(1, 0, 4, 2, 3), state


def _copy_contiguous(tensor: Tensor) -> Tensor:
    """Return a float32 copy with the default strides. Any other dtype or stride would compile another graph."""
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
