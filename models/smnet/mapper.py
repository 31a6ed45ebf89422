"""The base class of this task's models: it takes one frame at a time, and returns the map so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from segwright.common.errors import UserError
from segwright.common.transfer import upload_tensor
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.decoding import Box
from segwright.models.smnet.encoders import FrameEncoder
from segwright.models.smnet.map_state import MapState, pad_cells
from segwright.models.smnet.projection import HEIGHT_KEY_OFFSET, HighestPoints, project_depth, select_highest_points
from segwright.models.spec import TaskModel

MISSING_ENCODER_MESSAGE = (
    "these weights contain no frame encoder. Name RedNet's file: model.encoder.weights=rednet_mp3d_best_model.pkl"
)


@dataclass(frozen=True)
class TopDownMap:
    """Cell (row, column) is centered at x = origin[0] + column · cell, z = origin[1] + row · cell."""

    labels: np.ndarray  # (H, W) uint8, or int16 above 256 classes; also predicted in unobserved cells
    height_keys: np.ndarray  # (H, W) float32 height + HEIGHT_KEY_OFFSET; 0 where unobserved
    colours: np.ndarray  # (H, W, 3) uint8 RGB of each cell's highest point
    origin: tuple[float, float]
    cell: float  # edge length in meters

    @property
    def observed(self) -> np.ndarray:
        """(H, W) boolean mask of the cells that a frame has seen."""
        return self.height_keys > 0

    @property
    def heights(self) -> np.ndarray:
        """(H, W) float32 meters; NaN where unobserved."""
        heights: np.ndarray = np.where(self.observed, self.height_keys - HEIGHT_KEY_OFFSET, np.nan)
        return heights


class Mapper(TaskModel, ABC):
    """Call `add_frame` for each frame, `map` at any time, and `reset` before another sequence.

    A subclass defines the memory's update, the decoder, and a `forward` that takes `CropBatch.model_inputs`.

    Args:
        config: The settings of the encoder and of the grid.
        encoder: The frozen frame encoder, or None for a model that only takes stored features.
        in_channels: Length of a pixel's feature vector.
        num_classes: Number of classes, including the background.
        state_size: Length of a cell's recurrent state.
    """

    decoder: nn.Module
    receptive_field_radius: int  # number of cells that the decoder reads in each direction
    height_tolerance = 0.0  # a point at most this many meters below its cell's highest one still updates the cell

    def __init__(
        self, config: MapperConfig, encoder: FrameEncoder | None, in_channels: int, num_classes: int, state_size: int
    ) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.state_size = state_size
        self.reset()

    @abstractmethod
    def update_memory(self, features: Tensor, state: Tensor | None) -> Tensor:
        """Return the (N, state_size) states of N cells after one update with (N, in_channels) `features`.

        `state` is None for cells that had no update before.
        """

    @abstractmethod
    def decode_states(self, states: Tensor) -> Tensor:
        """Return the (classes, H, W) logits of a dense (H, W, state_size) map, which is 0 in unobserved cells."""

    @abstractmethod
    def decode_region(self, states: Tensor, slots: Tensor, region: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield the tiles of `region` with their float32 (classes, h, w) logits. See `MapState` for the tensors."""

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    @property
    def accepts_frames(self) -> bool:
        """False for a model that only takes stored features."""
        return self.encoder is not None

    @property
    def observed_cell_count(self) -> int:
        return self._get_map_state().observed_cell_count

    def get_classifier(self) -> nn.Module:
        """Return the module whose weights identify the maps of this model."""
        return self.decoder

    def encode_points(self, color: Tensor, depth: Tensor, pose: np.ndarray, points: HighestPoints) -> Tensor:
        """Return the (N, in_channels) features of a frame's `points` on `device`. The arguments are on the host."""
        assert self.encoder is not None
        return self.encoder.encode_points(color, depth, points, pose, self.device)

    def compile_static(self, **options: Any) -> None:
        """Also compile the frame encoder's network."""
        super().compile_static(**options)
        if self.encoder is not None and self.encoder.network is not None:
            self.encoder.network.compile(**options)

    def reset(self, origin: tuple[float, float] | None = None, shape: tuple[int, int] | None = None) -> None:
        """Clear the map. Without the `origin` (x, z) and the `shape` (rows, columns) of a grid, it grows as needed."""
        if (origin is None) != (shape is None):
            raise ValueError(f"Give both origin and shape, or neither: got origin={origin}, shape={shape}.")
        self._origin = None if origin is None else (float(origin[0]), float(origin[1]))
        self._shape = None if shape is None else (int(shape[0]), int(shape[1]))
        self._map_state: MapState | None = None  # created on first use, on the model's device at that time
        self._labels = torch.zeros(0, 0, dtype=torch.uint8, device="cpu")
        self._decoded_grid: Box | None = None  # the map's cells that `_labels` covers; None if they are invalid
        self._dirty_box: Box | None = None  # bounds the map's cells that were updated since `_labels` was decoded

    def add_frame(self, colour: ArrayLike, depth: ArrayLike, pose: ArrayLike, intrinsics: ArrayLike) -> bool:
        """Update the map with one frame. The host projects it, and does not wait for the device to encode it.

        Args:
            colour: (H, W, 3) uint8 RGB.
            depth: (H, W) float meters along the optical axis; 0 or NaN without a measurement.
            pose: (4, 4) matrix from the camera (x right, y down, z forward) to a world frame with y up.
            intrinsics: (3, 3) camera matrix.

        Returns:
            False if the frame was skipped, because its pose is not finite or it has no depth.
        """
        if not self.accepts_frames:
            raise UserError(MISSING_ENCODER_MESSAGE)
        color = _convert_to_tensor(colour)
        meters = _convert_to_tensor(depth)
        pose_matrix = _convert_to_matrix(pose)
        camera_matrix = _convert_to_matrix(intrinsics)
        if color.dtype != torch.uint8 or not meters.is_floating_point() or color.shape != (*meters.shape, 3):
            raise ValueError(
                "Expected colour as uint8 (H, W, 3) and depth as float meters (H, W), got "
                f"{color.dtype} {tuple(color.shape)} and {meters.dtype} {tuple(meters.shape)}."
            )
        if pose_matrix.shape != (4, 4) or camera_matrix.shape != (3, 3) or not (camera_matrix.diagonal()[:2] > 0).all():
            raise ValueError(
                "Expected a (4, 4) pose and (3, 3) intrinsics with positive focal lengths, got a pose of shape "
                f"{pose_matrix.shape} and intrinsics {camera_matrix.tolist()}."
            )
        meters = meters.float().nan_to_num(0, 0, 0).clamp_(min=0)
        if not (np.isfinite(pose_matrix).all() and meters.any()):
            return False

        if self._origin is None:
            x, z = np.round(pose_matrix[[0, 2], 3] / self.config.cell) * self.config.cell
            self._origin = (float(x), float(z))
        projection = project_depth(meters, pose_matrix, camera_matrix, self._origin, self.config)
        points = select_highest_points(projection, self._shape, ego_downsample=self.config.ego_downsample)
        self.add_points(points, partial(self.encode_points, color, meters, pose_matrix), color)
        return True

    @torch.no_grad()
    def add_points(
        self, points: HighestPoints, compute_features: Callable[[HighestPoints], Tensor], color: Tensor | None = None
    ) -> None:
        """Update the map with a frame that is already projected.

        Args:
            points: The frame's highest point in each cell, on the host.
            compute_features: Returns, on the device, the (N, in_channels) features of the N points that update cells.
            color: The frame's (H, W, 3) uint8 image on the host, for the map's colors.
        """
        map_state = self._get_map_state()
        points, cell_indices, slots, new_cell_count = map_state.update_heights(points, self.height_tolerance)
        if len(slots) == 0:
            return
        features = compute_features(points)
        device_slots = upload_tensor(slots, map_state.states.device)
        new_states = self.update_memory(features[:new_cell_count], None)
        map_state.states.index_copy_(0, device_slots[:new_cell_count], new_states.float())
        revisited_slots = device_slots[new_cell_count:]
        next_states = self.update_memory(features[new_cell_count:], map_state.states.index_select(0, revisited_slots))
        map_state.states.index_copy_(0, revisited_slots, next_states.float())
        if color is not None:
            is_highest = points.height_keys == map_state.height_keys.view(-1)[cell_indices]
            colors = color.flatten(0, 1)[points.pixel_indices[is_highest]]
            map_state.colors.view(-1, 3)[cell_indices[is_highest]] = colors
        self._dirty_box = Box.from_cells(points.rows, points.columns).enclose(self._dirty_box)

    def map(self, scores: Any = None) -> TopDownMap:
        """Return the map so far. For `scores`, see `decode_labels`."""
        return self.create_map(self.decode_labels(scores))

    def get_extent(self) -> Box:
        """Return the stored cells that a map covers: all of a fixed grid, or else the observed cells' bounding box."""
        map_state = self._get_map_state()
        grid = map_state.grid
        extent = (map_state.observed_box if map_state.is_unbounded else None) or grid
        return extent.translate(-grid.top, -grid.left)

    @torch.no_grad()
    def decode_labels(
        self, logits_output: Any = None, check_logits: Callable[[Tensor], object] | None = None
    ) -> Tensor:
        """Decode the cells that the frames since the last call can affect.

        Args:
            logits_output: An array or HDF5 dataset of shape (classes, H, W). If it is given, the full extent is
                decoded and its logits are written there.
            check_logits: Is called with the logits of each tile.

        Returns:
            A copy of the (H, W) labels of `get_extent`.
        """
        map_state = self._get_map_state()
        extent = self.get_extent()
        decoded_grid = self._decoded_grid
        self._decoded_grid = None  # the labels are invalid until the loop has finished
        if logits_output is not None or decoded_grid is None or 0 in decoded_grid.shape:
            dtype = torch.uint8 if self.num_classes <= 256 else torch.int16
            self._labels = torch.zeros(map_state.grid.shape, dtype=dtype, device=map_state.states.device)
            regions = [Box(0, 0, *map_state.grid.shape) if logits_output is None else extent]
        else:
            if decoded_grid != map_state.grid:
                self._labels = pad_cells(self._labels, decoded_grid, map_state.grid)
            regions = self._find_outdated_regions(decoded_grid, map_state.grid)

        for region in regions:
            if 0 in region.shape:
                continue
            for tile, logits in self.decode_region(map_state.states, map_state.slots, region):
                if check_logits:
                    check_logits(logits)
                self._labels[tile.slices] = logits.permute(1, 2, 0).contiguous().argmax(2)
                if logits_output is not None:
                    logits_output[:, *tile.get_slices_within(extent)] = logits.cpu().numpy()
        self._dirty_box = None
        if logits_output is None:  # otherwise the labels outside the extent were not decoded
            self._decoded_grid = map_state.grid
        return self._labels[extent.slices].clone()

    def create_map(self, labels: Tensor) -> TopDownMap:
        """Return the `labels` from `decode_labels` with copies of the cells' heights and colors."""
        map_state = self._get_map_state()
        extent = self.get_extent()
        origin_x, origin_z = self._origin or (0, 0)
        cell_size = self.config.cell
        return TopDownMap(
            labels=labels.cpu().numpy(),
            height_keys=map_state.height_keys[extent.slices].numpy().copy(),
            colours=map_state.colors[extent.slices].numpy().copy(),
            origin=(
                origin_x + (map_state.grid.left + extent.left) * cell_size,
                origin_z + (map_state.grid.top + extent.top) * cell_size,
            ),
            cell=cell_size,
        )

    def _find_outdated_regions(self, decoded_grid: Box, grid: Box) -> list[Box]:
        """Return the stored cells whose labels depend on updated cells, or on those that the grid has grown by."""
        changed_boxes = [*grid.subtract(decoded_grid), *filter(None, [self._dirty_box])]
        affected_boxes = (box.expand(self.receptive_field_radius).intersect(grid) for box in changed_boxes)
        return [box.translate(-grid.top, -grid.left) for box in affected_boxes]

    def _get_map_state(self) -> MapState:
        if self._map_state is None:
            # With this margin, the grid's zero padding affects no cell that an observed cell affects.
            min_margin = 2 * self.receptive_field_radius
            self._map_state = MapState(self._shape, self.state_size, self.device, min_margin)
        return self._map_state


def _convert_to_tensor(values: ArrayLike) -> Tensor:
    """An array is copied, since it may be read-only or have negative strides."""
    return values.cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _convert_to_matrix(values: ArrayLike) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values, np.float64)
