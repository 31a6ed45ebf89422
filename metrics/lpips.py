"""LPIPS 0.1 with AlexNet (Zhang et al., 2018). Each channel of a count image is treated as a grayscale image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_IMAGE_LENGTH = 31
INPUT_SHIFT = -0.030, -0.088, -0.188
INPUT_SCALE = 0.458, 0.448, 0.450
# Index in torchvision's AlexNet → in_channels, out_channels, kernel_size, stride, padding
_CONV_ARGUMENTS = {
    0: (3, 64, 11, 4, 2),
    3: (64, 192, 5, 1, 2),
    6: (192, 384, 3, 1, 1),
    8: (384, 256, 3, 1, 1),
    10: (256, 256, 3, 1, 1),
}


class LPIPS(nn.Module):
    """The LPIPS network, with the state-dict keys of the two published weights files."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.ModuleDict(
            {str(index): nn.Conv2d(*arguments) for index, arguments in _CONV_ARGUMENTS.items()}
        )
        for index, arguments in enumerate(_CONV_ARGUMENTS.values()):
            channel_weights = nn.ModuleDict({"1": nn.Conv2d(arguments[1], 1, 1, bias=False)})
            self.add_module(f"lin{index}", nn.ModuleDict({"model": channel_weights}))

    def forward(self, predictions: Sequence[Tensor], target: Tensor) -> Tensor:
        """Compute the distance of several predictions from one target. Values are not clipped.

        Args:
            predictions: Tensors of shape (N, C, H, W).
            target: Tensor of the same shape.

        Returns:
            Distances of shape (len(predictions), N).
        """
        images = 2 * torch.cat([target, *predictions]).flatten(0, 1) - 1
        channels = [(images - shift) / scale for shift, scale in zip(INPUT_SHIFT, INPUT_SCALE, strict=True)]
        x = torch.stack(channels, -1).permute(0, 3, 1, 2)
        distances = torch.zeros((), device=x.device)
        for index, conv in enumerate(self.features.values()):
            if index in (1, 2):
                x = F.max_pool2d(x, 3, 2)
            x = conv(x).relu_()
            # (1 + len(predictions), N, C, h, w, feature_count)
            features = x.permute(0, 2, 3, 1).unflatten(0, (-1, *target.shape[:2]))
            normalized = features / (torch.linalg.vector_norm(features, dim=-1, keepdim=True) + 1e-10)
            weights = self.get_parameter(f"lin{index}.model.1.weight").flatten()
            distances = distances + ((normalized[1:] - normalized[:1]).square_() @ weights).mean((2, 3, 4))
        return distances
