"""A command's last line is its result or its error, and a closed pipe does not end it."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from segwright.common.errors import UserError
from segwright.data.esr.streams import Events, StreamConfig, open_recording, write_recording
from segwright.data.esr.streams.aedat import open_aedat
from support.commands import TOY_SCRIPT, build_environment, read_outcome

# Exit handlers run in reverse order, so these two run after the one that `freeze_imported_objects` registers.
SHUTDOWN_SCRIPT = """
import atexit, os, sys
from segwright.common.command_line import freeze_imported_objects
atexit.register(lambda: os.write(2, b"native report"))
atexit.register(lambda: print("Python message", file=sys.stderr))
freeze_imported_objects()
sys.exit(3)
"""


def run_python(*arguments, closed_streams=()):
    """Run a new interpreter to its shutdown. Each stream in `closed_streams` is a pipe without a reader."""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    streams = {name: write_descriptor if name in closed_streams else subprocess.PIPE for name in ("stdout", "stderr")}
    try:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=build_environment(), text=True, timeout=600, check=False, **streams)
    finally:
        os.close(write_descriptor)


def test_native_output_at_shutdown_is_discarded_and_python_output_is_kept():
    result = run_python("-c", SHUTDOWN_SCRIPT)
    assert (result.returncode, result.stderr) == (3, "Python message\n")


def test_help_into_a_closed_pipe_succeeds():
    result = run_python("-m", "segwright", "--help", closed_streams=["stdout"])
    assert (result.returncode, result.stderr) == (0, "")


def test_usage_error_into_a_closed_pipe_keeps_its_exit_status():
    assert run_python("-m", "segwright", "compare", closed_streams=["stdout", "stderr"]).returncode == 2


def test_demo_data_into_a_closed_pipe_writes_files_and_nothing_to_stderr(tmp_path):
    """The task imports timm, and with it Triton where that is installed."""
    result = run_python("-m", "segwright", "demo-data", "imagenet_s", tmp_path, "images=2", closed_streams=["stdout"])
    assert (result.returncode, result.stderr) == (0, "")
    assert any(tmp_path.rglob("*.png"))


def test_training_into_closed_pipes_finishes(tmp_path):
    assert run_python(TOY_SCRIPT, "--out", tmp_path, closed_streams=["stdout", "stderr"]).returncode == 0
    assert "finished" in read_outcome(tmp_path).values()
    assert (tmp_path / "last.safetensors").exists()


@pytest.fixture
def aedat4_path(tmp_path):
    coordinates = np.arange(20, dtype=np.int16)
    events = Events(coordinates, coordinates, 10 * np.arange(20), coordinates > 4)
    write_recording(tmp_path / "events.aedat4", (26, 34), iter([events]))
    return tmp_path / "events.aedat4"


def test_damaged_aedat4_prints_nothing(aedat4_path, capfd):
    original = aedat4_path.read_bytes()
    messages = []
    for index in [*range(14, original.index(b"<dv")), *range(original.index(b"</dv>"), len(original), 7)]:
        aedat4_path.write_bytes(original[:index] + b"\x7f" + original[index + 1 :])
        try:
            list(open_recording(aedat4_path, StreamConfig()).iterate_chunks())
        except UserError as error:
            messages.append(str(error))
    assert any(": it is damaged." in message for message in messages)  # faery panicked
    assert capfd.readouterr().err == ""


def test_stderr_is_not_redirected_between_aedat4_packets(aedat4_path, capfd):
    for _ in open_aedat(aedat4_path, StreamConfig()).read_blocks():
        os.write(2, b"consumer")
    assert capfd.readouterr().err == "consumer"


@pytest.mark.parametrize("field", ["header", "description", "packet"])
def test_aedat4_length_beyond_the_file_is_rejected_before_decoding(aedat4_path, field, monkeypatch):
    contents = bytearray(aedat4_path.read_bytes())
    header_end = 18 + struct.unpack_from("<I", contents, 14)[0]
    offset = {"header": 14, "description": contents.index(b"<dv") - 4, "packet": header_end + 4}[field]
    struct.pack_into("<I", contents, offset, 2**32 - 1)
    aedat4_path.write_bytes(contents)
    monkeypatch.delattr("faery.events_stream_from_file")
    with pytest.raises(UserError, match="it ends early"):
        open_recording(aedat4_path, StreamConfig())
