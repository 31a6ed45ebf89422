"""CPU time and peak memory of the commands on copies of a labeled survey, side by side in one LAZ file. For Linux.

python benchmarks/large_survey.py SURVEY.laz COLUMNS ROWS DIRECTORY [finetune] [predict] [evaluate]
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import laspy
import numpy as np


def write_copies(path, column_count, row_count, output_path):
    las = laspy.read(path)
    width = np.ptp(las.X) + 1
    height = np.ptp(las.Y) + 1
    with laspy.open(output_path, "w", header=las.header) as writer:
        for column, row in product(range(column_count), range(row_count)):
            points = laspy.PackedPointRecord(las.points.array.copy(), las.point_format)
            points.array["X"] += column * width
            points.array["Y"] += row * height
            writer.write_points(points)
        print(f"{writer.header.point_count:,} points", flush=True)


def measure_command(name, arguments):
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{name}: {seconds:.0f} CPU seconds, peak RSS {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)


def measure_commands(path, column_count, row_count, directory, *names):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    survey_path = directory / "survey.laz"
    run_directory = directory / "run"
    write_copies(path, int(column_count), int(row_count), survey_path)
    module = ("-m", "segwright")
    commands = {
        "finetune": ("train/minkowski.py", "finetune", "--data", survey_path, "--out", run_directory),
        "predict": (*module, "predict", "minkowski", run_directory, survey_path, "--out", directory / "predictions"),
        "evaluate": (*module, "evaluate", "minkowski", run_directory, survey_path, "--split", "all"),
    }
    for name in names or commands:
        measure_command(name, commands[name])


if __name__ == "__main__":
    measure_commands(*sys.argv[1:])
