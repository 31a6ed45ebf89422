"""`segwright predict esr`: write each recording's super-resolved events, and an animation of input and output."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Quantize

from segwright.common.errors import UserError
from segwright.common.io import atomic_write
from segwright.common.logging import log
from segwright.common.output_directory import Staging
from segwright.common.progress import LINE_INTERVAL_SECONDS
from segwright.data.esr.counts import TooManyEventsError
from segwright.data.esr.preprocess import count_events
from segwright.data.esr.splits import list_recordings, read_list_entries
from segwright.data.esr.streams import (
    READABLE_SUFFIXES,
    Events,
    Recording,
    check_writable,
    open_recording,
    write_recording,
)
from segwright.data.esr.streams.events import Size
from segwright.data.esr.streams.text import is_text_recording
from segwright.evaluate.batch_predict import BatchPredictionRunner, PredictionJob
from segwright.evaluate.esr.predictor import EventPredictor, WindowPrediction, check_output_size
from segwright.evaluate.esr.visualize import draw_panels

SUBDIRECTORIES = ("events", "animations")
LIST_SUFFIXES = (".txt", ".csv", ".tsv")
MAX_ANIMATION_FRAMES = 64
FRAME_MILLISECONDS = 120
ANIMATION_PANEL_LENGTH = 480


class StreamStatistics(NamedTuple):
    """The amount of work for one recording."""

    input_count: int  # events
    output_count: int
    duration: float  # seconds from the first to the last input event
    processing_seconds: float  # wall time for reading, the model and writing

    def format_speed(self) -> str:
        """Return a line with the real-time factor: the processing time divided by the recording's duration."""
        line = f"{self.duration:.3g} s of recording took {self.processing_seconds:,.2f} s"
        return f"{line}: real-time factor {self.processing_seconds / self.duration:,.2f}" if self.duration else line


def write_predictions(predictor: EventPredictor, inputs: Sequence[Path], runner: BatchPredictionRunner) -> None:
    """Super-resolve the recordings in `inputs`: recordings, directories and list files."""
    predictor.check_stream_settings()
    config = predictor.config
    suffix = f".{config.output.format}"
    relative_paths = runner.find_inputs(_expand_list_files(inputs), list_recordings, SUBDIRECTORIES)
    stem_counts = Counter(path.with_suffix("") for path in relative_paths.values())
    event_directory, animation_directory = (runner.output_directory / name for name in SUBDIRECTORIES)
    names = []
    jobs = []
    for path, relative_path in relative_paths.items():
        stem = relative_path.with_suffix("")
        name = stem if stem_counts[stem] == 1 else relative_path
        names.append(name)
        jobs.append(PredictionJob([path], [event_directory / f"{name}{suffix}", animation_directory / f"{name}.gif"]))

    def run_job(index: int, staging: Staging) -> str:
        recording = open_recording(jobs[index].inputs[0], config.stream)
        output_size = predictor.get_output_size(recording.size)
        check_output_size(output_size, recording.path)
        check_writable(suffix, output_size)
        event_path, animation_path = map(staging.get_path, jobs[index].outputs)
        statistics = super_resolve_recording(predictor, recording, event_path, animation_path)
        data_config = predictor.get_data_config(recording.size)
        window, _ = data_config.compute_window_and_hop(recording.size)
        window_text = f"up to {window:g}" if data_config.get_max_hop_density() else f"{window:g}"
        unit = "s" if config.data.mode == "time" else "events"
        summary = (
            f"{names[index]}: {statistics.input_count:,} events of {recording.size[1]}×{recording.size[0]} became"
            f" {statistics.output_count:,} of {output_size[1]}×{output_size[0]}, in windows of {window_text} {unit}"
        )
        return "\n  ".join([summary, statistics.format_speed(), *recording.get_notes()])

    runner.initialize_output(SUBDIRECTORIES)
    runner.run_jobs(jobs, run_job)
    runner.finish("recordings", [event_directory, animation_directory])


def _expand_list_files(inputs: Sequence[Path]) -> list[Path]:
    """Replace each list file by its entries. Any other text file is kept, so that the reader reports its errors."""
    paths = []
    for path in inputs:
        entries = []
        with suppress(UserError):
            if path.suffix.lower() in LIST_SUFFIXES and path.is_file() and not is_text_recording(path):
                entries = read_list_entries(path)
        is_list = any(entry.suffix.lower() in READABLE_SUFFIXES for entry in entries)
        paths += entries if is_list else [path]
    return paths


def super_resolve_recording(
    predictor: EventPredictor, recording: Recording, event_path: Path, animation_path: Path
) -> StreamStatistics:
    """Write the output events and the animation in constant memory, and return the counts and the timing."""
    start_time = time.perf_counter()
    output_size = predictor.get_output_size(recording.size)
    animation = _Animation(recording.size, output_size)
    input_count = 0
    first_event_time = 0
    last_event_time = 0

    def generate_chunks() -> Iterator[Events]:
        nonlocal input_count, first_event_time, last_event_time
        last_log_time = time.monotonic()
        for prediction in _iterate_predictions(predictor, recording):
            if not input_count:
                first_event_time = int(prediction.input_events.t[0])
            last_event_time = int(prediction.input_events.t[-1])
            input_count += len(prediction.input_events.t)
            yield prediction.events
            animation.add_window(prediction)
            if time.monotonic() - last_log_time > LINE_INTERVAL_SECONDS:
                log.info(f"{recording.path.name}: {input_count:,} events so far")
                last_log_time = time.monotonic()

    output_count = write_recording(event_path, output_size, generate_chunks())
    animation.write_gif(animation_path)
    duration = (last_event_time - first_event_time) / 1e6
    return StreamStatistics(input_count, output_count, duration, time.perf_counter() - start_time)


def _iterate_predictions(predictor: EventPredictor, recording: Recording) -> Iterator[WindowPrediction]:
    predictor.reset()
    try:
        for events in recording.iterate_chunks():
            yield from predictor.iterate_windows(events, recording.size)
        yield from predictor.iterate_final_windows()
    except TooManyEventsError as error:
        raise UserError(f"{recording.path}: {error}") from None


class _Animation:
    """Evenly spaced windows of a stream of unknown length. The interval doubles whenever there are too many."""

    def __init__(self, input_size: Size, output_size: Size) -> None:
        self._input_size = input_size
        self._output_size = output_size
        self._frames: list[Image] = []
        self._interval = 1
        self._window_count = 0

    def add_window(self, prediction: WindowPrediction) -> None:
        if self._window_count % self._interval == 0:
            self._frames.append(self._draw_frame(prediction))
        self._window_count += 1
        if len(self._frames) > MAX_ANIMATION_FRAMES:
            self._interval *= 2
            self._frames = self._frames[::2]

    def write_gif(self, path: Path) -> None:
        if self._frames:
            first_frame, *other_frames = self._frames
            with atomic_write(path) as temporary_path:
                first_frame.save(
                    temporary_path, save_all=True, append_images=other_frames, duration=FRAME_MILLISECONDS, loop=0
                )

    def _draw_frame(self, prediction: WindowPrediction) -> Image:
        input_counts = count_events(prediction.input_events, self._input_size, self._input_size)[0]
        panels = {
            f"before, {self._input_size[1]} by {self._input_size[0]}": input_counts,
            f"after, {self._output_size[1]} by {self._output_size[0]}": prediction.counts.astype(np.float32),
        }
        # `save` would quantize with the slow median cut.
        return draw_panels(panels, ANIMATION_PANEL_LENGTH).quantize(method=Quantize.FASTOCTREE)
