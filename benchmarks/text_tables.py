"""Measure the CPU time of reading text clouds and events.

python benchmarks/text_tables.py DIRECTORY [ROW_COUNT]

The files are generated in DIRECTORY unless they exist. To compare two versions, run it with each on PYTHONPATH.
"""

import sys
import time
from pathlib import Path

import numpy as np

from segwright.data.esr.streams import StreamConfig, open_recording
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud

ROWS_PER_CHUNK = 100_000


def write_cloud(path, row_count, delimiter):
    generator = np.random.default_rng(0)
    points = generator.uniform(-100, 100, (ROWS_PER_CHUNK, 3)).tolist()
    labels = generator.integers(20, size=ROWS_PER_CHUNK).tolist()
    chunk = "".join(f"{x:.3f} {y:.3f} {z:.3f} {label}\n" for (x, y, z), label in zip(points, labels, strict=True))
    path.write_text(("x y z label\n" + chunk * (row_count // ROWS_PER_CHUNK)).replace(" ", delimiter))


def write_events(path, row_count, delimiter):
    rows = np.random.default_rng(0).integers((346, 260, 2), size=(ROWS_PER_CHUNK, 3)).tolist()
    chunk = "".join(f"SECOND.{10 * index:06d} {x} {y} {p}\n" for index, (x, y, p) in enumerate(rows))
    seconds = (chunk.replace("SECOND", str(second)) for second in range(row_count // ROWS_PER_CHUNK))
    path.write_text(("t x y p\n" + "".join(seconds)).replace(" ", delimiter))


def count_points(path):
    return len(read_cloud(path, DataConfig(), with_labels=True).points)


def count_events(path):
    recording = open_recording(path, StreamConfig(width=346, height=260, time_unit="s"))
    return sum(len(chunk.t) for chunk in recording.iterate_chunks())


def run_benchmark(directory, row_count):
    directory.mkdir(parents=True, exist_ok=True)
    for name, write_file, count_rows in (("cloud", write_cloud, count_points), ("events", write_events, count_events)):
        for suffix, delimiter in ((".txt", " "), (".csv", ",")):
            path = directory / f"{name}-{row_count}{suffix}"
            if not path.exists():
                write_file(path, row_count, delimiter)
            start_time = time.process_time()
            assert count_rows(path) == row_count
            print(f"{path.name}: {time.process_time() - start_time:.2f} s")


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 10_000_000)
