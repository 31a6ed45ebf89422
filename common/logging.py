"""The package's logger. Progress goes to standard error, and results to standard output."""

import logging
import sys

log = logging.getLogger("segwright")


def log_to_standard_error() -> None:
    """Make `log` write to standard error only. For commands: an application configures logging by itself."""
    log.handlers = [_StandardErrorHandler()]
    log.propagate = False


def show_result(text: str) -> None:
    """Print `text` to standard output on the main rank, and copy it to a run's log file."""
    if log.isEnabledFor(logging.INFO):
        print(text, flush=True)
        log.info(text, extra={"is_result": True})


class _StandardErrorHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if vars(record).get("is_result"):
            return
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)
