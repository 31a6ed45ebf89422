"""A case is a function with generated inputs. It is measured in a fork of a process that has done the imports."""

import cProfile
import os
import runpy
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

SIZE_FACTORS = (1, 10)
SIZE_FACTOR = object()  # an argument that is replaced by the current one of `SIZE_FACTORS`
DIRECTORY_VARIABLE = "SEGWRIGHT_BENCHMARK_DIRECTORY"
TWO_STEPS = ("train.steps=2", "train.workers=0")


class Measurement(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Input:
    """A file or directory that is written on first use.

    Attributes:
        name: Its file name, which is unique among all inputs.
        write: Takes its path and the size factor.
        small_size: The description of its size at the factor 1; None if the size does not depend on the factor.
    """

    name: str
    write: Callable[[Path, int], object]
    small_size: str | None = None

    def create_path(self, size_factor=1):
        """Return the path, after writing the input if it does not exist."""
        size_factor = size_factor if self.small_size else 1
        path = Path(os.environ[DIRECTORY_VARIABLE], f"size{size_factor}", self.name)
        marker_path = path.with_name(f"{path.name}.complete")
        if not marker_path.exists():
            shutil.rmtree(path, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            measure_in_fork(partial(self.write, path, size_factor))
            marker_path.touch()
        return path


class Case(NamedTuple):
    """A row of a table. Each `Input` among `arguments` is passed to `function` as its path."""

    label: str
    function: Callable[..., object]
    arguments: Sequence[object]

    def get_small_size(self):
        """Return the description of the input that grows, or None if there is none."""
        sizes = [argument.small_size for argument in self.arguments if isinstance(argument, Input)]
        return next(filter(None, sizes), None)

    def measure(self, size_factor, profile_path=None):
        def resolve_argument(argument):
            if argument is SIZE_FACTOR:
                return size_factor
            return argument.create_path(size_factor) if isinstance(argument, Input) else argument

        return measure_in_fork(partial(self.function, *map(resolve_argument, self.arguments)), profile_path)


def run_module(module_name, *arguments):
    """Run `python -m module_name arguments` in this process. A status other than 0 raises SystemExit."""
    sys.argv = [module_name, *map(str, arguments)]
    try:
        runpy.run_module(module_name, run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise


def run_command(*arguments):
    run_module("segwright", *arguments)


def create_command_case(label, *arguments):
    """Return the case of `segwright arguments`."""
    return Case(label, run_command, arguments)


def create_demo_data(task, setting, small_count, *settings, name="demo"):
    """Return the input that `segwright demo-data` writes with `setting=small_count`, and a seed that no demo has."""

    def write_data(path, size_factor):
        run_command("demo-data", task, path, "--seed", 11, f"{setting}={small_count * size_factor}", *settings)

    return Input(f"{task}-{name}", write_data, f"{small_count} {setting}")


def create_weights(task, name, recipe, data, *settings):
    """Return the run directory of two training steps on the small `data`."""

    def train_model(path, _size_factor):
        arguments = (recipe, "--data", data.create_path(), "--out", path, *TWO_STEPS, *settings)
        run_module(f"segwright.train.{task}", *arguments)

    return Input(f"{task}-run-{name}", train_model)


def create_dataset_cases(task, data, weights):
    """Return the cases that every task has: the commands on `data`, and the exports of `weights`."""
    train_arguments = (f"segwright.train.{task}", "--data", data, "--out", "run", *TWO_STEPS)
    return [
        Case("`demo-data`", lambda path, size_factor: data.write(Path(path.name), size_factor), (data, SIZE_FACTOR)),
        create_command_case("`check`", "check", task, data),
        Case("two training steps and a validation", run_module, train_arguments),
        create_command_case("`export` with a model card", "export", weights, "shared/"),
    ]


def create_export_case(model_name, weights, *settings):
    return create_command_case(f"`export` to ONNX, {model_name}", "export", weights, "model.onnx", *settings)


def measure_in_fork(function, profile_path=None):
    """Call `function` in a fork, in an empty working directory and with an empty cache. Return its `Measurement`.

    Raises:
        RuntimeError: `function` failed. The message has the end of its output.
    """
    with TemporaryDirectory() as directory:
        log_path = Path(directory, "output.log")
        sys.stdout.flush()
        process_id = os.fork()
        if process_id == 0:
            os._exit(_run_child(function, log_path, profile_path))
        _, status, usage = os.wait4(process_id, 0)
        if status:
            raise RuntimeError(f"wait status {status}: {log_path.read_text()[-1000:]}")
    return Measurement(usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def _run_child(function, log_path, profile_path):
    """Return the exit status."""
    try:
        os.chdir(log_path.parent)
        os.environ["XDG_CACHE_HOME"] = str(log_path.with_name("cache"))
        log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_descriptor, stream.fileno())
        if profile_path:
            profile = cProfile.Profile(time.process_time)
            profile.runcall(function)
            profile.dump_stats(profile_path)
        else:
            function()
    except BaseException as error:  # no exception may unwind into the parent's frames
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        return 1
    return 0
