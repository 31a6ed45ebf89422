"""Process-wide set-up that the `segwright` command and the training scripts share."""

import atexit
import gc
from typing import Any

import typer

from segwright.common.standard_streams import STDERR_DESCRIPTOR, redirect_to_null, replace_standard_streams


class CommandLine(typer.Typer):
    """A Typer application with plain-text output, which runs to its end if an output pipe is closed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        replace_standard_streams()
        return super().__call__(*arguments, **options)


def freeze_imported_objects() -> None:
    """Exclude all existing objects from garbage collection, for the rest of the process.

    Otherwise each full collection traverses everything that PyTorch has imported, as do those at exit, which take
    1.5 s. Frozen objects are never freed, so extensions built with nanobind, such as Triton, report them as leaks after
    the interpreter has shut down. That report cannot be disabled from Python, so descriptor 2 is discarded at exit.
    """
    gc.freeze()
    atexit.unregister(_discard_shutdown_output)
    atexit.register(_discard_shutdown_output)


def _discard_shutdown_output() -> None:
    replace_standard_streams()  # errors in the remaining exit handlers still appear
    redirect_to_null(STDERR_DESCRIPTOR)
