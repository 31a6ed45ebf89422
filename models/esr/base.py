"""The interface between the event models and the task's predictor, evaluation, export and training script."""

from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor

from segwright.common.step_layout import StepLayout
from segwright.models.spec import ModelConfig, TaskModel


def _check_odd(count: int) -> int:
    if count % 2 == 0:
        raise ValueError("must be odd")
    return count


CenteredWindowCount = Annotated[int, Field(ge=3, le=63), AfterValidator(_check_odd)]


class EventModelConfig(ModelConfig):
    """The `model.*` settings of an event model."""

    @property
    def step_layout(self) -> StepLayout:
        """What one step reads, which is known without building the model."""
        raise NotImplementedError

    @property
    def channel_count(self) -> int:
        """The number of input and output channels. Count images have one for each polarity."""
        return 2


class EventModel(TaskModel):
    """A recurrent network from consecutive count images to the high-resolution counts of one of them.

    Attributes:
        clips_outputs: Whether the model ends with a ReLU, which `forward` omits with `clipped=False`.
        fixed_scale: The only `data.scale` that the layers' shapes allow, or None.
        has_independent_steps: Whether steps share neither a state nor computation, so that any can be skipped.
    """

    clips_outputs = False
    has_independent_steps = False
    fixed_scale: int | None = None

    def forward(
        self, windows: Tensor, state: Any = None, *, every_step: bool = False, clipped: bool = True
    ) -> tuple[Tensor, Any]:
        """Run one step, or several consecutive steps.

        Args:
            windows: The count images of one step, of shape (B, window_count, 2, height, width).
            state: The state that the previous call returned, or None at the start of a stream.
            every_step: Accept more windows, and slide over them.
            clipped: Whether to apply the final ReLU, if the model has one.

        Returns:
            The counts (B, 2, H, W), or with `every_step` (B, step_count, 2, H, W); and the next state.
        """
        raise NotImplementedError

    def create_example_inputs(self, seed: int, size: tuple[int, int] = (37, 50)) -> dict[str, Tensor]:
        """Return random `windows` of `size` for one step."""
        raise NotImplementedError

    def get_state_shape(self, size: tuple[int, int]) -> tuple[int, ...] | None:
        """Return the shape of the state of `run_export_step` for one sample of `size`, or None if there is no state."""
        raise NotImplementedError

    def run_export_step(self, windows: Tensor, state: Tensor | None = None) -> list[Tensor]:
        """Run one step with the state as one tensor. Return the counts and, if there is one, the next state."""
        return list(self(windows, state))

    def init_quick_start(self, scale: int) -> None:
        """Change the initial weights so that the model starts as an interpolation, unless it already does."""


def check_window_shape(windows: Tensor, window_count: int, *, every_step: bool) -> None:
    """Raise ValueError unless `windows` has the `window_count` count images of a step, or more with `every_step`."""
    if windows.ndim != 5 or windows.shape[1] < window_count or (windows.shape[1] > window_count and not every_step):
        raise ValueError(
            f"windows: expected shape (B, {window_count}, 2, H, W), or more windows with every_step=True;"
            f" got {tuple(windows.shape)}."
        )


def resize_counts(counts: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return `counts` (..., 2, H, W) at `size`, resized bicubically if it differs.

    A level's size is rounded, so a target can be a few pixels larger or smaller than the scale times its input.
    """
    if counts.shape[-2:] == size:
        return counts
    resized = F.interpolate(counts.flatten(0, -4), size, mode="bicubic")
    return resized.reshape(*counts.shape[:-2], *size)
