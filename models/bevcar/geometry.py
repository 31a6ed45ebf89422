"""Projection of the grid's voxels into the cameras, and lifting of image features. Positions are always float32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.geometry import Grid
from segwright.common.torch_internals import is_exporting, mark_dynamic_axes
from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.gpu import prepare_convolution_weight
from segwright.models.ops.weight_cache import CachingModule

PAIR_BUCKET_SIZE = 2048  # six cameras around the published grid give about 45,000 pairs
PADDING_POSITION = -1e4  # in image sizes: no offset reaches the image from there, so the samples are zero
HIDDEN_PIXEL = -1e7  # the coordinates of a point outside a fisheye's field of view


class Projection(NamedTuple):
    """The image positions of all voxels in S cameras. A column is the stack of voxels above one BEV cell."""

    points: Tensor  # (B, S, column_count, height_count, 2): u and v as fractions of the image size
    in_front: Tensor  # (B, S, column_count, height_count) bool; for a fisheye camera, within its field of view


class CameraViews(NamedTuple):
    """All pairs of a column and a camera that sees at least one of its voxels."""

    image_indices: Tensor  # (pair_count,) into B·S
    column_indices: Tensor  # (pair_count,) into B·column_count
    points: Tensor  # (pair_count, 1, height_count, 2)
    camera_counts: Tensor  # (B·column_count, 1): the number of cameras that see each column, at least 1


class CameraGeometry(NamedTuple):
    """All that a model computes from the calibration and the image size. It is the same for each frame of a rig."""

    projection: Projection
    views: CameraViews | None  # for a model that attends to the images


def project_voxels(grid: Grid, intrinsics: Tensor, ref_from_cam: Tensor, height: int, width: int) -> Projection:
    """Project the voxel centers into images of `height` × `width`. Both matrix arguments have shape (B, S, 4, 4)."""

    def compute_centers(count: int, start: float, end: float) -> Tensor:
        return (torch.arange(count, device=intrinsics.device) + 0.5) * ((end - start) / count) + start

    cell_centers = compute_centers(grid.cells, -grid.reach, grid.reach)
    # These three broadcast to (Z, X, Y).
    ref_x = cell_centers[:, None]
    ref_y = compute_centers(grid.heights, grid.top, grid.bottom)
    ref_z = cell_centers[:, None, None]
    pose = ref_from_cam.float()[..., None, None, None]

    def compute_camera_coordinate(axis: int) -> Tensor:
        # Elementwise products, since autocast and TF32 would round a matrix product.
        return (
            (ref_x - pose[:, :, 0, 3]) * pose[:, :, 0, axis]
            + (ref_y - pose[:, :, 1, 3]) * pose[:, :, 1, axis]
            + (ref_z - pose[:, :, 2, 3]) * pose[:, :, 2, axis]
        )

    x, y, z = map(compute_camera_coordinate, range(3))
    u, v, in_front = project_points(x, y, z, intrinsics.float()[:, :, None, None, None])
    return Projection(torch.stack([u / width, v / height], -1).flatten(2, 3), in_front.flatten(2, 3))


def project_points(x: Tensor, y: Tensor, z: Tensor, intrinsics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Project points in a camera's frame through its lens.

    Args:
        x: To the right.
        y: Down.
        z: Along the optical axis.
        intrinsics: Shape (..., 4, 4), whose leading axes broadcast with the coordinates. A positive entry [2, 0] marks
            an equidistant fisheye lens, and is its largest angle from the axis in radians. Row 3 then holds k1 to k4.

    Returns:
        The pixel coordinates u and v, and whether each point is in front of a pinhole or within a fisheye's angle.
    """
    fx, fy, cx, cy = (intrinsics[..., row, column] for row, column in ((0, 0), (1, 1), (0, 2), (1, 2)))
    depth = z.clamp(min=1e-4)
    u = fx * x / depth + cx
    v = fy * y / depth + cy
    max_angle = intrinsics[..., 2, 0]
    is_fisheye = max_angle > 0
    # On an accelerator the test would synchronize, and an exported graph must take both lenses.
    if intrinsics.is_cpu and not is_exporting() and not is_fisheye.any():
        return u, v, z > 0

    axis_distance = (x * x + y * y).sqrt().clamp(min=1e-9)
    angle = torch.atan2(axis_distance, z)  # unlike atan(axis_distance / z), it is valid beyond 90°
    k1, k2, k3, k4 = intrinsics[..., 3, :].unbind(-1)
    square = angle * angle
    scale = angle * (1 + square * (k1 + square * (k2 + square * (k3 + square * k4)))) / axis_distance
    is_within_angle = angle <= max_angle
    u = torch.where(is_fisheye, torch.where(is_within_angle, fx * x * scale + cx, HIDDEN_PIXEL), u)
    v = torch.where(is_fisheye, torch.where(is_within_angle, fy * y * scale + cy, HIDDEN_PIXEL), v)
    return u, v, (is_fisheye & is_within_angle) | (~is_fisheye & (z > 0))


