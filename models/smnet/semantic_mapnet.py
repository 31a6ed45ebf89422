"""Semantic MapNet (Cartillier et al., AAAI 2021): a recurrent memory for each cell, and a convolutional decoder.

Module names are upstream's, so its checkpoints load without renaming.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from segwright.common.transfer import upload_tensor
from segwright.models.ops.fourier import convolve_cells, prepare_kernel, scatter_cells
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.decoding import Box, decode_tiles
from segwright.models.smnet.encoders import FrameEncoder
from segwright.models.smnet.mapper import Mapper

CPU_CHUNK_SIZE = 512  # number of cells whose RNN gates fit in a CPU's cache
RECEPTIVE_FIELD_RADIUS = 6  # one 7×7 and three 3×3 convolutions
# Only the 3×3 convolutions pad nonzero values, so in an unobserved map the padding reaches this many cells.
PADDING_RADIUS = 3


class SemanticMapNet(Mapper):
    """`forward` maps batches of crops, for training. The methods of `Mapper` take single frames."""

    config: SemanticMapNetConfig
    decoder: "MapDecoder"
    receptive_field_radius = RECEPTIVE_FIELD_RADIUS

    def __init__(
        self, config: SemanticMapNetConfig, in_channels: int, num_classes: int, encoder: FrameEncoder | None = None
    ) -> None:
        state_size = 2 * config.memory_size if config.memory == "lstm" else config.memory_size
        super().__init__(config, encoder, in_channels, num_classes, state_size)
        if config.memory == "replace":
            self.linlayer = nn.Linear(in_channels, config.memory_size)
        else:
            rnn_class = nn.GRUCell if config.memory == "gru" else nn.LSTMCell
            self.rnn = rnn_class(in_channels, config.memory_size)
            for name, parameter in self.rnn.named_parameters():
                if name == "bias_hh":
                    nn.init.zeros_(parameter)
                else:
                    nn.init.uniform_(parameter, -0.01, 0.01)
        self.decoder = MapDecoder(config.memory_size, num_classes)

    def forward(
        self,
        features: Tensor,
        visit_counts: Sequence[int] | Tensor,
        cell_indices: Tensor,
        shape: Sequence[int] | Tensor,
    ) -> Tensor:
        """Run all updates of a batch of crops, and decode the crops.

        Args:
            features: (sum(visit_counts), in_channels): every cell's first update, then every second one, and so on.
            visit_counts: Element k is the number of cells that have more than k updates.
            cell_indices: (N,) flat indices of the observed cells, by descending number of updates.
            shape: The batch size, the height and the width.

        Returns:
            Logits of shape (B, classes, H, W).
        """
        if self.is_compiled:
            return self.forward_static(**self.precompute_indices(features, visit_counts, cell_indices, shape))
        batch_size, height, width = map(int, shape)
        memory = self._compute_memory(features, [int(count) for count in visit_counts])
        logits: Tensor = self.decoder(memory, cell_indices, (batch_size, height, width))
        return logits

    def precompute_indices(
        self,
        features: Tensor,
        visit_counts: Sequence[int] | Tensor,
        cell_indices: Tensor,
        shape: Sequence[int] | Tensor,
    ) -> dict[str, Any]:
        """Run the updates, whose number and sizes depend on the data. Return the (B, H, W, memory_size) maps."""
        batch_size, height, width = map(int, shape)
        memory = self._compute_memory(features, [int(count) for count in visit_counts])
        return {"memory_maps": scatter_cells(memory, cell_indices, (batch_size, height, width))}

    def forward_static(self, memory_maps: Tensor, **_inputs: Any) -> Tensor:
        logits: Tensor = self.decoder.obj_layer(self.decoder.layer(memory_maps.permute(0, 3, 1, 2)))
        return logits

    def update_memory(self, features: Tensor, state: Tensor | None) -> Tensor:
        """An LSTM's state is its hidden state followed by its cell state."""
        if self.config.memory == "lstm":
            return torch.cat(self.rnn(features, None if state is None else state.chunk(2, 1)), 1)
        next_state: Tensor = self.linlayer(features) if self.config.memory == "replace" else self.rnn(features, state)
        return next_state

    def decode_states(self, states: Tensor) -> Tensor:
        return self.forward_static(states[None, ..., : self.config.memory_size])[0]

    def decode_region(self, states: Tensor, slots: Tensor, region: Box) -> Iterator[tuple[Box, Tensor]]:
        memory = states[:, : self.config.memory_size]
        first_kernel = self.decoder.prepare_first_kernel()

        def decode_window(window: Tensor) -> Tensor:
            window_slots = window.flatten()
            cell_indices = window_slots.nonzero()[:, 0]
            window_memory = memory[upload_tensor(window_slots[cell_indices], memory.device)]
            cell_indices = upload_tensor(cell_indices, memory.device)
            logits: Tensor = self.decoder(window_memory, cell_indices, (1, *window.shape), first_kernel)
            return logits[0].float()

        return decode_tiles(decode_window, slots, region, RECEPTIVE_FIELD_RADIUS, PADDING_RADIUS)

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        visit_counts = (120, 50, 10)
        return {
            "features": torch.randn(sum(visit_counts), self.in_channels, generator=generator),
            "visit_counts": torch.tensor(visit_counts),
            "cell_indices": torch.randperm(2 * 16 * 20, generator=generator)[: visit_counts[0]],
            "shape": torch.tensor([2, 16, 20]),
        }

    def get_class_axes(self) -> dict[str, int | None]:
        return {"decoder.obj_layer.3.weight": 0, "decoder.obj_layer.3.bias": 0}

    def get_optimized_modules(self) -> Iterable[nn.Module]:
        """A timm encoder runs unchanged."""
        if self.encoder is not None and self.config.encoder.name == "rednet":
            return [self.decoder, self.encoder]
        return [self.decoder]

    def _compute_memory(self, features: Tensor, visit_counts: list[int]) -> Tensor:
        """Return the (N, memory_size) memory after each cell's last update.

        Cells are independent, so a CPU runs all updates for one chunk of cells before it starts the next.
        """
        cell_count = max(visit_counts[0], 1)
        chunk_size = CPU_CHUNK_SIZE if features.is_cpu else cell_count
        visit_offsets = [0, *accumulate(visit_counts)]
        final_states = []
        for chunk_start in range(0, cell_count, chunk_size):
            # The number of the chunk's cells in each visit. A batch without cells takes one empty update.
            active_counts = [min(count - chunk_start, chunk_size) for count in visit_counts if count > chunk_start]
            active_counts = active_counts or [0]
            next_counts = [*active_counts[1:], 0]
            state = None
            finished_states = []
            for visit, (active_count, next_count) in enumerate(zip(active_counts, next_counts, strict=True)):
                start = visit_offsets[visit] + chunk_start
                state = self.update_memory(features[start : start + active_count].float(), state)
                if next_count < active_count or active_count == 0:
                    state, finished = state.split([next_count, active_count - next_count])
                    finished_states.append(finished)
            final_states += reversed(finished_states)
        return torch.cat(final_states)[:, : self.config.memory_size]


