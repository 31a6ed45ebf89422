"""Encode the frames of a floor into the features that `prepare smnet` stores."""

from typing import NamedTuple

import h5py
import numpy as np
import torch

from segwright.common.errors import UserError
from segwright.data.io.hdf5 import append_rows
from segwright.data.smnet.ground_truth import MapGrid
from segwright.data.smnet.prepare import CropWriter
from segwright.data.smnet.preprocess import Frame
from segwright.data.smnet.sequences import RgbdSequence
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.encoders import FrameEncoder
from segwright.models.smnet.map_state import MapState
from segwright.models.smnet.projection import HighestPoints, project_depth, select_highest_points


class _EncodedFrame(NamedTuple):
    observed_cells: np.ndarray  # flat indices of the cells that contain an inlier, regardless of `ego_downsample`
    points: HighestPoints
    coordinates: np.ndarray  # (N, 2) int32 row and column of each point
    features: np.ndarray  # (N, channels)


@torch.no_grad()
def encode_sequence(
    sequence: RgbdSequence,
    grid: MapGrid,
    config: MapperConfig,
    encoder: FrameEncoder,
    crop_writer: CropWriter | None,
    floor_file: h5py.File | None,
    device: torch.device,
) -> None:
    """Encode each needed frame once, for both the training samples and the updates of the full floor."""
    map_state = MapState((0, 0) if floor_file is None else grid.shape, state_size=0, device=torch.device("cpu"))
    observes_grid = False
    for index in range(len(sequence)):
        is_in_sample = crop_writer is not None and crop_writer.needs_frame(index)
        frame = sequence.read_frame(index) if is_in_sample or floor_file is not None else None
        encoded = None
        if frame is not None:
            encoded = _encode_frame(frame, grid, config, encoder, device)
            observes_grid = observes_grid or len(encoded.observed_cells) > 0
            if not (np.abs(encoded.features) <= np.finfo(np.float16).max).all():
                raise UserError(
                    f"{sequence.path}: frame {index} gives features beyond ±65504. Check the encoder's weights."
                )
            if floor_file is not None:
                _append_floor_updates(floor_file, encoded, map_state)
        if crop_writer is None:
            continue
        if encoded is not None and is_in_sample:
            crop_writer.add_frame(encoded.observed_cells, encoded.coordinates, encoded.features.astype(np.float16))
        else:
            no_features = np.zeros((0, encoder.out_channels), np.float16)
            crop_writer.add_frame(np.zeros(0, np.int64), np.zeros((0, 2), np.int32), no_features)
    if not observes_grid:
        raise UserError(
            f"{sequence.path}: no frame observes the floor's grid ({sequence.format_summary()}). Check units and poses."
        )


def _encode_frame(
    frame: Frame, grid: MapGrid, config: MapperConfig, encoder: FrameEncoder, device: torch.device
) -> _EncodedFrame:
    color = torch.from_numpy(frame.color)
    depth = torch.from_numpy(frame.depth)
    projection = project_depth(depth, frame.pose, frame.intrinsics, grid.origin, config)
    points = select_highest_points(projection, grid.shape, ego_downsample=config.ego_downsample)
    all_points = points
    if config.ego_downsample:
        all_points = select_highest_points(projection, grid.shape, ego_downsample=False)
    observed_cells = (all_points.rows * grid.shape[1] + all_points.columns).numpy()
    coordinates = torch.stack([points.rows, points.columns], 1).int().numpy()
    features = np.zeros((0, encoder.out_channels))
    if len(coordinates) > 0:
        features = encoder.encode_points(color, depth, points, frame.pose, device).cpu().numpy()
    return _EncodedFrame(observed_cells, points, coordinates, features)


def _append_floor_updates(file: h5py.File, encoded: _EncodedFrame, map_state: MapState) -> None:
    """Store the frame's points that update the full floor's map: those at least as high as all earlier ones."""
    updating_pixels = map_state.update_heights(encoded.points).points.pixel_indices
    is_update = torch.isin(encoded.points.pixel_indices, updating_pixels).numpy()
    append_rows(file, "places", encoded.coordinates[is_update])
    append_rows(file, "keys", encoded.points.height_keys.numpy()[is_update])
    append_rows(file, "features", encoded.features.astype(np.float32)[is_update])
    append_rows(file, "sizes", is_update.sum(keepdims=True))
