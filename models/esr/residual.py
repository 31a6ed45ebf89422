"""A small network that corrects an interpolation of its input. It is the model of the recipe `finetune`.

Its errors on unfamiliar scenes are limited by construction. It starts as the interpolation alone. It predicts bounded
weights of local averages of the input, not counts, so its output grows in proportion to a dense input and is zero far
from any event. Its features are ratios of counts, which stay in a fixed range at any density.
"""

from collections.abc import Iterable
from itertools import product
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from segwright.common.step_layout import StepLayout
from segwright.models.esr.base import CenteredWindowCount, EventModel, EventModelConfig, check_window_shape
from segwright.models.ops.memory import is_cpu_inference

POLARITY_COUNT = 2
DENSITY_FEATURE_COUNT = 5  # the input channels besides the windows
BLOCK_DILATIONS = (2, 1)
RECEPTIVE_RADIUS = 1 + sum(BLOCK_DILATIONS)  # of the convolutions, in input pixels; the interpolation's is smaller
TILE_LENGTH = 96  # input pixels


class ResidualConfig(EventModelConfig):
    """The `model.*` settings of the architecture "residual"."""

    architecture: Literal["residual"] = "residual"
    """A small network that corrects an interpolation of its input."""
    basech: Annotated[int, Field(ge=1, le=128)] = 16
    """The channels of each layer."""
    num_frame: CenteredWindowCount = 3
    """The windows that one step reads. It must be odd."""

    @property
    def step_layout(self) -> StepLayout:
        return StepLayout(past_count=self.num_frame // 2, future_count=self.num_frame // 2, needs_aligned_crops=True)


class _Averages(NamedTuple):
    """Estimates of one polarity's counts on the input grid, each (N, 1, h, w), from the sharpest to the smoothest."""

    current: Tensor  # the window that is super-resolved
    adjacent: Tensor  # the mean of the windows before and after it
    near: Tensor  # the mean of those two, over 3×3 pixels
    medium: Tensor  # over 7×7 pixels
    wide: Tensor  # over 19×19 pixels


class ResidualNetwork(EventModel):
    """Takes and returns what `ESR` does, but has no state. Both polarities share its layers, on the input grid."""

    clips_outputs = True
    has_independent_steps = True

    def __init__(self, config: ResidualConfig, scale: int) -> None:
        super().__init__()
        self.config = config
        self.scale = scale
        self.fixed_scale = scale
        channels = config.basech
        self.head = nn.Conv2d(config.num_frame + DENSITY_FEATURE_COUNT, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=step, dilation=step) for step in BLOCK_DILATIONS
        )
        self.tail = nn.Conv2d(channels, len(_Averages._fields) * scale**2, 1)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, windows: Tensor, state: None = None, *, every_step: bool = False, clipped: bool = True
    ) -> tuple[Tensor, None]:
        """See `EventModel.forward`. `windows` are counted on the output grid."""
        frame_count = self.config.num_frame
        check_window_shape(windows, frame_count, every_step=every_step)
        batch_size, window_count, _, height, width = windows.shape
        step_count = window_count - frame_count + 1
        counts = _move_to_input_grid(windows.flatten(0, 1).to(self.tail.weight.dtype), self.scale)
        counts = torch.unflatten(counts, 0, (batch_size, window_count))
        frames = torch.stack([counts[:, index : index + step_count] for index in range(frame_count)], 3).flatten(0, 2)

        averages = _compute_averages(frames)
        if is_cpu_inference(frames) and (height, width) == tuple(self.scale * length for length in frames.shape[2:]):
            output = self._compute_tiled_output(frames, averages)
        else:
            output = self._compute_output(frames, averages, (height, width))
        output = output.reshape(batch_size, step_count, POLARITY_COUNT, height, width)
        output = output if every_step else output[:, 0]
        return output.relu() if clipped else output, None

    def create_example_inputs(self, seed: int, size: tuple[int, int] = (37, 50)) -> dict[str, Tensor]:
        """Return Poisson counts for one step on an output grid of `size`."""
        rates = torch.full((1, self.config.num_frame, POLARITY_COUNT, *size), 0.5 / self.scale**2)
        return {"windows": torch.poisson(rates, torch.Generator().manual_seed(seed))}

    def get_state_shape(self, size: tuple[int, int]) -> None:
        return None

    def run_export_step(self, windows: Tensor, state: Tensor | None = None) -> list[Tensor]:
        return [self(windows)[0]]

    def get_optimized_modules(self) -> Iterable[nn.Module]:
        """Return none: the layers are too narrow to gain from the CPU forms."""
        return []

    def _compute_output(self, frames: Tensor, averages: _Averages, size: tuple[int, int]) -> Tensor:
        """Return the corrected interpolation, of shape (N, 1, *size)."""
        correction = F.pixel_shuffle(self._compute_correction(frames, averages), self.scale)
        if torch.compiler.is_exporting() or correction.shape[2:] != size:  # a level's size is rounded
            correction = F.interpolate(correction, size, mode="bilinear")
        return F.interpolate(_suppress_isolated_events(averages, self.scale), size, mode="bicubic") + correction

    def _compute_correction(self, frames: Tensor, averages: _Averages) -> Tensor:
        """Return the correction of each input pixel's sub-pixels, of shape (N, scale², h, w)."""
        x = self.head(_compute_features(frames, averages)).relu()
        for block in self.blocks:
            x = x + block(x).relu()
        weights = self.tail(x).tanh().contiguous().chunk(len(averages), 1)
        correction: Tensor = weights[0] * averages[0]
        for weight, average in zip(weights[1:], averages[1:], strict=True):
            correction = correction + weight * average
        return correction

    def _compute_tiled_output(self, frames: Tensor, averages: _Averages) -> Tensor:
        """Return `_compute_output` from tiles that fit a CPU's cache. It is zero where the widest average is."""
        image_count, _, height, width = frames.shape
        output = frames.new_zeros(image_count, 1, self.scale * height, self.scale * width)
        is_active = averages.wide.amax((0, 1)) > 0
        for top, left in product(range(0, height, TILE_LENGTH), range(0, width, TILE_LENGTH)):
            tile = is_active[top : top + TILE_LENGTH, left : left + TILE_LENGTH]
            if not tile.any():
                continue
            rows, padded_rows, inner_rows = _find_active_range(tile.any(1), top, self.scale)
            columns, padded_columns, inner_columns = _find_active_range(tile.any(0), left, self.scale)
            tile_frames, *tile_averages = (images[..., padded_rows, padded_columns] for images in (frames, *averages))
            tile_size = self.scale * tile_frames.shape[2], self.scale * tile_frames.shape[3]
            tile_output = self._compute_output(tile_frames, _Averages(*tile_averages), tile_size)
            output[..., rows, columns] = tile_output[..., inner_rows, inner_columns]
        return output


