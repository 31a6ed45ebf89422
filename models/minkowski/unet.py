"""The residual U-Net over sparse voxels of Choy et al. Module names are the upstream code's state-dict keys."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from segwright.common.torch_internals import disable_compilation, map_tensors, mark_dynamic_axes
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.crf import SKIP_PROBABILITY, MeanFieldCrf
from segwright.models.minkowski.indices import PrecomputedVoxels, compute_indices
from segwright.models.minkowski.layers import (
    NORM_MOMENTUM,
    NormFactory,
    ResidualBlock,
    SparseBatchNorm,
    SparseReLU,
    apply_conv_norm,
    concatenate_features,
    create_instance_batch_norm,
)
from segwright.models.ops.sparse import SparseConv, SparseConvTranspose, SparseTensor, cube
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.layers import check_coords
from segwright.models.ops.sparse.voxels import Voxels
from segwright.models.spec import TaskModel

LAST_ENCODER_STAGE = 4
HEAD_CHANNELS = 512  # of the hidden layer in the classifier of the stride-8 variants


class _StageNames(NamedTuple):
    """The attribute names of one stage's modules."""

    conv: str
    norm: str
    blocks: str


class MinkowskiUNet(TaskModel):
    def __init__(self, config: MinkowskiUNetConfig, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.config = config
        self.in_channels = in_channels
        self.num_classes = num_classes
        variant = config.variant
        offsets = config.kernel_offsets
        stride = config.downsample_stride
        self._variant = variant
        self._kernel_names = {offsets[name]: name for name in ("stem", "block", "lattice")}
        self._stage_channels = [round(channels * config.width) for channels in variant.channels]

        stem_stage = 0 if variant.is_res16 else 1  # stage 0 has no blocks
        self._encoder_stages = [_StageNames(f"conv{stem_stage}p1s1", f"bn{stem_stage}", f"block{stem_stage}")]
        stem = SparseConv(in_channels, self._stage_channels[0], offsets["stem"])
        out_channels = [self._add_stage(stem_stage, self._encoder_stages[0], stem)]
        for level, stage in enumerate(range(stem_stage + 1, LAST_ENCODER_STAGE + 1)):
            names = _StageNames(f"conv{stage}p{2**level}s2", f"bn{stage}", f"block{stage}")
            conv = SparseConv(out_channels[-1], out_channels[-1], offsets["downsample"], stride)
            out_channels.append(self._add_stage(stage, names, conv))
            self._encoder_stages.append(names)

        self._decoder_stages = []
        for index, skip_channels in enumerate(reversed(out_channels[:-1])):
            number = LAST_ENCODER_STAGE + index
            input_stride = 2 ** (variant.level_count - 1 - index)
            names = _StageNames(f"convtr{number}p{input_stride}s2", f"bntr{number}", f"block{number + 1}")
            conv = SparseConvTranspose(out_channels[-1], self._stage_channels[number], offsets["downsample"], stride)
            out_channels.append(self._add_stage(number + 1, names, conv, skip_channels))
            self._decoder_stages.append(names)

        self.final = self._create_classifier(sum(out_channels[-3:]) if variant.hypercolumn else out_channels[-1])
        self.filter = MeanFieldCrf(config, num_classes) if config.crf else None

    def forward(self, coords: Tensor, feats: Tensor, colors: Tensor | None = None) -> Tensor:
        """Classify voxels.

        Args:
            coords: Integer tensor of shape (N, 1 + D), batch index first. Of equal rows, the first one counts.
            feats: Float tensor of shape (N, in_channels).
            colors: Values from 0 to 255 of shape (N, 3), used only by the CRF. The default is derived from the first
                three features.

        Returns:
            Logits of shape (N, num_classes).
        """
        return self.forward_static(**self.precompute_indices(coords, feats, colors))

    @disable_compilation
    def precompute_indices(self, coords: Tensor, feats: Tensor, colors: Tensor | None = None) -> dict[str, Any]:
        """Return `feats` and the result of `compute_indices`, with their voxel axes marked as dynamic."""
        check_coords(coords, feats)
        if coords.shape[1] != 1 + self._variant.dimensions:
            raise ValueError(
                f"Expected {self._variant.dimensions} axes after the batch index, got {coords.shape[1] - 1}."
            )
        if self.filter is None or (self.filter.training and torch.rand(()) < SKIP_PROBABILITY):
            colors = None
        elif colors is None:
            colors = torch.round((feats[:, :3] + 0.5) * 255, decimals=3)
        indices = {"feats": feats} | compute_indices(self.config, coords, colors)
        for name, value in indices.items():
            if isinstance(value, KernelMap):
                max_channels = self.in_channels if name == "stem_0" else max(self._stage_channels) + self.num_classes
                for neighbors in dict.fromkeys([value.neighbors, value.inverse]):
                    neighbors.precompute_indices(max_channels)
            else:
                indices[name] = map_tensors(lambda rows: mark_dynamic_axes(rows, 0), value)
        return indices

    def forward_static(self, feats: Tensor, **indices: Any) -> Tensor:
        """Return the logits of `forward`, given the result of `precompute_indices`."""
        dimensions = self._variant.dimensions
        voxels = cast(Voxels, PrecomputedVoxels(indices, self._kernel_names, (1,) * dimensions))
        x = SparseTensor(feats.index_select(0, indices["first"]), voxels)
        logits = self.compute_voxel_logits(x).index_select(0, indices["rows"])
        if self.filter is None:
            return logits
        if "lattice_0" not in indices:
            return logits + 0 * self.filter.conv.kernel.sum()  # DDP needs a gradient for every parameter on every rank
        lattice = PrecomputedVoxels(indices, self._kernel_names, (1,) * (dimensions + 3))
        refined_logits: Tensor = self.filter(logits, lattice, indices["lattice_rows"])
        return refined_logits

    def compute_voxel_logits(self, x: SparseTensor) -> Tensor:
        """Return the logits (voxel_count, num_classes) of the U-Net without the CRF, in the order of `x`."""
        skip_features = []
        for names in self._encoder_stages:
            x = self.get_submodule(names.blocks)(self._apply_conv_norm_relu(names, x))
            skip_features.append(x.features)
        skip_features.pop()
        hypercolumn_features: list[Tensor] = []  # the outputs of earlier decoder stages, upsampled to the level of x
        for index, names in enumerate(self._decoder_stages):
            if self._variant.hypercolumn and index > 0:
                parent_indices = x.voxels.parents
                hypercolumn_features = [
                    features.index_select(0, parent_indices) for features in (x.features, *hypercolumn_features)
                ]
            x = self._apply_conv_norm_relu(names, x)
            x = self.get_submodule(names.blocks)(concatenate_features(x, skip_features.pop()))
        if hypercolumn_features:
            x = concatenate_features(x, *hypercolumn_features)
        logits: Tensor = self.final(x).features
        return logits

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        """Return a thin slab of voxels, some of them twice. The voxel count depends on `seed`."""
        generator = torch.Generator().manual_seed(seed)
        voxel_count, extent = (1700, 37) if seed % 2 else (3000, 70)
        axis_sizes = (1, extent, extent, 3, 2)[: 1 + self.config.variant.dimensions]
        return {
            "coords": torch.stack([torch.randint(size, (voxel_count,), generator=generator) for size in axis_sizes], 1),
            "feats": torch.rand(voxel_count, self.in_channels, generator=generator) - 0.5,
            "colors": torch.randint(20, (voxel_count, 3), generator=generator).float(),
        }

    def get_parameter_groups(self, config: Any) -> list[dict[str, Any]]:
        """Return one group for the U-Net, and one with `optimizer.crf_scale` for the CRF."""
        unet_parameters = [parameter for name, parameter in self.named_parameters() if not name.startswith("filter.")]
        groups: list[dict[str, Any]] = [{"params": unet_parameters}]
        if self.filter is not None:
            groups.append({"params": list(self.filter.parameters()), "lr_scale": config.crf_scale})
        return groups

    def get_class_axes(self) -> dict[str, int | None]:
        classifier = "final" if self.config.variant.is_res16 else "final.3"
        class_axes: dict[str, int | None] = {f"{classifier}.kernel": -1, f"{classifier}.bias": -1}
        if self.filter is not None:
            class_axes["filter.conv.kernel"] = None
        return class_axes

    def _add_stage(self, stage: int, names: _StageNames, conv: SparseConv, skip_channels: int = 0) -> int:
        """Register `conv`, its norm and the residual blocks of `stage`. Return the stage's output channel count."""
        variant = self.config.variant
        create_norm: NormFactory = create_instance_batch_norm if variant.instance_norm else SparseBatchNorm
        conv_channels = conv.kernel.shape[-1]
        self.add_module(names.conv, conv)
        self.add_module(names.norm, create_norm(conv_channels, NORM_MOMENTUM))
        channels = conv_channels + skip_channels
        block_count = variant.block_counts[stage - 1] if 1 <= stage <= len(variant.block_counts) else 0
        offsets = self.config.kernel_offsets["block"]
        blocks = nn.Sequential()
        for _ in range(block_count):
            block = ResidualBlock(channels, self._stage_channels[stage - 1], offsets, create_norm, variant.bottleneck)
            blocks.append(block)
            channels = block.out_channels
        self.add_module(names.blocks, blocks)
        return channels

    def _create_classifier(self, in_channels: int) -> nn.Module:
        offsets = cube(*[1] * self.config.variant.dimensions)
        # The stride-8 variants discard this layer. It still draws from the generator, as in earlier releases.
        linear_classifier = SparseConv(in_channels, self.num_classes, offsets, bias=True)
        if self.config.variant.is_res16:
            return linear_classifier
        hidden_channels = round(HEAD_CHANNELS * self.config.width)
        output_conv = SparseConv(hidden_channels, self.num_classes, offsets, bias=True)
        hidden_conv = SparseConv(in_channels, hidden_channels, offsets)
        return nn.Sequential(hidden_conv, SparseBatchNorm(hidden_channels, NORM_MOMENTUM), SparseReLU(), output_conv)

    def _apply_conv_norm_relu(self, names: _StageNames, x: SparseTensor) -> SparseTensor:
        return apply_conv_norm(self.get_submodule(names.conv), self.get_submodule(names.norm), x)
