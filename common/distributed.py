"""Run a command on all ranks of a job, and the collective operations that Accelerate lacks."""

import atexit
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import broadcast
from torch import nn

from segwright.common.errors import UserError
from segwright.common.launcher import detect_uncoordinated_processes, find_launcher, set_threads_per_process
from segwright.common.logging import log, log_to_standard_error
from segwright.common.openmp import limit_spinning_under_load
from segwright.common.watchdog import StopRequest, Watchdog

# Timeout of collective operations. It is long because validation shards can differ in duration by hours.
# The watchdog thread detects a failed rank independently of this timeout.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


@contextmanager
def run_distributed_command(stop_request: StopRequest | None = None) -> Iterator[Accelerator]:
    """Set up this rank, and yield its `Accelerator`. A failure on any rank ends all of them with one message.

    A `UserError` gives exit status 2, and any other exception a traceback and status 1.

    Args:
        stop_request: For a command that can stop cleanly, the request to share between the ranks.
    """
    log_to_standard_error()
    if message := detect_uncoordinated_processes():
        log.error(f"error: {message}")
        sys.exit(2)
    launcher = find_launcher()
    use_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    group_options = InitProcessGroupKwargs(backend=None, timeout=PROCESS_GROUP_TIMEOUT)
    accelerator = Accelerator(cpu=use_cpu, kwargs_handlers=[group_options])
    watchdog = Watchdog(accelerator, launcher, stop_request or StopRequest())
    log.setLevel(logging.INFO if accelerator.is_main_process else logging.ERROR)
    try:
        if use_cpu and accelerator.mixed_precision == "fp16":
            raise UserError("Mixed precision fp16 needs a GPU. On a CPU choose bf16 or no.")
        if use_cpu and launcher:
            set_threads_per_process(launcher)
        with limit_spinning_under_load():
            yield accelerator
        _leave_process_group(accelerator, watchdog)
    except UserError as error:
        sys.exit(watchdog.report_failure(f"error: {error}", 2))
    except Exception:
        sys.exit(watchdog.report_failure(f"error on rank {accelerator.process_index}:\n{traceback.format_exc()}", 1))


def reduce_any(accelerator: Accelerator, flag: bool) -> bool:
    """Return whether `flag` is true on any rank. All ranks must call it."""
    if accelerator.num_processes == 1:
        return flag
    return bool(accelerator.reduce(torch.full((), int(flag), device=accelerator.device)))


def broadcast_buffers(model: nn.Module, accelerator: Accelerator) -> None:
    """Copy the main rank's buffers to all ranks, so that they score the batch-norm statistics that get saved."""
    if accelerator.num_processes > 1:
        broadcast(list(model.buffers()))


def _leave_process_group(accelerator: Accelerator, watchdog: Watchdog) -> None:
    has_peers = accelerator.num_processes > 1
    accelerator.wait_for_everyone()  # the watchdog runs until the last rank is done
    watchdog.stop()
    accelerator.wait_for_everyone()  # the store may end with rank 0, so every watchdog must stop before it exits
    accelerator.state.destroy_process_group()
    if has_peers:
        # A gloo thread that still frees a tensor while Python shuts down aborts the process.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)
