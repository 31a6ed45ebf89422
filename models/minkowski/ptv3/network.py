"""Point Transformer V3 (Wu et al., 2024): a U-Net of transformer blocks over voxels sorted along curves."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.errors import UserError
from segwright.common.torch_internals import disable_compilation, mark_dynamic_axes
from segwright.models.minkowski.ptv3.attention import INITIAL_DEVIATION, Patches
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.indices import compute_indices
from segwright.models.minkowski.ptv3.layers import Block, Downsample, Stem, SubmanifoldConv, Upsample
from segwright.models.ops.memory import run_with_gradient_checkpointing
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.layers import check_coords
from segwright.models.spec import TaskModel

# By the start of an index's name, its axes that vary with the input, if that is not only the last one
_DYNAMIC_AXES = {"patches": (1, 2), "mask": (0, 1)}


def get_dynamic_axes(name: str, index: Tensor) -> tuple[int, ...]:
    """Return the axes of a tensor from `compute_indices` whose sizes depend on the coordinates."""
    return _DYNAMIC_AXES.get(name.partition("_")[0], (index.ndim - 1,))


class Backbone(nn.Module):
    """The encoder and the optional decoder. Level 0 is the finest."""

    def __init__(self, config: PointTransformerConfig, in_channels: int) -> None:
        super().__init__()
        shape = config.shape
        self._recompute = config.recompute
        self._has_rotary_embedding = config.family == "utonia"
        self.embedding = nn.ModuleDict({"stem": Stem(config, in_channels, shape.encoder_channels[0])})

        self.enc = nn.ModuleDict()
        drop_rates = iter(_compute_drop_rates(config.drop_path, sum(shape.encoder_depths)))
        for level, (depth, channels) in enumerate(zip(shape.encoder_depths, shape.encoder_channels, strict=True)):
            layers: dict[str, nn.Module] = {}
            if level:
                layers["down"] = Downsample(config, shape.encoder_channels[level - 1], channels)
            for index, rate in enumerate(islice(drop_rates, depth)):
                layers[f"block{index}"] = Block(config, channels, rate)
            self.enc[f"enc{level}"] = nn.ModuleDict(layers)

        self.dec = nn.ModuleDict()
        drop_rates = reversed(_compute_drop_rates(config.drop_path, sum(shape.decoder_depths)))
        coarser_channels = shape.encoder_channels[-1]
        for level in reversed(range(len(shape.decoder_channels) if config.decoder else 0)):
            channels = shape.decoder_channels[level]
            layers = {"up": Upsample(config, coarser_channels, shape.encoder_channels[level], channels)}
            for index, rate in enumerate(islice(drop_rates, shape.decoder_depths[level])):
                layers[f"block{index}"] = Block(config, channels, rate)
            self.dec[f"dec{level}"] = nn.ModuleDict(layers)
            coarser_channels = channels

        self.out_channels = shape.decoder_channels[:1] if self.dec else shape.encoder_channels
        if config.family != "ptv3":
            self.apply(_initialize_normally)

    def forward(self, feats: Tensor, indices: Mapping[str, Any]) -> list[Tensor]:
        """Return features with `out_channels`: the decoder's for level 0, or else the encoder's for each level."""
        level_positions = self._compute_positions(feats, indices)
        x = self.embedding["stem"](feats, indices.get("stem_0"))
        outputs = []
        for level, positions in enumerate(level_positions):
            stage = cast(nn.ModuleDict, self.enc[f"enc{level}"])
            if level:
                x = stage["down"](x, indices[f"children_{level}"])
            x = self._run_blocks(stage, x, x, indices, level, positions)
            outputs.append(x)
        if not self.dec:
            return outputs
        outputs.pop()
        for level in reversed(range(len(self.dec))):
            stage = cast(nn.ModuleDict, self.dec[f"dec{level}"])
            x, conv_input = stage["up"](x, outputs.pop(), indices[f"parents_{level + 1}"])
            x = self._run_blocks(stage, x, conv_input, indices, level, level_positions[level])
        return [x]

    def _compute_positions(self, feats: Tensor, indices: Mapping[str, Any]) -> list[Tensor | None]:
        """Return each level's rotary positions: the first three features, and then the mean of a voxel's children."""
        if not self._has_rotary_embedding:
            return [None] * len(self.enc)
        positions = feats[:, :3]
        level_positions: list[Tensor | None] = [positions]
        for level in range(1, len(self.enc)):
            children = indices[f"children_{level}"]
            sums = F.embedding(children + 1, F.pad(positions, (0, 0, 1, 0))).sum(0)
            positions = sums / (children >= 0).to(sums.dtype).sum(0)[:, None]
            level_positions.append(positions)
        return level_positions

    def _run_blocks(
        self,
        stage: nn.ModuleDict,
        x: Tensor,
        conv_input: Tensor,
        indices: Mapping[str, Any],
        level: int,
        positions: Tensor | None,
    ) -> Tensor:
        rows = indices[f"patches_{level}"]
        slots = indices[f"slots_{level}"]
        mask = indices.get(f"mask_{level}")
        cells = indices.get(f"cells_{level}")
        for index, block in enumerate(layer for layer in stage.values() if isinstance(layer, Block)):
            curve = index % rows.shape[0]
            patches = Patches(rows[curve], slots[curve], mask, cells, positions)
            x, conv_input = run_with_gradient_checkpointing(
                self._recompute, block, x, conv_input, indices[f"block_{level}"], patches
            )
        return x


def _compute_drop_rates(max_rate: float, block_count: int) -> list[float]:
    return [max_rate * index / max(block_count - 1, 1) for index in range(block_count)]


def _initialize_normally(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | SubmanifoldConv):
        nn.init.normal_(module.weight, std=INITIAL_DEVIATION)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


class PointTransformer(TaskModel):
    """A `Backbone` and a linear classifier. With `num_classes=0`, as for a pretrained encoder, it returns features."""

    def __init__(self, config: PointTransformerConfig, in_channels: int, num_classes: int) -> None:
        super().__init__()
        if config.family == "utonia" and in_channels < 3:
            raise UserError(
                f"model.variant={config.variant} reads positions from its first 3 input channels, but has "
                f"{in_channels}. Start data.features with the coordinates."
            )
        self.config = config
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.backbone = Backbone(config, in_channels)
        self.seg_head = nn.Linear(sum(self.backbone.out_channels), num_classes) if num_classes else None

    def forward(self, coords: Tensor, feats: Tensor, colors: Tensor | None = None) -> Tensor:
        """Classify voxels.

        Args:
            coords: Integer tensor of shape (N, 4), batch index first. Of equal rows, the first one counts.
            feats: Float tensor of shape (N, in_channels).
            colors: Unused. The task's other network takes them.

        Returns:
            Logits of shape (N, num_classes). Without a classifier, its input: the decoder's features, or else those
            of all encoder levels, finest first.
        """
        if not len(coords):
            return feats.new_empty(0, self.num_classes or sum(self.backbone.out_channels))
        return self.forward_static(**self.precompute_indices(coords, feats, colors))

    @disable_compilation
    def precompute_indices(self, coords: Tensor, feats: Tensor, colors: Tensor | None = None) -> dict[str, Any]:
        """Return `feats` and the result of `compute_indices`, with their varying axes marked as dynamic."""
        check_coords(coords, feats)
        if coords.shape[1] != 4 or feats.shape[1:] != (self.in_channels,):
            raise ValueError(
                f"Expected coords of shape (N, 4) and feats of shape (N, {self.in_channels}), "
                f"got {tuple(coords.shape)} and {tuple(feats.shape)}."
            )
        level_curves = None
        if self.training and self.config.shuffle_curves:
            curves = self.config.curves
            permutations = [torch.randperm(len(curves), device="cpu").tolist() for _ in self.backbone.enc]
            level_curves = [[curves[index] for index in permutation] for permutation in permutations]
        indices = compute_indices(self.config, coords, level_curves)
        for name, value in indices.items():
            if isinstance(value, KernelMap):
                channels = self.in_channels if name == "stem_0" else max(self.config.shape.encoder_channels)
                value.neighbors.precompute_indices(channels)
            else:
                indices[name] = mark_dynamic_axes(value, *get_dynamic_axes(name, value))
        return indices | {"feats": mark_dynamic_axes(feats, 0)}

    def forward_static(self, feats: Tensor, **indices: Any) -> Tensor:
        """Return the result of `forward`, given the result of `precompute_indices`."""
        outputs = self.backbone(feats.index_select(0, indices["first"]), indices)
        if self.seg_head is not None:
            # Classifying each level before it is upsampled avoids a tensor with the channels of all levels.
            weights = self.seg_head.weight.split_with_sizes(self.backbone.out_channels, 1)
            biases = [self.seg_head.bias] + [None] * (len(outputs) - 1)
            outputs = [F.linear(*arguments) for arguments in zip(outputs, weights, biases, strict=True)]
        output: Tensor = outputs.pop()
        while outputs:
            output = output.index_select(0, indices[f"parents_{len(outputs)}"])
            output = torch.cat([outputs.pop(), output], 1) if self.seg_head is None else outputs.pop() + output
        return output.index_select(0, indices["rows"])

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        """Return more voxels than a patch. For an even `seed` all levels have that many, so a trace generalizes."""
        generator = torch.Generator().manual_seed(seed)
        voxel_count = self.config.patch_size + (300 if seed % 2 else 100)
        extent = 24 if seed % 2 else 64 << len(self.backbone.enc)
        cells = torch.randint(extent, (voxel_count, 3), generator=generator)
        return {
            "coords": F.pad(cells, (1, 0)),
            "feats": torch.rand(voxel_count, self.in_channels, generator=generator) - 0.5,
        }

    def get_parameter_groups(self, config: Any) -> list[dict[str, Any]]:
        """Return one group for the layers outside the blocks, and one with `optimizer.block_scale` for the blocks."""
        parameters = dict(self.named_parameters())
        return [
            {"params": [parameter for name, parameter in parameters.items() if ".block" not in name]},
            {
                "params": [parameter for name, parameter in parameters.items() if ".block" in name],
                "lr_scale": config.block_scale,
            },
        ]

    def get_class_axes(self) -> dict[str, int | None]:
        return {} if self.seg_head is None else {"seg_head.weight": 0, "seg_head.bias": 0}