def find_camera_views(projection: Projection) -> CameraViews:
    """Return the visible pairs of each sample, for use in all layers. It synchronizes with the device."""
    u, v = projection.points.unbind(-1)
    is_visible = ((u > 0) & (u < 1) & (v > 0) & (v < 1)).any(-1)  # (B, S, column_count)
    _, camera_count, column_count = is_visible.shape
    sample_indices, camera_indices, column_indices = is_visible.nonzero().unbind(1)
    return CameraViews(
        image_indices=sample_indices * camera_count + camera_indices,
        column_indices=sample_indices * column_count + column_indices,
        points=projection.points[sample_indices, camera_indices, column_indices][:, None],
        camera_counts=is_visible.sum(1).clamp(min=1).view(-1, 1),
    )


def pad_camera_views(views: CameraViews) -> CameraViews:
    """Append empty pairs up to a multiple of `PAIR_BUCKET_SIZE`, so that similar rigs share a CUDA graph."""
    pair_count = len(views.points)
    padding = PAIR_BUCKET_SIZE - pair_count % PAIR_BUCKET_SIZE
    # Distinct columns, since atomic additions to a single one would be serialized.
    padding_columns = torch.arange(padding, device=views.points.device) % len(views.camera_counts)
    return CameraViews(
        image_indices=F.pad(views.image_indices, (0, padding)),
        column_indices=torch.cat([views.column_indices, padding_columns]),
        points=F.pad(views.points, (0, 0, 0, 0, 0, 0, 0, padding), value=PADDING_POSITION),
        camera_counts=views.camera_counts,
    )


def mark_pair_axis(views: CameraViews) -> CameraViews:
    """Return `views` such that one compiled function takes every pair count."""
    return views._replace(
        image_indices=mark_dynamic_axes(views.image_indices, 0),
        column_indices=mark_dynamic_axes(views.column_indices, 0),
        points=mark_dynamic_axes(views.points, 0),
    )


def lift_features(features: Tensor, projection: Projection) -> Tensor:
    """Sample image features (B·S, C, H, W) at each voxel, and average over the cameras that see it.

    Returns:
        A volume of shape (B, column_count, height_count, C).
    """
    batch_size, camera_count, column_count, height_count, _ = projection.points.shape
    _, channels, height, width = features.shape
    voxel_count = column_count * height_count
    u, v = projection.points.unbind(-1)
    # The published weights were trained with this stretch.
    u = u * (width / (width - 1))
    v = v * (height / (height - 1))
    is_visible = projection.in_front & (u > -0.5 / width) & (u < 1 + 0.5 / width)
    is_visible = is_visible & (v > -0.5 / height) & (v < 1 + 0.5 / height)
    weights = is_visible / (is_visible.sum(1, keepdim=True) + 1e-6)
    # Treating the cameras as the levels of one image avoids storing features for each voxel and camera.
    volume = multi_scale_deformable_attention(
        features.permute(0, 2, 3, 1).reshape(batch_size, camera_count * height * width, 1, channels),
        [(height, width)] * camera_count,
        torch.arange(batch_size * voxel_count, device=u.device) // voxel_count,
        torch.stack([u.movedim(1, -1), v.movedim(1, -1)], -1).view(-1, camera_count, 1, 2),
        None,
        weights.movedim(1, -1).reshape(-1, 1, camera_count, 1),
    )
    return volume.view(batch_size, column_count, height_count, channels)


class VolumeCompressor(CachingModule, nn.Conv2d):
    """Reduces a lifted volume, and optionally a radar map, to a BEV map: 3×3 convolution, instance norm and GELU."""

    def __init__(self, width: int, height_count: int, radar_channels: int = 0) -> None:
        super().__init__(width * height_count + radar_channels, width, 3, padding=1, bias=False)
        self.norm = nn.InstanceNorm2d(width)
        self.volume_channels = width * height_count

    def forward(self, input: Tensor, radar: Tensor | None = None) -> Tensor:
        """Map a volume (B, height_count·C, Z, X) and a radar map (B, radar_channels, Z, X) to (B, C, Z, X)."""
        volume_weight, radar_weight = self.compute_once("weights", self._split_weight)
        x = F.conv2d(input, volume_weight, padding=1)
        if radar is not None:
            x = x + F.conv2d(radar, radar_weight, padding=1)
        return F.gelu(self.norm(x))

    def _split_weight(self) -> tuple[Tensor, Tensor]:
        # The volume's channels are height-major and the weight's are feature-major. The weight is cheaper to reorder.
        volume_weight = torch.unflatten(self.weight[:, : self.volume_channels], 1, (self.out_channels, -1))
        return (
            prepare_convolution_weight(volume_weight.transpose(1, 2).flatten(1, 2)),
            prepare_convolution_weight(self.weight[:, self.volume_channels :]),
        )


def compute_cell_centers(height: int, width: int, device: torch.device) -> Tensor:
    """Return the centers (height·width, 2) of a map's cells in row-major order, as x and y in [0, 1]."""
    rows = (torch.arange(height, device=device) + 0.5) / height
    columns = (torch.arange(width, device=device) + 0.5) / width
    return torch.cartesian_prod(rows, columns).flip(1)
