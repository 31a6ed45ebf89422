"""Write a run's values and images to metrics.jsonl, TensorBoard and other trackers."""

import json
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from PIL.Image import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from segwright.common.errors import UserError, format_suggestion, wrap_write_errors
from segwright.common.io import write_text
from segwright.train.engine.config import RunConfig


class MetricLogger:
    """Only the main rank has an instance. It drops the rows that are newer than the resumed checkpoint.

    Args:
        run_directory: Where to write.
        config: The run's settings.
        step: The number of finished steps.
        logged_bytes: The size of metrics.jsonl at that step.
    """

    def __init__(self, run_directory: Path, config: RunConfig, step: int, logged_bytes: int) -> None:
        self._trackers = [_start_tracker(name, run_directory, config) for name in config.train.trackers]
        self._metrics_path = run_directory / "metrics.jsonl"
        with wrap_write_errors(self._metrics_path):
            self._metrics_file = self._metrics_path.open("ab", buffering=0)
            self._metrics_file.truncate(min(logged_bytes, self._metrics_file.tell()))
            (run_directory / "tensorboard").mkdir(exist_ok=True)
            # `SummaryWriter` queues events for a thread, so a kill would lose some that were "flushed".
            # The file's name has a timestamp in seconds, so without a suffix a quick restart would overwrite it.
            self._event_writer = EventsWriter(str(run_directory / "tensorboard" / "events"), f".{time.time_ns()}")
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))  # TensorBoard drops later steps

    def write_row(self, step: int, values: Mapping[str, float]) -> None:
        """Append `values` to metrics.jsonl, and send them to TensorBoard and every tracker."""
        with wrap_write_errors(self._metrics_path):
            self._metrics_file.write(json.dumps({"step": step, **values}).encode() + b"\n")
        for name, value in values.items():
            self._write_event(step, summary=summary.scalar(name, value))
        for tracker in self._trackers:
            tracker.log(dict(values), step=step)

    def write_image(self, step: int, name: str, image: Image) -> None:
        """Send an RGB image to TensorBoard."""
        self._write_event(step, summary=summary.image(name, np.asarray(image), dataformats="HWC"))

    def sync_to_disk(self) -> int:
        """Flush metrics.jsonl to the disk, and return its size in bytes."""
        with wrap_write_errors(self._metrics_path):
            os.fsync(self._metrics_file.fileno())
        return os.fstat(self._metrics_file.fileno()).st_size

    def close(self) -> None:
        """Close the files, and finish every tracker."""
        self._metrics_file.close()
        self._event_writer.close()
        for tracker in self._trackers:
            tracker.finish()

    def _write_event(self, step: int, **fields: Any) -> None:
        with wrap_write_errors(self._metrics_path.with_name("tensorboard")):
            self._event_writer.write_event(Event(step=step, wall_time=time.time(), **fields))
            self._event_writer.flush()


def check_trackers(config: RunConfig) -> None:
    """Raise `UserError` for a name in `train.trackers` that is not available. Accelerate would silently skip it."""
    for name in config.train.trackers:
        if name == "tensorboard":
            raise UserError("train.trackers: TensorBoard is always on. Remove it from this setting.")
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"train.trackers: there is no {name}. {format_suggestion(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"train.trackers: {name} is not installed. Run `pip install {name}`.")


def _start_tracker(name: str, run_directory: Path, config: RunConfig) -> Any:
    """Start one of Accelerate's trackers under an id that is stored in the run directory."""
    id_path = run_directory / "run_id"
    if not id_path.exists():
        write_text(id_path, uuid.uuid4().hex)
    run_id = id_path.read_text(encoding="utf-8").strip()
    arguments = {
        key: value.replace("{run_id}", run_id) if isinstance(value, str) else value
        for key, value in (config.train.trackers[name] or {}).items()
    }
    if name == "wandb":
        defaults = {"id": run_id, "resume": "allow", "dir": str(run_directory), "name": run_directory.name}
        arguments = defaults | arguments
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    if tracker_class.requires_logging_directory:
        arguments.setdefault("logging_dir", str(run_directory))
    try:
        tracker = tracker_class(arguments.pop("project", "segwright"), **arguments)
        tracker.start()
    except Exception as error:  # each tracker raises different exception types
        raise UserError(f"train.trackers: {name} cannot start: {error}. Check its arguments and login.") from None
    tracker.store_init_configuration(config.flatten(exclude_resume_mutable=True))
    return tracker
