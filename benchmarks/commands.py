"""Measure every command and predictor on a small generated input, and on one of ten times its size.

Each measurement is a fork of this process after its imports, on one thread and with an empty cache. It gives the CPU
seconds, and the peak resident memory beyond that of an idle fork. `startup.py` measures the imports. Needs Linux and
all extras.
"""

import argparse
import gc
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from command_cases.case import DIRECTORY_VARIABLE, SIZE_FACTORS, measure_in_fork

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the writers of input formats

TASK_NAMES = ("bevcar", "smnet", "esr", "imagenet_s", "minkowski")
LAZY_MODULES = ("timm", "scipy.spatial", "scipy.sparse", "scipy.special", "onnxruntime", "onnxscript")


def import_commands(task_names):
    """Import what the commands would. Nothing may compute before a fork, since OpenMP's threads do not survive it."""
    module_names = ["segwright.evaluate.app", "segwright.evaluate.commands", *LAZY_MODULES]
    for task_name in task_names:
        module_names += [f"segwright.evaluate.{task_name}.task", f"segwright.train.preparation.{task_name}"]
    for module_name in module_names:
        import_module(module_name)


def format_row(case, idle_bytes, profile_directory):
    """Measure `case`, and return its row of a Markdown table."""
    small_size = case.get_small_size()
    cells = []
    for size_factor in SIZE_FACTORS if small_size else SIZE_FACTORS[:1]:
        profile_name = "-".join([*re.findall(r"\w+", case.label), f"{size_factor}.prof"])
        cpu_seconds, peak_bytes = case.measure(size_factor, profile_directory and profile_directory / profile_name)
        cells.append(f"{cpu_seconds:.2f} s, {(peak_bytes - idle_bytes) / 1e6:,.0f} MB")
    return f"| {case.label} | {small_size or ''} | {cells[0]} | {''.join(cells[1:])} |"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=[*TASK_NAMES, "compare"], help="default: all")
    parser.add_argument("--match", default="", help="a regular expression that selects rows by their label")
    parser.add_argument("--directory", type=Path, help="keeps the generated inputs and weights for the next call")
    parser.add_argument("--profile", type=Path, metavar="DIRECTORY", help="receives a cProfile file for each cell")
    return parser.parse_args()


def main():
    options = parse_options()
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1", HF_HUB_OFFLINE="1")
    gc.disable()
    import_commands(TASK_NAMES)
    tables = {name: import_module(f"command_cases.{name}") for name in options.tables or [*TASK_NAMES, "compare"]}
    gc.freeze()
    gc.enable()
    idle_bytes = measure_in_fork(lambda: None).peak_bytes
    failure_count = 0
    with TemporaryDirectory() as temporary_directory:
        os.environ[DIRECTORY_VARIABLE] = str(Path(options.directory or temporary_directory).absolute())
        for name, module in tables.items():
            profile_directory = options.profile and options.profile.absolute() / name
            if profile_directory:
                profile_directory.mkdir(parents=True, exist_ok=True)
            print(f"\n{name}\n\n| Work | Small input | Small | Ten times |\n| --- | --- | --- | --- |")
            for case in module.iterate_cases():
                try:
                    if re.search(options.match, case.label):
                        print(format_row(case, idle_bytes, profile_directory), flush=True)
                except RuntimeError as error:
                    failure_count += 1
                    print(f"{case.label} failed with {error}", file=sys.stderr)
    gc.unfreeze()  # or Triton reports its objects as leaked
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
