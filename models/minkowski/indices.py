"""Everything in the U-Net whose shape depends on the coordinates, computed before its first convolution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.crf import compute_lattice_coords
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.offsets import Offsets
from segwright.models.ops.sparse.voxels import build_pyramid, split_rows_by_batch_index

HYPERCOLUMN_LEVELS = (1, 2)  # the levels whose decoder outputs are upsampled for the classifier


def compute_indices(config: MinkowskiUNetConfig, coords: Tensor, colors: Tensor | None) -> dict[str, Any]:
    """Find the voxels of all levels and their neighbors.

    It takes two host synchronizations, two more for the CRF, and one more for instance norms.

    Args:
        config: The model's settings.
        coords: Integer tensor of shape (N, 1 + D), batch index first.
        colors: Values from 0 to 255 of shape (N, 3), or None to omit the CRF's lattice.

    Returns:
        Under the names of docs/export.md, a `KernelMap` for each `stem`, `block`, `down` and `lattice`, and a tensor of
        rows for the others. With instance norms, `items_L` lists the rows of each batch item on level L.
    """
    variant = config.variant
    offsets = config.kernel_offsets
    levels, first_rows, voxel_indices = build_pyramid(coords, config.downsample_stride, variant.level_count)
    indices: dict[str, Any] = {"first": first_rows, "rows": voxel_indices}
    if len(offsets["stem"]) > 1 and offsets["stem"] != offsets["block"]:
        indices["stem_0"] = levels[0].get_submanifold_map(offsets["stem"])
    for level, voxels in enumerate(levels):
        if level:
            indices[f"down_{level}"] = voxels.get_strided_map(offsets["downsample"])
        if variant.hypercolumn and level in HYPERCOLUMN_LEVELS:
            indices[f"parents_{level}"] = voxels.parents
        indices[f"block_{level}"] = voxels.get_submanifold_map(offsets["block"])
    if variant.instance_norm:
        indices |= {f"items_{level}": rows for level, rows in enumerate(split_rows_by_batch_index(levels))}
    if colors is not None:
        (lattice,), _, indices["lattice_rows"] = build_pyramid(compute_lattice_coords(coords, colors, config))
        indices["lattice_0"] = lattice.get_submanifold_map(offsets["lattice"])
    return indices


@dataclass(frozen=True)
class PrecomputedVoxels:
    """The interface of `Voxels` that layers use, implemented by lookups in the result of `compute_indices`."""

    indices: Mapping[str, Any]
    kernel_names: Mapping[Offsets, str]
    stride: tuple[int, ...]
    level: int = 0
    finer: "PrecomputedVoxels | None" = None

    @property
    def parents(self) -> Tensor:
        parents: Tensor = self.indices[f"parents_{self.level}"]
        return parents

    def downsample(self, factors: Sequence[int]) -> "PrecomputedVoxels":
        stride = tuple(size * factor for size, factor in zip(self.stride, factors, strict=True))
        return PrecomputedVoxels(self.indices, self.kernel_names, stride, self.level + 1, self)

    def split_by_batch_index(self, features: Tensor) -> Sequence[Tensor]:
        item_rows = self.indices.get(f"items_{self.level}")
        if item_rows is None:  # an exported graph takes one scene
            return [features]
        return features.split_with_sizes([rows.shape[0] for rows in item_rows])

    def get_submanifold_map(self, offsets: Offsets) -> KernelMap:
        kernel_map: KernelMap = self.indices[f"{self.kernel_names[offsets]}_{self.level}"]
        return kernel_map

    def get_strided_map(self, _offsets: Offsets) -> KernelMap:
        kernel_map: KernelMap = self.indices[f"down_{self.level}"]
        return kernel_map
