"""The U-Net variants that `model.name` selects, under their names in the upstream code."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class UNetVariant:
    block_counts: tuple[int, ...]  # per stage; 8 stages downsample to stride 16, and 6 stages to stride 8
    channels: tuple[int, ...]  # per stage
    bottleneck: bool = False
    dimensions: int = 3
    tesseract: bool = False  # the blocks use full 3⁴ kernels instead of hybrid ones
    instance_norm: bool = False  # an instance norm precedes each batch norm
    hypercolumn: bool = False  # the classifier also receives the outputs of the two previous decoder stages

    @property
    def is_res16(self) -> bool:
        """Whether the variant downsamples to stride 16."""
        return len(self.block_counts) == 8

    @property
    def level_count(self) -> int:
        """The number of resolution levels, including the input's."""
        return 5 if self.is_res16 else 4


def _create_res16(
    block_counts: tuple[int, ...], decoder_channels: tuple[int, ...] = (256,) * 4, *, bottleneck: bool = False
) -> UNetVariant:
    return UNetVariant(block_counts, (32, 64, 128, 256, *decoder_channels), bottleneck)


_BLOCKS_14 = (1,) * 8
_BLOCKS_18 = (2,) * 8
_BLOCKS_34 = (2, 3, 4, 6, 2, 2, 2, 2)
_RES16 = {
    "14": _create_res16(_BLOCKS_14),
    "14A": _create_res16(_BLOCKS_14, (128, 128, 96, 96)),
    "14A2": _create_res16((1, 1, 1, 1, 2, 2, 2, 2), (128, 128, 96, 96)),
    "14B": _create_res16(_BLOCKS_14, (128, 128, 128, 128)),
    "14B2": _create_res16((1, 1, 1, 1, 2, 2, 2, 2), (128, 128, 128, 128)),
    "14B3": _create_res16((2, 2, 2, 2, 1, 1, 1, 1), (128, 128, 128, 128)),
    "14C": _create_res16(_BLOCKS_14, (192, 192, 128, 128)),
    "14D": _create_res16(_BLOCKS_14, (384, 384, 384, 384)),
    "18": _create_res16(_BLOCKS_18),
    "18A": _create_res16(_BLOCKS_18, (128, 128, 96, 96)),
    "18B": _create_res16(_BLOCKS_18, (128, 128, 128, 128)),
    "18D": _create_res16(_BLOCKS_18, (384, 384, 384, 384)),
    "34": _create_res16(_BLOCKS_34),
    "34A": _create_res16(_BLOCKS_34, (256, 128, 64, 64)),
    "34B": _create_res16(_BLOCKS_34, (256, 128, 64, 32)),
    "34C": _create_res16(_BLOCKS_34, (256, 128, 96, 96)),
    "50": _create_res16(_BLOCKS_34, bottleneck=True),
    "101": _create_res16((2, 3, 4, 23, 2, 2, 2, 2), bottleneck=True),
}
_RES16_4D_SUFFIXES = ("14", "14A", "18", "18A", "34", "50", "101")

_RES8_CHANNELS = (64, 128, 256, 512, 256, 128, 128)
_RES8_WIDE_CHANNELS = (64, 128, 256, 512, 512, 512, 512)
_RES8 = {
    "14": UNetVariant((1,) * 6, _RES8_CHANNELS),
    "18": UNetVariant((2,) * 6, _RES8_CHANNELS),
    "34": UNetVariant((3, 4, 6, 3, 2, 2), _RES8_CHANNELS),
    "50": UNetVariant((3, 4, 6, 3, 2, 2), _RES8_CHANNELS, bottleneck=True),
    "101": UNetVariant((3, 4, 23, 3, 2, 2), _RES8_CHANNELS, bottleneck=True),
}

VARIANTS = {
    **{f"Res16UNet{suffix}": variant for suffix, variant in _RES16.items()},
    **{f"STRes16UNet{suffix}": replace(_RES16[suffix], dimensions=4) for suffix in _RES16_4D_SUFFIXES},
    "STResTesseract16UNet18A": replace(_RES16["18A"], dimensions=4, tesseract=True),
    **{f"ResUNet{depth}": variant for depth, variant in _RES8.items()},
    **{f"ResUNet{depth}D": replace(_RES8[depth], channels=_RES8_WIDE_CHANNELS) for depth in ("14", "18", "34")},
    "ResUNet34E": replace(_RES8["34"], channels=(32, 64, 128, 256, 128, 64, 64)),
    "ResUNet34F": replace(_RES8["34"], channels=(32, 64, 128, 256, 128, 64, 32)),
    **{f"STResUNet{depth}": replace(variant, dimensions=4) for depth, variant in _RES8.items()},
    **{
        f"STResTesseractUNet{depth}": replace(variant, dimensions=4, tesseract=True) for depth, variant in _RES8.items()
    },
    "ResUNet18INBN": replace(_RES8["18"], instance_norm=True),
    "MinkUNetHyper14INBN": replace(_RES8["14"], instance_norm=True, hypercolumn=True),
}