def _find_active_range(is_active: Tensor, offset: int, scale: int) -> tuple[slice, slice, slice]:
    """Return the range of the true values of the vector `is_active`, which starts at the image index `offset`.

    Returns:
        The range on the output grid, which is `scale` times finer; the range on the input grid, padded by
        `RECEPTIVE_RADIUS`; and the range within the output of the padded one.
    """
    indices = is_active.nonzero()
    start = offset + int(indices[0])
    stop = offset + int(indices[-1]) + 1
    padded_start = max(start - RECEPTIVE_RADIUS, 0)
    inner_range = slice(scale * (start - padded_start), scale * (stop - padded_start))
    return slice(scale * start, scale * stop), slice(padded_start, stop + RECEPTIVE_RADIUS), inner_range


def _move_to_input_grid(counts: Tensor, scale: int) -> Tensor:
    """Return counts (N, 2, H, W) of the output grid on the input grid, whose size is rounded half to even.

    The events of input pixel i are within `scale` / 2 of the output pixel `scale` * i. They are off by up to that much
    if the output size is no multiple of `scale`, and through the float32 rounding of `compute_cell_indices`.
    """
    if scale == 1:
        return counts
    margin = scale // 2
    height, width = ((length + margin - 1 + length // scale % 2) // scale for length in counts.shape[2:])
    if is_cpu_inference(counts):
        return _sum_blocks(_sum_blocks(counts, 2, height, scale), 3, width, scale)
    sums = F.avg_pool2d(F.pad(counts, (margin, scale, margin, scale)), scale) * scale**2
    return sums.narrow(2, 0, height).narrow(3, 0, width)


def _sum_blocks(counts: Tensor, axis: int, block_count: int, scale: int) -> Tensor:
    """Pool one axis as `_move_to_input_grid` does, without a padded copy of `counts`."""
    sums = counts.new_zeros(*counts.shape[:axis], block_count, *counts.shape[axis + 1 :])
    for offset in range(-(scale // 2), scale - scale // 2):
        first_block = 1 if offset < 0 else 0
        addends = counts.movedim(axis, 0)[scale * first_block + offset :: scale][: block_count - first_block]
        sums.movedim(axis, 0)[first_block : first_block + len(addends)].add_(addends)
    return sums


def _compute_averages(frames: Tensor) -> _Averages:
    """Return the averages for the center of `frames`, which has shape (N, num_frame, h, w)."""
    center = frames.shape[1] // 2
    previous, current, following = frames[:, center - 1 : center + 2].split(1, 1)
    adjacent = (previous + following) / 2
    near = _filter_separably((current + adjacent) / 2, (1, 2, 1))
    medium = _filter_separably(near, (1,) * 5)
    return _Averages(current, adjacent, near, medium, _filter_separably(medium, (1,) * 13))


def _filter_separably(images: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Return the weighted mean of `images` (N, 1, h, w) with `taps` along each axis, repeating the border pixels."""
    height, width = images.shape[2:]
    filtered = F.pad(images, [len(taps) // 2] * 4, mode="replicate")
    for axis, length in ((2, height), (3, width)):
        total = taps[0] * filtered.narrow(axis, 0, length)
        for offset, tap in enumerate(taps[1:], 1):
            total.add_(filtered.narrow(axis, offset, length), alpha=tap)
        filtered = total / sum(taps)
    return filtered


def _compute_features(frames: Tensor, averages: _Averages) -> Tensor:
    """Return bounded ratios of counts (N, C, h, w). Consecutive rows of `frames` are the polarities of one step."""
    amplitude = 1 + 2 * averages.near
    densities = torch.cat([averages.near, averages.medium, averages.wide], 1)
    opposite = torch.unflatten(averages.near, 0, (-1, POLARITY_COUNT)).flip(1).flatten(0, 1)
    features = [
        frames / torch.maximum(amplitude, frames / 4),  # only the outer ones of more than three frames reach this limit
        (densities / (amplitude + averages.medium + averages.wide)).sqrt(),
        opposite / (amplitude + opposite),
        1 / amplitude - 1,
    ]
    return torch.cat(features, 1).contiguous(memory_format=torch.channels_last)


def _suppress_isolated_events(averages: _Averages, scale: int) -> Tensor:
    """Return the counts to interpolate, (N, 1, h, w).

    An input event stands for `scale`² output events, but a single one in an empty region shows only that the last of
    them fell into this window. Such a count moves towards the local mean; repeated events and dense regions stay.
    """
    if scale == 1:
        return averages.current
    isolation = 1 / (1 + 32 / scale**2 * averages.medium + 20 * (averages.current - 1).relu())
    local_mean = (averages.adjacent + averages.medium) * (0.8 / scale**2)
    return torch.lerp(averages.current, local_mean, isolation)
