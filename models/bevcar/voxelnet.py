"""The VoxelNet radar encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.torch_internals import mark_dynamic_axes
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.ops.norms import apply_batch_norm_contiguous
from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast

ROW_BUCKET_SIZE = 2048


class PointLayer(nn.Module):
    """Linear layer, batch norm and ReLU on point features (B, voxel_count, point_count, C)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels)
        self.bn = nn.BatchNorm1d(out_channels)

    def forward(self, points: Tensor) -> Tensor:
        x = self.linear(points.flatten(1, 2)).mT  # (B, C, voxel_count·point_count)
        return apply_batch_norm_contiguous(self.bn, x).relu().mT.reshape(*points.shape[:3], -1)


def _append_voxel_maxima(points: Tensor) -> Tensor:
    """Return features (B, voxel_count, point_count, 2C): each point's own, and their maxima over its voxel."""
    return torch.cat([points, points.max(2, keepdim=True).values.expand_as(points)], -1)


class VoxelNet(CachingModule):
    """Maps radar points, grouped by voxel, to a BEV map."""

    def __init__(self, config: BevModelConfig) -> None:
        super().__init__()
        width = config.width
        self.grid_shape = config.grid.shape
        self.training_voxel_count = config.voxel_rows
        self.points = nn.ModuleList(
            [
                PointLayer(config.point_feature_count, width // 8),
                PointLayer(width // 4, width // 2),
                PointLayer(width, width),
            ]
        )
        self.conv1 = nn.Conv3d(width, width // 2, 3, stride=(2, 1, 1), padding=1)  # over (y, z, x)
        self.conv2 = nn.Conv3d(width // 2, width // 2, 3, padding=(0, 1, 1))
        self.conv3 = nn.Conv3d(width // 2, width // config.voxelnet_heights, 3, padding=1)
        self.bn1 = nn.BatchNorm3d(self.conv1.out_channels)
        self.bn2 = nn.BatchNorm3d(self.conv2.out_channels)
        self.bn3 = nn.BatchNorm3d(self.conv3.out_channels)
        self.occupancy = OccupancyFusion(width) if config.radar_occupancy else None

    def pad_rows(self, features: Tensor, coordinates: Tensor, *, to_bucket: bool) -> tuple[Tensor, Tensor]:
        """Return the first two arguments of `forward`. `to_bucket` lets similar row counts share a CUDA graph."""
        row_count = features.shape[1]
        if self.training:  # the padding enters the batch statistics, so its amount is a training setting
            padding = max(self.training_voxel_count - row_count, 0)
        elif to_bucket:
            padding = ROW_BUCKET_SIZE - row_count % ROW_BUCKET_SIZE
        else:
            padding = max(1 - row_count, 0)
        features = F.pad(features, (0, 0, 0, 0, 0, padding))
        coordinates = F.pad(coordinates.long(), (0, 0, 0, padding))
        return mark_dynamic_axes(features, 1), mark_dynamic_axes(coordinates, 1)

    def forward(self, features: Tensor, coordinates: Tensor, voxel_counts: Tensor) -> Tensor:
        """Return a channels-last map (B, C, Z, X) for the rows that `pad_rows` returns.

        Args:
            features: Shape (B, row_count, point_count, feature_count).
            coordinates: Each row's voxel (z, y, x), of shape (B, row_count, 3).
            voxel_counts: The number of rows that are not padding, of shape (B,).
        """
        point_mask = features.amax(-1, keepdim=True) != 0
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would round positions to whole cells
            x = _append_voxel_maxima(self.points[0](features)) * point_mask
        x = _append_voxel_maxima(self.points[1](x)) * point_mask
        voxel_features = (self.points[2](x) * point_mask).max(2).values  # (B, row_count, C)

        row_mask = self._find_valid_rows(coordinates, voxel_counts)
        x = self._apply_sparse_conv1(voxel_features, coordinates, row_mask)
        x = apply_batch_norm_contiguous(self.bn1, x).relu_()
        x = apply_batch_norm_contiguous(self.bn2, self.conv2(x)).relu_()
        x = apply_batch_norm_contiguous(self.bn3, self.conv3(x)).relu_()
        bev = x.permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)  # channel index c·height_count + y
        return self.occupancy(bev, coordinates, row_mask) if self.occupancy else bev

    def _find_valid_rows(self, coordinates: Tensor, voxel_counts: Tensor) -> Tensor:
        """Return a mask (B, row_count). Voxel (0, 0, 0) is padding, and only the first row of a voxel is valid."""
        grid_size, height_count, _ = self.grid_shape
        rows = torch.arange(coordinates.shape[1], device=coordinates.device).expand(coordinates.shape[:2])
        z, y, x = coordinates.unbind(-1)
        voxel_indices = ((z * height_count + y) * grid_size + x) * (rows < voxel_counts.view(-1, 1))
        first_rows = rows.new_zeros(len(rows), grid_size * height_count * grid_size)
        first_rows.scatter_reduce_(1, voxel_indices, rows, "amin", include_self=False)
        return (voxel_indices > 0) & (first_rows.gather(1, voxel_indices) == rows)

    def _apply_sparse_conv1(self, voxel_features: Tensor, coordinates: Tensor, row_mask: Tensor) -> Tensor:
        """Compute `conv1` by scattering each voxel's 27 contributions, since over 99 % of the grid is empty."""
        batch_size = len(voxel_features)
        device = voxel_features.device
        grid_size, height_count, _ = self.grid_shape
        channels = self.conv1.out_channels
        depth = (height_count + 1) // 2
        weight = self.compute_once(
            "conv1", lambda: cast_for_autocast(self.conv1.weight.permute(2, 3, 4, 0, 1).flatten(0, 3))
        )
        contributions = F.linear(voxel_features, weight).reshape(-1, channels)  # (B·row_count·27, C)

        offsets = 1 - torch.arange(3, device=device)
        y_offsets, z_offsets, x_offsets = torch.cartesian_prod(offsets, offsets, offsets).unbind(1)
        z = coordinates[..., :1] + z_offsets
        y = coordinates[..., 1:2] + y_offsets
        x = coordinates[..., 2:] + x_offsets
        is_inside = (y % 2 == 0) & (y < 2 * depth) & (z >= 0) & (z < grid_size) & (x >= 0) & (x < grid_size)
        sample_indices = torch.arange(batch_size, device=device).view(-1, 1, 1)
        output_indices = ((sample_indices * depth + y // 2) * grid_size + z) * grid_size + x
        output_count = batch_size * depth * grid_size * grid_size
        # Invalid contributions go to an extra row, which is discarded.
        output_indices = torch.where(row_mask[..., None] & is_inside, output_indices, output_count)
        assert self.conv1.bias is not None
        output = self.conv1.bias.repeat(output_count + 1, 1).index_add(
            0, output_indices.flatten(), contributions.float()
        )
        return output[:output_count].view(batch_size, depth, grid_size, grid_size, channels).permute(0, 4, 1, 2, 3)


class OccupancyFusion(nn.Module):
    """Combines a BEV map with an embedding of which columns contain a radar voxel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, 1)
        self.mix = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU())

    def forward(self, bev: Tensor, coordinates: Tensor, row_mask: Tensor) -> Tensor:
        batch_size, _, grid_size, _ = bev.shape
        column_indices = (coordinates[..., 0] * grid_size + coordinates[..., 2]) * row_mask
        occupancy = bev.new_zeros(batch_size, grid_size * grid_size)
        occupancy.scatter_reduce_(1, column_indices, row_mask.to(bev.dtype), "amax")
        embedding = self.embed(occupancy.view(batch_size, 1, grid_size, grid_size)).relu()
        output: Tensor = self.mix(torch.cat([bev, embedding.contiguous(memory_format=torch.channels_last)], 1))
        return output
