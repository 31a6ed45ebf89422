"""Run Python commands in processes forked from a server that has imported PyTorch, which saves 4 s for each."""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from segwright.evaluate.tasks import TASKS

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch._dynamo", "timm", "accelerate.commands.accelerate_cli"),
        *(f"segwright.train.{name}" for name in ("launch", "engine.run", *TASKS)),
    ]
)


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use.

    Args:
        arguments: Python's command line: the interpreter, then a script or `-m MODULE`, then its arguments.
        cwd: The working directory.
        environment: All environment variables.
        rank_count: If above 1, that many copies form a process group, as they do under `accelerate launch`.
    """

    def __init__(self, arguments, cwd, environment, rank_count=1):
        self.args = arguments
        self._directory = tempfile.TemporaryDirectory()
        self._stream_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        for path in self._stream_paths:
            path.touch()
        self._process = _CONTEXT.Process(
            target=_run_command, args=(arguments, cwd, environment, self._stream_paths, rank_count)
        )
        # The first start also starts the server, which must see no GPU.
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return [path.read_text() for path in self._stream_paths]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _run_command(arguments, cwd, environment, stream_paths, rank_count):
    os.setsid()
    for descriptor, path in enumerate(stream_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("forkserver", force=True)  # the default since Python 3.14
    if rank_count == 1:
        _run_python(arguments)
    else:
        _run_process_group(arguments, rank_count)


def _run_python(arguments):
    sys.orig_argv = arguments
    if arguments[1] == "-m":
        sys.argv = arguments[2:]
        sys.modules.pop(arguments[2], None)  # runpy warns about a module that is already imported
        runpy.run_module(arguments[2], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path(arguments[1]).absolute().parent))
        runpy.run_path(arguments[1], run_name="__main__")


def _run_process_group(arguments, rank_count):
    """Like torchrun, end all ranks and exit with status 1 as soon as one fails."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
    os.environ.update(WORLD_SIZE=str(rank_count), LOCAL_WORLD_SIZE=str(rank_count))
    ranks = []
    for index in range(rank_count):
        os.environ.update(RANK=str(index), LOCAL_RANK=str(index))
        ranks.append(multiprocessing.get_context("fork").Process(target=_run_python, args=(arguments,)))
        ranks[-1].start()
    for _ in ranks:
        if os.wait()[1] != 0:
            for rank in ranks:
                rank.kill()
            os._exit(1)
    os._exit(0)
