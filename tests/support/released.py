"""The files that release 0.1.0 wrote, and the only calls through which tests/compat/ starts commands.

When `support.commands` or the package is restructured, adapt this module and leave tests/compat/ unchanged.
"""

import json
import sys
import tarfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from support import commands

ROOT = commands.ROOT
COMPAT_DIRECTORY = ROOT / "tests" / "compat"
RELEASED_PAGES_ROOT = COMPAT_DIRECTORY / "pages"
TASKS = ("bevcar", "esr", "imagenet_s", "minkowski", "smnet")


@dataclass(frozen=True)
class ReleasedFiles:
    """An extracted archive. tests/compat/README.md lists its contents."""

    task: str
    directory: Path

    @property
    def weights(self):
        return self.directory / "weights.safetensors"

    def get_arguments(self, name):
        """Return the arguments that the release was given, by their name in `write_archives.ARGUMENTS`."""
        return read_json(self.directory / "expected/arguments.json")[name]


def extract_archive(task, directory):
    with tarfile.open(COMPAT_DIRECTORY / "archives" / f"{task}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return ReleasedFiles(task, directory)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def run_command(arguments, directory, expected_status=0):
    """Run `segwright ...` or `train/<task>.py ...` offline in `directory`, and return all that it printed."""
    program, *arguments = arguments
    if program == "segwright":
        with chdir(directory), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            return commands.invoke_cli(*arguments, status=expected_status)
    result = commands.run_process(sys.executable, ROOT / program, *arguments, status=expected_status, cwd=directory)
    return result.stdout + result.stderr


def run_expecting_error(arguments, directory):
    """Return the message of a command that must exit with status 2. A usage error of the parser does not count."""
    output = run_command(arguments, directory, expected_status=2)
    _, prefix, message = f"\n{output}".partition("\nerror: ")
    assert prefix, f"{arguments}: printed no line that starts with 'error: ':\n{output}"
    return message.strip()
