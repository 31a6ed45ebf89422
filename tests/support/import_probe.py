"""Run commands in processes that have imported only PyTorch, and record the modules that each one imports.

Usage: python import_probe.py OUTPUT_DIRECTORY JSON, where JSON maps a name to the arguments of `segwright`.
"""

import gc
import json
import os
import runpy
import sys
from pathlib import Path


def run_command(arguments):
    if arguments[0] == "load_predictor":
        import segwright

        segwright.load_predictor(arguments[1], device="cpu")
        return 0
    sys.argv = ["segwright", *arguments]
    try:
        runpy.run_module("segwright", run_name="__main__")
    except SystemExit as error:
        return error.code
    return 0


def main():
    gc.disable()
    import torch  # noqa: F401 (imported once, for all forks)

    modules_of_torch = set(sys.modules)
    for name, arguments in json.loads(sys.argv[2]).items():
        output_path = Path(sys.argv[1], f"{name}.json")
        if os.fork() == 0:
            exit_status = run_command(arguments)
            output_path.write_text(json.dumps(sorted(set(sys.modules) - modules_of_torch)))
            os._exit(exit_status or 0)
        _, wait_status = os.wait()
        assert wait_status == 0, f"{name} failed"


if __name__ == "__main__":
    main()
