"""The data-dependent index tables that an exported sparse network takes instead of coordinates, as plain arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.indices import compute_indices
from segwright.models.minkowski.ptv3 import indices as ptv3_indices
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.registry import MODELS
from segwright.models.ops.sparse.kernel_map import KernelMap, NeighborTable
from segwright.models.ops.sparse.layers import check_coords
from segwright.models.spec import TaskModel, get_model_spec

_KERNEL_MAP_PREFIXES = ("stem_", "block_", "down_", "lattice_0")


def neighbour_maps(
    coords: ArrayLike, model: Mapping[str, Any], colors: ArrayLike | None = None
) -> dict[str, np.ndarray]:
    """Compute the index inputs of an exported graph for one scene.

    Args:
        coords: Integers of shape (N, 1 + D), with batch index 0 in the first column.
        model: The `model` entry of the file's metadata.
        colors: Values from 0 to 255 of shape (N, 3). Only a model with a CRF needs them.

    Returns:
        The arrays by input name. docs/export.md lists them.
    """
    config = get_model_spec(MODELS, model.get("architecture")).config_class().apply_overrides(model)
    if not isinstance(config, MinkowskiUNetConfig | PointTransformerConfig):
        raise ValueError(f"The graph of model.architecture={config.architecture} takes no index tables.")
    color_tensor = None if colors is None else torch.as_tensor(np.array(colors, np.float32))
    indices = compute_index_tables(config, torch.as_tensor(np.array(coords)), color_tensor)
    return {name: table.numpy() for name, table in indices.items()}


def compute_index_tables(
    config: MinkowskiUNetConfig | PointTransformerConfig, coords: Tensor, colors: Tensor | None
) -> dict[str, Tensor]:
    """Return the result of `neighbour_maps` as contiguous tensors."""
    column_count = 5 if config.is_4d else 4
    if coords.ndim != 2 or coords.shape[1] != column_count or not len(coords):
        raise ValueError(f"Expected coords of shape (N, {column_count}), N > 0, got {tuple(coords.shape)}.")
    if coords[:, 0].any():
        raise ValueError("Expected coords of one scene, with batch index 0 in the first column.")
    check_coords(coords, coords)
    if isinstance(config, PointTransformerConfig):
        indices = ptv3_indices.compute_indices(config, coords)
    elif config.crf and colors is None:
        raise ValueError("This model has a CRF (model.crf=true), which needs colors of shape (N, 3).")
    else:
        indices = compute_indices(config, coords, colors if config.crf else None)
    tables = {}
    for name, value in indices.items():
        if isinstance(value, Tensor):
            tables[name] = value
        elif isinstance(value, KernelMap):
            tables[name] = value.neighbors.table
            if name.startswith("down_"):
                tables[name.replace("down_", "up_")] = value.inverse.table
    return {name: table.contiguous() for name, table in tables.items()}


def compute_logits_from_tables(model: TaskModel, feats: Tensor, **tables: Tensor) -> Tensor:
    """Return the logits of `model(coords, feats)` from the result of `compute_index_tables`. Only for tracing."""
    indices: dict[str, Any] = dict(tables)
    for name, table in tables.items():
        if name.startswith(_KERNEL_MAP_PREFIXES):
            inverse_table = tables[name.replace("down_", "up_")]
            indices[name] = KernelMap(NeighborTable(table), NeighborTable(inverse_table))
    logits: Tensor = model.forward_static(feats, **indices)
    return logits
