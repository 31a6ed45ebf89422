"""What a process can learn about the `accelerate launch` that started it."""

import os
import sys
from contextlib import suppress

import psutil
import torch


def find_launcher() -> psutil.Process | None:
    """Return the nearest Python ancestor if Accelerate started this process, else None. Exit if it has died."""
    if "ACCELERATE_DYNAMO_USE_FULLGRAPH" not in os.environ:  # every launch sets it, and no user does
        return None
    executable = psutil.Process().exe()
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if ancestor.exe() == executable or "python" in ancestor.exe():
                return ancestor
    sys.exit("The launcher of this process has ended, so it ends too.")


def has_ended(process: psutil.Process) -> bool:
    """Return whether `process` has exited, even if its parent has not reaped it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def set_threads_per_process(launcher: psutil.Process) -> None:
    """Divide the cores among the ranks, unless the user gave `launcher` a thread count. Its default is one each."""
    has_option = any(argument.replace("-", "_").startswith("__num_cpu_threads") for argument in launcher.cmdline())
    # A launcher of several processes sets the variable in itself too, but `environ` shows its initial environment.
    if has_option or "OMP_NUM_THREADS" in launcher.environ():
        return
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    core_count = min(cpu_count, psutil.cpu_count(logical=False) or cpu_count)
    torch.set_num_threads(max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def detect_uncoordinated_processes() -> str:
    """Return an error message if this is one of several copies that would each do the whole job, else ""."""
    group_size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    variables = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    process_counts = {name: int(os.environ.get(name) or 1) for name in variables}
    # Not SLURM_NTASKS: a batch script sees that too, and runs only once.
    process_counts["SLURM_PROCID"] = int(os.environ.get("SLURM_PROCID") or 0) + 1
    for name, process_count in process_counts.items():
        if process_count > group_size:
            return (
                f"{name}={os.environ[name]} shows that several copies were started, but this one works in "
                f"a group of {group_size}. Start one `accelerate launch` on each machine, with "
                "distributed_type MULTI_GPU and num_processes set to the total."
            )
    return ""
