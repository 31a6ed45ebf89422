"""Adaptation of a checkpoint to a model with other classes or another grid."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.common.checkpoint import Checkpoint
from segwright.common.geometry import Grid
from segwright.common.logging import log
from segwright.models.bevcar.base import BevModel

_GRID_EMBEDDINGS = ("queries", "query_positions", "fusion_queries", "fusion_positions")


def adapt_checkpoint(checkpoint: Checkpoint, model: BevModel) -> Checkpoint:
    """Return a copy of `checkpoint` from which `model` can start training.

    Other classes reset the loss weights, and another grid resamples the query embeddings. The optimizer state of
    these tensors is dropped.
    """
    state_dict = dict(checkpoint.state_dict)
    if checkpoint.metadata.class_names != model.classes:
        state_dict = {key: tensor for key, tensor in state_dict.items() if not key.startswith("loss_weights.")}
        state_dict |= model.loss_weights.state_dict(prefix="loss_weights.")

    source_grid = Grid(**checkpoint.metadata.model_config["grid"])
    target_grid = model.config.grid
    embedding_keys = [key for key in _GRID_EMBEDDINGS if key in state_dict]
    if embedding_keys and (source_grid.cells, source_grid.reach) != (target_grid.cells, target_grid.reach):
        for key in embedding_keys:
            state_dict[key] = _resample_embedding(state_dict[key], source_grid, target_grid)
        log.info("model.grid differs from the checkpoint's, so the query embeddings are resampled by position.")

    training_state = checkpoint.training_state
    if training_state:
        unchanged_keys = {key for key, tensor in state_dict.items() if tensor is checkpoint.state_dict.get(key)}
        optimizer_state = {
            key: tensor for key, tensor in training_state.optimizer_state.items() if key.split("/")[0] in unchanged_keys
        }
        training_state = replace(training_state, optimizer_state=optimizer_state)
    return replace(checkpoint, state_dict=state_dict, training_state=training_state)


def _resample_embedding(embedding: Tensor, source_grid: Grid, target_grid: Grid) -> Tensor:
    """Resample (C, Z, X) bilinearly. Cells outside the source grid repeat its border."""
    centers = torch.from_numpy(target_grid.get_cell_centers() / source_grid.reach).float()
    coordinates = torch.stack(torch.meshgrid(centers, centers, indexing="xy"), -1)
    return F.grid_sample(embedding[None].float(), coordinates[None], padding_mode="border", align_corners=False)[0]
