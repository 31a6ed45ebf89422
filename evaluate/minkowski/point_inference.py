"""Inference with `data.sampling=point`: one pass, rotations, or the published test protocols, each in tiles."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.point_inputs import PointInputs
from segwright.data.minkowski.preprocess import Preprocessor, Scene, create_model_inputs
from segwright.data.minkowski.voxelize import VoxelGrid, create_rotation_matrix, voxelize
from segwright.evaluate.minkowski.config import SceneEvalConfig
from segwright.evaluate.minkowski.tiling import iterate_tiles

MAX_PASSES_PER_VIEW = 500
TILE_WIDTH_IN_OVERLAPS = 12  # limits the overlap of the small tiles of `data.tile`


class View(NamedTuple):
    """A rotation about z, and a scale."""

    degrees: float = 0
    scale: float = 1


class TestProtocol(NamedTuple):
    views: tuple[View, ...]
    cell_size: float | None = None  # in voxels; the points of such a cell share the prediction of its first


# Negating x and y is a rotation by 180 degrees.
_SCALED_VIEWS = tuple(View(degrees, scale) for degrees in (0, 180) for scale in (0.9, 0.95, 1, 1.05, 1.1))
_ROTATED_VIEWS = tuple(View(degrees, scale) for scale in (1, 0.95, 1.05) for degrees in (0, 90, 180, 270))
PROTOCOLS = {
    "points": TestProtocol((View(),)),
    "scannet": TestProtocol((*_ROTATED_VIEWS, View(180))),
    "s3dis": TestProtocol(_SCALED_VIEWS),
    "nuscenes": TestProtocol(_SCALED_VIEWS, cell_size=0.5),
}


def check_protocol(config: SceneEvalConfig, data: DataConfig) -> None:
    """Raise `UserError` if `eval.protocol` cannot be applied."""
    if config.protocol == "single":
        return
    if data.sampling != "point":
        raise UserError(f"eval.protocol={config.protocol} needs a model with data.sampling=point. Use eval.votes.")
    if config.votes > 1:
        raise UserError(f"eval.protocol={config.protocol} has its own views. Remove eval.votes={config.votes}.")


def get_tile_settings(config: SceneEvalConfig, data: DataConfig) -> tuple[int, int]:
    """Return the maximum voxel count of one pass, and the overlap of tiles in voxels."""
    if data.tile is None or data.tile >= config.tile:
        return config.tile, config.overlap
    return data.tile, min(config.overlap, math.isqrt(data.tile) // TILE_WIDTH_IN_OVERLAPS)


class PointInference:
    """Predicts one scene. No step is random, so the result does not depend on the process that computes it.

    Args:
        scene: With `point_inputs`.
        preprocessor: The one that created it.
        config: The `eval.*` settings.
        call_model: Returns the logits for the fields of `ModelInputs`.
    """

    def __init__(
        self, scene: Scene, preprocessor: Preprocessor, config: SceneEvalConfig, call_model: Callable[..., Tensor]
    ) -> None:
        assert scene.point_inputs is not None
        self._scene = scene
        self._inputs: PointInputs = scene.point_inputs
        self._preprocessor = preprocessor
        self._config = config
        self._call_model = call_model
        self._tile_size, self._overlap = get_tile_settings(config, preprocessor.config)
        self._class_count = len(preprocessor.info.class_names)

    def compute_probabilities(self) -> Tensor:
        """Return a row for each voxel of the scene if `eval.protocol` is "single", and otherwise for each point."""
        scene_inputs = self._scene.inputs
        if not len(scene_inputs.coords):
            return scene_inputs.feats.new_empty(0, self._class_count)
        if self._config.protocol != "single":
            return self._apply_protocol(PROTOCOLS[self._config.protocol])
        if self._config.votes == 1 and scene_inputs.feats.shape[1] and len(scene_inputs.feats) <= self._tile_size:
            return self._call_model(*scene_inputs).softmax(1)
        sums = None
        for vote in range(self._config.votes):
            view = View(360 * vote / self._config.votes)
            grid = self._voxelize(self._inputs.points, view) if vote else self._inputs.grid
            probabilities = self._predict_pass(grid.first_point_indices, grid.coords, view)
            rows = torch.from_numpy(grid.voxel_indices[self._inputs.grid.first_point_indices])
            sums = probabilities if sums is None else sums.add_(probabilities[rows.to(sums.device)])
        assert sums is not None
        return sums.div_(self._config.votes)

    def _apply_protocol(self, protocol: TestProtocol) -> Tensor:
        """Return each point's mean probabilities over all passes in which it represents its voxel."""
        points = self._inputs.points
        kept_indices = np.arange(len(points))
        point_rows = kept_indices
        cell_size = self._preprocessor.config.thin or (protocol.cell_size or 0) * self._preprocessor.info.voxel_size
        if cell_size:
            cells = voxelize(points, cell_size)
            kept_indices = cells.first_point_indices
            point_rows = cells.voxel_indices
        sums = None
        for view in protocol.views:
            grid = self._voxelize(points[kept_indices], view)
            for rows in _iterate_passes(grid):
                probabilities = self._predict_pass(kept_indices[rows], grid.coords, view)
                if sums is None:
                    sums = probabilities.new_zeros(len(kept_indices), self._class_count)
                sums[torch.from_numpy(rows).to(sums.device)] += probabilities
        assert sums is not None
        return sums.div_(sums.sum(1, keepdim=True))[torch.from_numpy(point_rows).to(sums.device)]

    def _voxelize(self, points: np.ndarray, view: View) -> VoxelGrid:
        return voxelize(
            points, self._preprocessor.info.voxel_size, view.scale * create_rotation_matrix(2, view.degrees)
        )

    def _predict_pass(self, indices: np.ndarray, coords: np.ndarray, view: View) -> Tensor:
        """Return the probabilities of the voxels `coords` (V, 3), which the points `indices` (V,) represent."""
        inputs = self._inputs
        rotation = create_rotation_matrix(2, view.degrees)
        probabilities = None
        for tile in iterate_tiles(torch.from_numpy(coords), self._tile_size, self._overlap):
            rows = tile.voxel_indices.numpy()
            tile_indices = indices[rows]
            points = inputs.points[tile_indices] @ (view.scale * rotation).T
            if len(rows) < len(coords):  # a tile gets its own origin, as a training crop does
                points -= inputs.find_origin(points)
            features = inputs.compute_features(tile_indices, points, rotation, inputs.gather_colors(tile_indices))
            logits = self._call_model(
                *create_model_inputs(coords[rows], features, inputs.cloud.gather_colors(tile_indices))
            )
            if probabilities is None:
                probabilities = logits.new_empty(len(coords), self._class_count)
            probabilities[tile.voxel_indices[tile.core_mask]] = logits[tile.core_mask].softmax(1)
        assert probabilities is not None
        return probabilities


def _iterate_passes(grid: VoxelGrid) -> Iterator[np.ndarray]:
    """Yield one point index for each voxel, cycling through each voxel's points until all were yielded."""
    point_counts = np.bincount(grid.voxel_indices)
    pass_count = int(point_counts.max())
    if pass_count > MAX_PASSES_PER_VIEW:
        raise UserError(
            f"A voxel has {pass_count:,} points, and eval.protocol takes one pass for each of at most "
            f"{MAX_PASSES_PER_VIEW}. Set data.thin to half the voxel size, or eval.protocol=single."
        )
    order = grid.voxel_indices.argsort(kind="stable")
    starts = point_counts.cumsum() - point_counts
    for pass_index in range(pass_count):
        yield order[starts + pass_index % point_counts]
