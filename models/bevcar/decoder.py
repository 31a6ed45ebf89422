"""The convolutional networks on the BEV grid: a small U-Net, the decoder and the segmentation head."""

from torch import Tensor, nn

from segwright.models.bevcar.layers import create_conv, create_conv_norm_relu, resize_to_match
from segwright.models.bevcar.resnet import ResNet


class GridUNet(nn.Module):
    """A U-Net over three ResNet-18 stages. With `strided_stem`, as in Simple-BEV, it starts at half resolution."""

    def __init__(self, width: int, recompute: bool, *, strided_stem: bool = False) -> None:
        super().__init__()
        self.strided_stem = strided_stem
        stem = create_conv(width, width // 2, 7, stride=2) if strided_stem else create_conv(width, width // 2, 5)
        self.down = ResNet(stem, "resnet18", use_max_pool=False, recompute=recompute)
        self.up3 = create_conv(2 * width, width, 1)
        self.up2 = create_conv(width, width // 2, 1)
        self.up1 = create_conv(width // 2, width, 1)
        self.norm3 = nn.InstanceNorm2d(width)
        self.norm2 = nn.InstanceNorm2d(width // 2)
        self.norm1 = nn.InstanceNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        stage1, stage2, stage3 = self.down(x)
        # A 1×1 convolution commutes with upsampling, and is cheaper before it.
        stage2 = stage2 + self.norm3(resize_to_match(self.up3(stage3), stage2))
        stage1 = stage1 + self.norm2(resize_to_match(self.up2(stage2), stage1))
        residual = self.up1(stage1)
        if self.strided_stem:
            residual = resize_to_match(residual, x)
        output: Tensor = x + self.norm1(residual)
        return output


class DecoderBlock(nn.Module):
    """Two 3×3 convolutions with a 1×1 skip connection. `input_bias` applies to the two that read the input."""

    def __init__(self, width: int, *, input_bias: bool) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *create_conv_norm_relu(width, width, bias=input_bias),
            create_conv(width, width, 3, bias=True),
            nn.InstanceNorm2d(width),
        )
        self.skip = create_conv(width, width, 1, bias=input_bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.main(x) + self.skip(x)
        return output


def create_decoder(width: int) -> nn.Sequential:
    """Return three decoder blocks that keep the shape (B, width, Z, X)."""
    return nn.Sequential(
        DecoderBlock(width, input_bias=False),
        nn.ReLU(inplace=True),
        DecoderBlock(width, input_bias=True),
        nn.ReLU(inplace=True),
        DecoderBlock(width, input_bias=True),
    )


def create_segmentation_head(width: int, class_count: int) -> nn.Sequential:
    """Return the layers from a BEV map to logits. The classifier has index 6."""
    return nn.Sequential(
        *create_conv_norm_relu(width, width), *create_conv_norm_relu(width, width), nn.Conv2d(width, class_count, 1)
    )
