"""The manifest of an output directory: ownership, kills, concurrent writers and moved directories."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from segwright.common import output_directory
from segwright.common.errors import UserError, group_messages
from segwright.common.manifest import MANIFEST_FILE, compact_manifest, read_manifest
from segwright.common.output_directory import Origin, OutputDirectory


def write_files(directory, contents_by_name, origin, **options):
    with OutputDirectory(directory, **options).write(origin) as staging:
        for name, contents in contents_by_name.items():
            staging.get_path(directory / name).write_text(contents)


@pytest.mark.parametrize("moved_count", [0, 1])
def test_kill_between_recording_and_moving_needs_no_force(moved_count, tmp_path, monkeypatch):
    old_origin = Origin("predict", tmp_path / "input", job="old")
    new_origin = old_origin._replace(job="new")
    paths = [tmp_path / "a", tmp_path / "b"]
    write_files(tmp_path, {"a": "old", "b": "old"}, old_origin)
    replace = Path.replace

    def replace_until_killed(path, target):
        if target == paths[moved_count]:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        with pytest.raises(KeyboardInterrupt):
            write_files(tmp_path, {"a": "new", "b": "new"}, new_origin)
    with (tmp_path / MANIFEST_FILE).open("a") as file:
        file.write('{"path": "c", "sha2')
    outputs = OutputDirectory(tmp_path)
    assert not outputs.is_up_to_date(paths, old_origin)
    assert not outputs.is_up_to_date(paths, new_origin)
    write_files(tmp_path, {"a": "new", "b": "new"}, new_origin)
    assert OutputDirectory(tmp_path).is_up_to_date(paths, new_origin)


def test_edit_that_keeps_size_and_time_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "MAX_ALWAYS_HASHED_BYTES", 0)
    origin = Origin("predict")
    path = tmp_path / "a"
    write_files(tmp_path, {"a": "old", "b": "old"}, origin)
    status = path.stat()
    path.write_text("fix")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match="a: was edited"):
        write_files(tmp_path, {"a": "new", "b": "new"}, origin)
    OutputDirectory(tmp_path, force=True).remove([path], origin)
    assert (path.read_text(), (tmp_path / "b").read_text()) == ("fix", "old")


def test_input_is_recognized_after_moving_with_the_directory(tmp_path):
    write_files(tmp_path / "project/out", {"a": "old"}, Origin("predict", tmp_path / "project/input"))
    shutil.copytree(tmp_path / "project/out", tmp_path / "copy")
    write_files(tmp_path / "copy", {"a": "new"}, Origin("predict", tmp_path / "project/input"))
    (tmp_path / "project").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="another input"):
        write_files(tmp_path / "moved/out", {"a": "new"}, Origin("predict", tmp_path / "moved/other"))
    write_files(tmp_path / "moved/out", {"a": "new"}, Origin("predict", tmp_path / "moved/input"))


def test_concurrent_writers_and_compaction_lose_no_entry(tmp_path):
    def write_and_compact(index):
        write_files(tmp_path, {f"masks/{index}": "mask"}, Origin("predict"))
        compact_manifest(tmp_path)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_and_compact, range(40)))
    assert read_manifest(tmp_path).keys() == {f"masks/{index}" for index in range(40)}


def test_manifest_names_no_file_outside_its_directory(tmp_path):
    lines = [json.dumps({"path": name, "sha256": "0"}) for name in ("../a", str(tmp_path.parent / "a"), "b")]
    (tmp_path / MANIFEST_FILE).write_text("\n".join(lines))
    assert list(read_manifest(tmp_path)) == ["b"]


def test_repeated_cause_is_reported_once_with_a_count():
    paths = [f"my data/{'a' * length}.png" for length in range(1, 5)]
    messages = [f"{path}: cannot identify '{path}' at byte {len(path)}." for path in paths]
    first_line, other_line = group_messages([*messages, "e.png: is empty."])
    assert first_line.count("cannot identify") == 1
    assert "4 files" in first_line
    assert all(path in first_line for path in paths)
    assert other_line == "e.png: is empty."
