"""A conditional random field over space, color and time, with mean-field inference as a recurrent convolution."""

import torch
from torch import Tensor, nn

from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.ops.sparse import SparseConv, SparseTensor
from segwright.models.ops.sparse.voxels import Voxels

SKIP_PROBABILITY = 0.5  # in training, so that the U-Net's own logits stay accurate


class MeanFieldCrf(nn.Module):
    def __init__(self, config: MinkowskiUNetConfig, num_classes: int) -> None:
        super().__init__()
        self.iteration_count = config.crf_iterations
        self.conv = SparseConv(num_classes, num_classes, config.kernel_offsets["lattice"])

    def forward(self, unary_logits: Tensor, lattice: Voxels, lattice_indices: Tensor) -> Tensor:
        """Iterate message passing. Voxels in one lattice cell send their mean probabilities, but keep their logits.

        Args:
            unary_logits: Tensor of shape (N, num_classes).
            lattice: The occupied lattice cells.
            lattice_indices: The cell of each voxel, of shape (N,).

        Returns:
            Logits of shape (N, num_classes).
        """
        cell_count = lattice.get_submanifold_map(self.conv.offsets).neighbors.table.shape[1]
        zeros = unary_logits.new_zeros(cell_count, unary_logits.shape[1], dtype=torch.float32)
        ones = torch.ones_like(unary_logits[:, :1], dtype=torch.float32)
        voxel_counts = zeros[:, :1].index_add(0, lattice_indices, ones)
        logits = unary_logits
        for _ in range(self.iteration_count):
            mean_probabilities = zeros.index_add(0, lattice_indices, logits.float().softmax(1)) / voxel_counts
            messages = self.conv(SparseTensor(mean_probabilities, lattice)).features
            logits = unary_logits + messages.index_select(0, lattice_indices)
        return logits


def compute_lattice_coords(coords: Tensor, colors: Tensor, config: MinkowskiUNetConfig) -> Tensor:
    """Return (N, 4 + D) integers: the batch index, the quantized position and color, and in 4D the frame index."""
    position_cells = coords[:, 1:4].div(config.crf_spatial_sigma, rounding_mode="floor")
    color_cells = (colors.floor() / config.crf_colour_sigma).floor().to(coords.dtype)
    return torch.cat([coords[:, :1], position_cells, color_cells, coords[:, 4:]], 1)
