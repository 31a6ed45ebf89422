"""ESR's predictor: a stream of events in, and the events of a higher-resolution sensor out."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError
from segwright.common.transfer import upload_tensor
from segwright.data.esr.config import DataConfig
from segwright.data.esr.counts import generate_events, round_counts, subtract_count_offset, to_smallest_dtype
from segwright.data.esr.preprocess import (
    EventArrayDecoder,
    EventWindow,
    WindowSplitter,
    check_sensor_size,
    count_events,
    create_window_spec,
    match_training_density,
)
from segwright.data.esr.streams.events import Events, Size, concatenate_events, create_empty_events
from segwright.evaluate.esr.config import OutputConfig
from segwright.evaluate.esr.fallback import blend_with_interpolation
from segwright.evaluate.esr.visualize import draw_count_image
from segwright.evaluate.predictor import LoadedModel, Predictor
from segwright.models.esr.base import resize_counts

# Limits on the steps of one model pass: their total number of output pixels, and their count
CPU_PIXELS_PER_PASS = 1 << 18
GPU_PIXELS_PER_PASS = 1 << 23
MAX_STEPS_PER_PASS = 64
MAX_OUTPUT_PIXELS = 1 << 24
EVENT_DTYPE = np.dtype([("x", np.int16), ("y", np.int16), ("t", np.int64), ("p", np.bool_)])


class WindowBatch(NamedTuple):
    """The input of one model pass."""

    windows: np.ndarray | Tensor  # consecutive count images (window_count, 2, height, width) on the model's grid
    is_contiguous: bool = True  # False: they do not follow the previous pass's windows, but keep its recurrent state
    output_size: Size | None = None  # the size of the targets, to which the outputs are resized
    step_indices: list[int] | None = None  # the steps of the pass whose outputs are needed; default: all


class StepOutputs(NamedTuple):
    """The output of one model pass."""

    counts: Tensor  # float32 (step_count, 2, H, W), on the device
    seconds: float  # the duration of the pass


class WindowPrediction(NamedTuple):
    """The result for one window of a stream."""

    input_events: Events
    counts: np.ndarray  # int32 (2, H, W): the rounded output
    events: Events


@dataclass(frozen=True, eq=False)
class EventPrediction:
    """Super-resolved events.

    Attributes:
        events: A structured array in time order: `x` and `y` (int16), `t` (int64 microseconds on the input's clock)
            and `p` (bool, True for brighter).
        sensor_size: Height and width of the output sensor.
        dropped_count: The number of input events of this call that were outside the input sensor.
    """

    events: np.ndarray
    sensor_size: Size
    dropped_count: int = 0

    def to_image(self) -> Image:
        """Return the event counts as an RGB image of `sensor_size`: green for brighter and red for darker."""
        events = Events(*(self.events[field] for field in Events._fields))
        return draw_count_image(count_events(events, self.sensor_size, self.sensor_size)[0])


def get_steps_per_pass(output_size: Size, device: torch.device) -> int:
    """Return how many consecutive steps one model pass computes."""
    pixel_limit = CPU_PIXELS_PER_PASS if device.type == "cpu" else GPU_PIXELS_PER_PASS
    return min(max(pixel_limit // (output_size[0] * output_size[1]), 1), MAX_STEPS_PER_PASS)


def move_counts_to_device(counts: np.ndarray, device: torch.device) -> Tensor:
    """Return float32 `counts` as a float32 tensor on `device`. They are copied to a GPU as bytes if they fit."""
    if device.type == "cpu":
        return torch.from_numpy(counts)
    return upload_tensor(torch.from_numpy(to_smallest_dtype(counts)), device).float()


class _Stream:
    """The predictor's state outside the model, for one stream of events."""

    def __init__(self, sensor_size: Size, output_size: Size, data_config: DataConfig, config: Any) -> None:
        self.sensor_size = sensor_size
        self.output_size = output_size
        self.decoder = EventArrayDecoder(sensor_size, config.stream)
        self.splitter = WindowSplitter(create_window_spec(data_config, sensor_size))
        self.rng = np.random.default_rng(config.output.seed)
        self.last_window: Events | None = None
        self.queued_inputs: list[Events] = []  # windows for the next model pass
        self.unfinished_windows: deque[EventWindow] = deque()  # windows whose output has not been computed


class EventPredictor(Predictor[WindowBatch, StepOutputs]):
    """Super-resolves one stream of events at a time. The result does not depend on the stream's division into chunks.

    Call `predict` for each chunk, and `flush` at the end of the stream.
    """

    def __init__(self, loaded: LoadedModel[Any, Any]) -> None:
        if loaded.config.data.window is None:  # a density has replaced the assumed window
            loaded = replace(loaded, metadata=loaded.metadata.remove_assumed_settings({"data.window"}))
        super().__init__(loaded)
        self.layout = loaded.config.model.step_layout
        scale = loaded.config.data.scale
        if self.model.fixed_scale not in (None, scale):
            raise UserError(
                f"{loaded.path}: these weights enlarge by {self.model.fixed_scale} only. Remove data.scale={scale}."
            )
        if loaded.config.data.fallback_density and not self.layout.has_coarse_input:
            architecture = loaded.config.model.architecture
            raise UserError(f"data.fallback_density does not apply to model.architecture={architecture}. Remove it.")
        self._pass_seconds = 0.0
        self._stream: _Stream | None = None
        self._previous_windows: Tensor | None = None
        self._state: object = None

    def predict(self, events: np.ndarray, sensor_size: Size) -> EventPrediction:  # type: ignore[override]
        """Add a chunk of the stream, and return the output events that are complete.

        Args:
            events: A structured array of any length with the fields `x`, `y`, `t` and `p`. Times are microseconds,
                unless `stream.time_unit` is set.
            sensor_size: The input sensor's height and width. It must not change before `flush` or `reset`.

        Returns:
            The next output events, possibly none. They lag behind the input, because a pass needs several windows.
        """
        is_new_stream = self._stream is None
        stream = self._get_stream(check_sensor_size(sensor_size))
        try:
            sorted_events, dropped_count = stream.decoder.decode(events)
        except UserError:
            if is_new_stream:
                self.reset()
            raise
        return _collect_events(self.iterate_windows(sorted_events, stream.sensor_size), stream, dropped_count)

    def flush(self) -> EventPrediction:
        """End the stream: return its remaining output events, and reset the predictor."""
        stream = self._stream
        if stream is None:
            return EventPrediction(np.zeros(0, EVENT_DTYPE), (0, 0))
        predictions = self.iterate_windows(stream.decoder.flush(), stream.sensor_size)
        return _collect_events(chain(predictions, self.iterate_final_windows()), stream, 0)

    def reset(self) -> None:
        """Discard the buffered events and the recurrent state, so that the next call starts a new stream."""
        self._stream = None
        self._previous_windows = None
        self._state = None

    def iterate_windows(self, events: Events, sensor_size: Size) -> Iterator[WindowPrediction]:
        """Like `predict`, for `events` that are validated and sorted. Yield each completed window's result."""
        stream = self._get_stream(sensor_size)
        for window in stream.splitter.push(events):
            yield from self._add_window(stream, window)

    def iterate_final_windows(self) -> Iterator[WindowPrediction]:
        """Like `flush`, after `iterate_windows`. The last window is repeated in place of its missing successors."""
        stream = self._stream
        if stream is not None:
            for window in stream.splitter.flush():
                yield from self._add_window(stream, window)
            if stream.last_window is not None:
                yield from self._queue_input(stream, stream.last_window, self.layout.future_count)
            if stream.queued_inputs:
                yield from self._process_queue(stream)
        self.reset()

    def check_stream_settings(self) -> None:
        """Raise UserError unless the settings define windows for a plain stream of events."""
        self._check_channel_count()
        mode = self.config.data.mode
        if mode == "frame":
            raise UserError("data.mode=frame needs frames, which a stream lacks. Set data.mode=events and data.window.")
        if mode == "time" and "data.window" not in self.loaded.overrides:
            raise UserError(
                f"{self.loaded.path}: its window is in the time unit of its training files. Set data.window in seconds."
            )

    def get_data_config(self, sensor_size: Size) -> DataConfig:
        """Return the `data.*` settings for a sensor. Unless the user set a window, it has the training density."""
        config: DataConfig = self.config.data
        return config if "data.window" in self.loaded.overrides else match_training_density(config, sensor_size)

    def get_output_size(self, sensor_size: Size) -> Size:
        """Return the height and width of the output sensor."""
        height, width = (self.config.data.scale * length for length in sensor_size)
        return height, width

    def describe_inference(self) -> dict[str, str]:
        """Return the entries of a result's protocol for the fallback, if there is one, and for the precision."""
        entries = {}
        if density := self.config.data.fallback_density:
            entries["fallback"] = f"bicubic in empty regions, and from {density:g} events per pixel"
        return entries | {"precision": self.describe_precision()}

    def preprocess(self, windows: Sequence[Events], sensor_size: Size) -> WindowBatch:
        """Return the count images of consecutive `windows` on the model's input grid."""
        image_size = self.layout.get_input_size(sensor_size, self.get_output_size(sensor_size))
        return WindowBatch(np.concatenate([count_events(events, sensor_size, image_size) for events in windows]))

    def run_model(self, batch: WindowBatch) -> Tensor:
        """Return the counts (step_count, 2, H, W) of the steps that `batch` completes, and keep the model's state."""
        self._check_channel_count()
        start_time = time.perf_counter()
        if isinstance(batch.windows, np.ndarray):
            windows = move_counts_to_device(batch.windows, self.device)
        else:
            windows = batch.windows.to(self.device).float()
        if self._previous_windows is not None and batch.is_contiguous:
            windows = torch.cat([self._previous_windows, windows])
        self._previous_windows = windows[max(len(windows) + 1 - self.layout.window_count, 0) :]
        if len(windows) < self.layout.window_count:
            return windows[:0]
        steps: slice | Tensor = slice(None)
        if batch.step_indices is not None:  # indexing with a list would upload it synchronously
            steps = upload_tensor(torch.tensor(batch.step_indices, dtype=torch.int64), self.device)
        with self.autocast():
            if self.model.has_independent_steps and batch.step_indices is not None:
                if not batch.step_indices:
                    return windows[:0]
                step_windows = [windows[index : index + self.layout.window_count] for index in batch.step_indices]
                inputs = torch.stack(step_windows) if len(step_windows) > 1 else step_windows[0][None]  # saves a copy
                counts = self.check_finite(self.model(inputs)[0].float())
            else:
                outputs, self._state = self.model(windows[None], self._state, every_step=True)
                counts = self.check_finite(outputs[0].float())[steps]
        if batch.output_size:
            counts = resize_counts(counts, batch.output_size)
        if fallback_density := self.config.data.fallback_density:
            current_windows = windows[self.layout.get_current_slice(len(windows))][steps]
            counts = blend_with_interpolation(counts, current_windows, fallback_density)
        self._pass_seconds = time.perf_counter() - start_time
        return counts

    def postprocess(self, output: Tensor, batch: WindowBatch) -> list[StepOutputs]:
        """Return the unrounded counts as one result: evaluation scores them, and `predict` converts them to events."""
        return [StepOutputs(output, self._pass_seconds)]

    def _check_channel_count(self) -> None:
        if (channel_count := self.config.model.channel_count) != 2:
            raise UserError(f"{self.loaded.path}: has model.inch={channel_count}; count images need 2.")

    def _get_stream(self, sensor_size: Size) -> _Stream:
        if self._stream is None:
            self.check_stream_settings()
            output_size = self.get_output_size(sensor_size)
            check_output_size(output_size, f"sensor_size={sensor_size}")
            self._stream = _Stream(sensor_size, output_size, self.get_data_config(sensor_size), self.config)
        if sensor_size != self._stream.sensor_size:
            raise UserError(
                f"sensor_size: expected {self._stream.sensor_size}, as for the earlier chunks, got {sensor_size}."
                " Call flush() or reset() before another stream."
            )
        return self._stream

    def _add_window(self, stream: _Stream, window: EventWindow) -> Iterator[WindowPrediction]:
        """The first window is repeated in place of its missing predecessors."""
        repeat_count = 1 + self.layout.past_count if stream.last_window is None else 1
        stream.last_window = window.events
        stream.unfinished_windows.append(window)
        yield from self._queue_input(stream, window.events, repeat_count)

    def _queue_input(self, stream: _Stream, events: Events, repeat_count: int) -> Iterator[WindowPrediction]:
        # Passes have a fixed length. Their length affects rounding, so it must not depend on the chunks.
        for _ in range(repeat_count):
            stream.queued_inputs.append(events)
            if len(stream.queued_inputs) == get_steps_per_pass(stream.output_size, self.device):
                yield from self._process_queue(stream)

    def _process_queue(self, stream: _Stream) -> Iterator[WindowPrediction]:
        batch = self.preprocess(stream.queued_inputs, stream.sensor_size)
        stream.queued_inputs = []
        previous_count = 0 if self._previous_windows is None else len(self._previous_windows)
        step_count = previous_count + len(batch.windows) + 1 - self.layout.window_count
        windows = [stream.unfinished_windows.popleft() for _ in range(step_count)]
        step_indices = [index for index, window in enumerate(windows) if window.is_output]
        try:
            (outputs,) = self.predict_batch(batch._replace(step_indices=step_indices))
            for index, counts in zip(step_indices, outputs.counts.contiguous().cpu().numpy(), strict=True):
                input_events = windows[index].events
                yield _convert_to_events(counts, input_events, self.config.data.scale, self.config.output, stream.rng)
        except UserError:
            self.reset()  # the stream has lost windows, and cannot continue
            raise


def check_output_size(output_size: Size, source: object) -> None:
    """Raise a UserError that starts with `source` if the output sensor is too large."""
    height, width = output_size
    if height * width > MAX_OUTPUT_PIXELS:
        raise UserError(
            f"{source}: the output would be {width}×{height}, and the limit is {MAX_OUTPUT_PIXELS:,} pixels."
        )
    if max(output_size) > np.iinfo(np.int16).max:
        raise UserError(f"{source}: the output would be {width}×{height}, and the limit is 32,767 pixels per axis.")


def _convert_to_events(
    counts: np.ndarray, input_events: Events, scale: int, config: OutputConfig, rng: np.random.Generator
) -> WindowPrediction:
    """Round `counts` (2, H, W), and generate events between the first and the last time of `input_events`."""
    if config.rounding == "random":
        max_totals = scale**2 * np.bincount(~input_events.p, minlength=2)
        counts = round_counts(subtract_count_offset(counts, max_totals), rng)
    else:
        counts = round_counts(counts, None)
    x, y, relative_times, polarities = generate_events(counts, rng if config.times == "random" else None).T
    duration = input_events.t[-1] - input_events.t[0]
    times = input_events.t[0] + np.rint(relative_times.astype(np.float64) * duration).astype(np.int64)
    return WindowPrediction(input_events, counts, Events(x.astype(np.int16), y.astype(np.int16), times, polarities > 0))


def _collect_events(predictions: Iterable[WindowPrediction], stream: _Stream, dropped_count: int) -> EventPrediction:
    events = concatenate_events([create_empty_events(), *(prediction.events for prediction in predictions)])
    records = np.empty(len(events.t), EVENT_DTYPE)
    for field, column in zip(Events._fields, events, strict=True):
        records[field] = column
    return EventPrediction(records, stream.output_size, dropped_count)
