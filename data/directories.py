"""Recognize run directories, so that their contents are not read as data."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from segwright.common.config import read_yaml
from segwright.common.errors import UserError

RUN_CONFIG_HEADER = "# Every setting of this run, written by segwright.\n"  # stored, and compared as bytes
RUN_SUBDIRECTORIES = ("checkpoints", "prepared", "tensorboard", "twins")


def is_run_directory(directory: Path) -> bool:
    """Return whether a training run writes to `directory`, even if it has not made its first step."""
    with suppress(OSError), (directory / "config.yaml").open("rb") as file:
        if file.read(len(RUN_CONFIG_HEADER)) == RUN_CONFIG_HEADER.encode():
            return True
    with suppress(OSError):
        return (directory / ".lock").is_file() and any((directory / name).is_dir() for name in RUN_SUBDIRECTORIES)
    return False


def has_generated_data(directory: Path) -> bool:
    """Return whether `directory` is that of a run without `data.root`, which generates its data in data/."""
    return is_run_directory(directory) and _read_run_config(directory).get("data", {}).get("root") is None


def _read_run_config(directory: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml, or none if it cannot be read."""
    with suppress(UserError):
        return read_yaml(directory / "config.yaml")
    return {}
