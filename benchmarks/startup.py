"""Measure the CPU seconds of `predict` on one small input, beyond importing PyTorch and, if the model needs it, timm.

Each measurement is a fork of a process that has imported only those, and the minimum over the repetitions. It includes
all other imports, loading the weights, the model's passes and the outputs. The models are those of `commands.py`.
"""

import argparse
import gc
import json
import os
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from command_cases.case import DIRECTORY_VARIABLE, measure_in_fork, run_command
from commands import TASK_NAMES

TIMM_TASKS = ("imagenet_s",)


def write_arguments(path):
    """Generate the weights and the inputs. Write the arguments of each `predict`, by whether its model needs timm."""
    commands = {"torch": {}, "timm": {}}
    for task_name in TASK_NAMES:
        for model_name, weights, data in import_module(f"command_cases.{task_name}").iterate_startup_inputs():
            library = "timm" if weights.name.startswith(TIMM_TASKS) else "torch"
            arguments = ["predict", task_name, str(weights.create_path()), str(data.create_path()), "--out", "output"]
            commands[library][f"`predict {task_name}`, {model_name} | {data.small_size}"] = arguments
    path.write_text(json.dumps(commands))


def print_row(label, arguments, repetition_count):
    run_once = partial(run_command, *arguments)
    print(f"| {label} | {min(measure_in_fork(run_once).cpu_seconds for _ in range(repetition_count)):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="keeps the generated inputs and weights for the next call")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1", HF_HUB_OFFLINE="1")
    with TemporaryDirectory() as directory:
        os.environ[DIRECTORY_VARIABLE] = str(Path(options.directory or directory).absolute())
        arguments_path = Path(directory, "arguments.json")
        measure_in_fork(partial(write_arguments, arguments_path))
        print_row("`segwright --help` | ", ["--help"], options.repetitions)
        for library, commands in json.loads(arguments_path.read_text()).items():
            gc.disable()  # as a command does during its imports
            start_time = time.process_time()
            import_module(library)
            print(f"| `import {library}` | | {time.process_time() - start_time:.2f} |")
            gc.freeze()
            gc.enable()
            for label, arguments in commands.items():
                print_row(label, arguments, options.repetitions)
    gc.unfreeze()  # or Triton reports its objects as leaked


if __name__ == "__main__":
    main()