class MapDecoder(nn.Module):
    """Five convolutions from the cells' memory to their logits."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(
            *_create_conv_norm_relu(in_channels, 128, 7),
            *_create_conv_norm_relu(128, 64, 3),
            *_create_conv_norm_relu(64, 48, 3),
        )
        self.obj_layer = nn.Sequential(*_create_conv_norm_relu(48, 48, 3), nn.Conv2d(48, num_classes, 1))
        nn.init.kaiming_normal_(self.get_parameter("obj_layer.3.weight"))
        nn.init.zeros_(self.get_parameter("obj_layer.3.bias"))

    def prepare_first_kernel(self) -> Tensor:
        """Return the 7×7 convolution's weight in the form that `convolve_cells` takes."""
        return prepare_kernel(self.get_parameter("layer.0.weight"))

    def forward(
        self, memory: Tensor, cell_indices: Tensor, shape: tuple[int, int, int], first_kernel: Tensor | None = None
    ) -> Tensor:
        """Decode maps that are zero except in the observed cells.

        Args:
            memory: (N, in_channels) values of the observed cells.
            cell_indices: (N,) their distinct flat indices.
            shape: The batch size, the height and the width.
            first_kernel: The result of `prepare_first_kernel`, to reuse it between calls.

        Returns:
            Logits of shape (B, classes, H, W).
        """
        if first_kernel is None:
            first_kernel = self.prepare_first_kernel()
        hidden = convolve_cells(memory, cell_indices, shape, first_kernel)  # in place of `layer[0]`
        hidden = self.layer[1:](hidden.contiguous(memory_format=torch.channels_last))
        logits: Tensor = self.obj_layer(hidden)
        return logits


def _create_conv_norm_relu(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    norm = nn.BatchNorm2d(out_channels)
    nn.init.kaiming_normal_(conv.weight)
    nn.init.constant_(norm.bias, 1e-4)
    return [conv, norm, nn.ReLU(inplace=True)]
