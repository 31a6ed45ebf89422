"""A mapper without trained weights: the per-frame labels of an image model vote for the class of each cell."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.smnet.config import LabelProjectorConfig
from segwright.models.smnet.decoding import Box, decode_tiles
from segwright.models.smnet.mapper import Mapper
from segwright.models.smnet.projection import HighestPoints

# Sine of the minimum angle between the optical axis and the vertical at which a frame has a top edge
_MIN_UP_COMPONENT = 0.3


class LabelProjector(Mapper):
    """Each frame gives a cell one vote: the label of the frame's highest pixel in it.

    Only the cell's top surface votes. A point more than `config.surface_tolerance` above the point that cast the first
    vote discards all votes, as when a table is seen after the floor under it. The logits are the vote counts.

    A cell's state is its vote count for each class, followed by the height key of its first vote. It is on the host.

    Args:
        config: The settings of the grid and of the vote.
        image_model: The network behind `label_image`. As a submodule, it makes the state dict identify the weights.
        label_image: Returns the (H, W) class indices of an (H, W, 3) uint8 RGB image.
        num_classes: Number of classes of the image model.
    """

    receptive_field_radius = 0

    def __init__(
        self,
        config: LabelProjectorConfig,
        image_model: nn.Module,
        label_image: Callable[[np.ndarray], np.ndarray],
        num_classes: int,
    ) -> None:
        super().__init__(config, None, in_channels=2, num_classes=num_classes, state_size=num_classes + 1)
        self.image_model = image_model
        self.height_tolerance = config.surface_tolerance
        self._label_image = label_image

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def accepts_frames(self) -> bool:
        return True

    def get_classifier(self) -> nn.Module:
        return self.image_model

    def encode_points(self, color: Tensor, depth: Tensor, pose: np.ndarray, points: HighestPoints) -> Tensor:
        """Return each point's label and height key. The image model sees the frame upright, whatever the mount."""
        turn_count = _count_upright_turns(pose)
        upright_labels = self._label_image(np.ascontiguousarray(np.rot90(color.numpy(), turn_count)))
        labels = torch.from_numpy(np.rot90(upright_labels, -turn_count).flatten())
        return torch.stack([labels[points.pixel_indices].float(), points.height_keys], 1)

    def update_memory(self, features: Tensor, state: Tensor | None) -> Tensor:
        labels, height_keys = features.unbind(1)
        next_state = features.new_zeros(len(features), self.state_size) if state is None else state.clone()
        is_new_surface = height_keys > next_state[:, -1] + self.height_tolerance
        next_state[is_new_surface] = 0
        next_state[is_new_surface, -1] = height_keys[is_new_surface]
        next_state[torch.arange(len(labels)), labels.long()] += 1
        return next_state

    def decode_states(self, states: Tensor) -> Tensor:
        return states[..., :-1].permute(2, 0, 1)

    def decode_region(self, states: Tensor, slots: Tensor, region: Box) -> Iterator[tuple[Box, Tensor]]:
        return decode_tiles(lambda window: self.decode_states(F.embedding(window, states)), slots, region, 0, 0)


def _count_upright_turns(pose: np.ndarray) -> int:
    """Return the counterclockwise quarter turns that bring the world's up axis closest to the top of the image."""
    up_x, up_y = pose[1, :2]
    if math.hypot(up_x, up_y) < _MIN_UP_COMPONENT:
        return 0
    return round(math.atan2(up_x, -up_y) / (math.pi / 2))
