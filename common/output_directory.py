"""Write a command's outputs without replacing a file that was edited, is foreign, or comes from another input."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from segwright.common.errors import UserError, format_list, group_messages, wrap_write_errors
from segwright.common.io import TEMPORARY_PREFIX, atomic_write, sync_to_disk, write_text
from segwright.common.manifest import (
    MANIFEST_FILE,
    ManifestEntry,
    append_entries,
    compact_manifest,
    compute_sha256,
    read_manifest,
)

# A larger file counts as unchanged while its size and time are. Any file is hashed before it is replaced or removed.
MAX_ALWAYS_HASHED_BYTES = 2**24
_STAGING_PREFIX = f"{TEMPORARY_PREFIX}staging-"
_REMEDY = "Move it or choose another output path, or add --force to replace it."


class Origin(NamedTuple):
    """Where an output comes from. A command replaces only its own outputs of the same `input`."""

    command: str
    input: Path | None = None  # None matches every input
    weights: str | None = None
    weights_checksum: str | None = None
    job: str | None = None  # a fingerprint of everything that determines the contents


class Staging(NamedTuple):
    """A temporary directory with the layout of `output_directory`. `OutputDirectory.commit` moves its files there."""

    directory: Path
    output_directory: Path

    def get_path(self, output_path: Path) -> Path:
        """Return the path at which to write the file `output_path`, and create its parent."""
        path = self.directory / output_path.relative_to(self.output_directory)
        with wrap_write_errors(output_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path


class OutputDirectory:
    """A directory with a manifest. Files are written to a `Staging` directory, recorded, and then moved into place.

    Each rank has an instance, and all may commit at once. All paths in arguments start with `path`.

    Attributes:
        force: Whether to replace the files that are in the way of an output.
        entries: The manifest as this instance last read it, with its own later changes.
    """

    def __init__(self, path: Path, *, force: bool = False) -> None:
        self.path = path
        self.force = force
        self.entries = read_manifest(path)

    def get_entry(self, path: Path) -> ManifestEntry | None:
        """Return the manifest's entry for the file `path`, if it has one."""
        return self.entries.get(self._get_name(path))

    def list_outputs(self, origin: Origin) -> list[Path]:
        """Return the recorded files of the command and the input of `origin`."""
        origin_fields = self._describe_origin(origin)
        return [self.path / name for name, entry in self.entries.items() if _has_origin(entry, origin_fields)]

    def is_up_to_date(self, paths: Iterable[Path], origin: Origin) -> bool:
        """Return whether the job `origin` has written its outputs, which are among `paths`, and all are unchanged."""
        entries = {path: entry for path in paths if (entry := self.get_entry(path))}
        if not entries:
            return False
        origin_fields = self._describe_origin(origin)
        return all(
            entry.job == origin.job
            and _has_origin(entry, origin_fields)
            and _get_checksum_quickly(path, entry) == entry.sha256
            for path, entry in entries.items()
        )

    def find_conflicts(self, paths: Iterable[Path], origin: Origin) -> list[str]:
        """Return a message for each of `paths` that `origin` may not replace. Call it before computing the outputs."""
        existing_paths = [] if self.force else list(filter(os.path.lexists, paths))
        if not existing_paths:
            return []
        origin_fields = self._describe_origin(origin)
        messages = []
        for path in existing_paths:
            entry = self.get_entry(path)
            checksum = _get_checksum_quickly(path, entry) if entry else ""
            if message := self._describe_conflict(path, checksum, origin_fields):
                messages.append(message)
        return messages

    def check_no_conflicts(self, paths: Iterable[Path], origin: Origin) -> None:
        """Raise `UserError` with the messages of `find_conflicts`, if there are any."""
        _raise_conflicts(self.find_conflicts(paths, origin))

    def check_dedicated(self, origin: Origin) -> None:
        """Raise `UserError` unless the directory is absent or empty, or holds outputs of `origin`, or `force` is set.

        It protects a data set from being mixed with other files.
        """
        if self.force or not self.path.exists() or self.list_outputs(origin):
            return
        if not self.path.is_dir():
            raise UserError(f"{self.path}: is a file. Name a new directory.")
        names = sorted(path.name for path in self.path.iterdir() if not _is_bookkeeping(path.name))
        if not names:
            return
        other_inputs = {entry.input for entry in self.entries.values() if entry.command == origin.command}
        made_from = f", made from {format_list(sorted(filter(None, other_inputs)))}" if any(other_inputs) else ""
        raise UserError(
            f"{self.path}: already exists and is not empty. It has {format_list(names, 20)}{made_from}. "
            "Name a new directory, or add --force to replace the files that are in the way."
        )

    @contextmanager
    def stage(self) -> Iterator[Staging]:
        """Yield an empty `Staging` directory, and delete it afterwards with whatever was not committed."""
        with wrap_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            directory = self.path / Path(mkdtemp(prefix=_STAGING_PREFIX, dir=self.path)).name
        try:
            with _try_lock(directory):
                yield Staging(directory, self.path)
        except UserError as error:
            error.args = (hide_staging_directory(str(error)),)
            raise
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    @contextmanager
    def write(self, origin: Origin, obsolete_paths: Iterable[Path] = ()) -> Iterator[Staging]:
        """Yield a `Staging` directory, and `commit` it if the block succeeds."""
        with self.stage() as staging:
            with wrap_write_errors(self.path):
                yield staging
            self.commit(staging, origin, obsolete_paths)

    def write_text(self, path: Path, text: str, origin: Origin) -> None:
        """Write and commit one UTF-8 file."""
        with self.write(origin) as staging:
            write_text(staging.get_path(path), text)

    def commit(self, staging: Staging, origin: Origin, obsolete_paths: Iterable[Path] = ()) -> None:
        """Move all staged files into place, or none: `UserError` names the files that are in the way.

        Args:
            staging: The files. One that already exists with the same contents is never in the way of itself.
            origin: What the manifest records for each.
            obsolete_paths: Earlier outputs to `remove`, unless they are staged again.
        """
        origin_fields = self._describe_origin(origin)
        entries = {}
        conflicts = []
        for staged_path in _list_files(staging.directory):
            name = staged_path.relative_to(staging.directory).as_posix()
            entries[name], conflict = self._check_staged_file(staged_path, name, origin_fields)
            if conflict:
                conflicts.append(conflict)
        _raise_conflicts(conflicts)
        self.remove([path for path in obsolete_paths if self._get_name(path) not in entries], origin)
        self._move_into_place(staging, entries)

    def commit_independent_files(self, staging: Staging, origin: Origin, jobs: Mapping[Path, str | None]) -> list[str]:
        """Move the staged files that have nothing in their way into place, and return a message for each other one.

        Args:
            staging: The files.
            origin: What the manifest records for each, except for `Origin.job`.
            jobs: The `Origin.job` of each file to commit, by its final path.
        """
        origin_fields = self._describe_origin(origin)
        entries = {}
        conflicts = []
        for path, job in jobs.items():
            name = self._get_name(path)
            entry, conflict = self._check_staged_file(staging.directory / name, name, origin_fields._replace(job=job))
            if conflict:
                conflicts.append(conflict)
            else:
                entries[name] = entry
        self._move_into_place(staging, entries)
        return conflicts

    def remove(self, paths: Iterable[Path], origin: Origin) -> None:
        """Delete those of `paths` that are unchanged outputs of `origin`. Others stay, also with `force`."""
        recorded_paths = list(filter(self.get_entry, paths))
        if not recorded_paths:
            return
        origin_fields = self._describe_origin(origin)
        removed_names = []
        for path in recorded_paths:
            if not os.path.lexists(path) or not self._describe_conflict(path, compute_sha256(path), origin_fields):
                with wrap_write_errors(path):
                    path.unlink(missing_ok=True)
                removed_names.append(self._get_name(path))
                self._remove_empty_parents(path)
        with append_entries(self.path, map(ManifestEntry, removed_names)):
            for name in removed_names:
                self.entries.pop(name, None)

    def adopt(self, paths: Iterable[Path], origin: Origin) -> None:
        """Record existing files as outputs of `origin`. It is for directories of format version 1."""
        names = [self._get_name(path) for path in paths if not self.get_entry(path)]
        if not names:
            return
        origin_fields = self._describe_origin(origin)
        entries = {name: _create_entry(self.path / name, name, origin_fields) for name in names}
        with append_entries(self.path, entries.values()):
            self.entries |= entries

    def reload(self) -> None:
        """Read the entries that other processes have added."""
        self.entries = read_manifest(self.path)

    def synchronize(self, accelerator: Accelerator) -> None:
        """Wait for all ranks, and `reload`."""
        if accelerator.num_processes > 1:
            accelerator.wait_for_everyone()
            self.reload()
            accelerator.wait_for_everyone()

    def _check_staged_file(
        self, staged_path: Path, name: str, origin_fields: ManifestEntry
    ) -> tuple[ManifestEntry, str | None]:
        """Flush a staged file to disk. Return its entry, and a message if an existing file is in its way."""
        path = self.path / name
        entry = _create_entry(staged_path, name, origin_fields)
        if os.path.lexists(path):
            checksum = compute_sha256(path)
            message = self._describe_conflict(path, checksum, origin_fields)
            is_identical_unrecorded_file = checksum == entry.sha256 and name not in self.entries
            if not checksum:
                return entry, f"{path}: is not a regular file, and is in the way of an output. Move it."
            if message and not (self.force or is_identical_unrecorded_file):
                return entry, message
            if not message and checksum != entry.sha256:
                entry = entry._replace(previous_sha256=checksum)
        if not staged_path.is_symlink():
            sync_to_disk(staged_path)
        return entry, None

    def _move_into_place(self, staging: Staging, entries: dict[str, ManifestEntry]) -> None:
        if not entries:
            return
        with append_entries(self.path, entries.values()):
            self.entries |= entries
            for name in entries:
                _move_file(staging.directory / name, self.path / name)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _describe_origin(self, origin: Origin) -> ManifestEntry:
        """Return an entry without a file. Paths are resolved, so that every spelling of an input is the same input."""
        input_path = str(origin.input.expanduser().resolve()) if origin.input else None
        return ManifestEntry(
            path="",
            command=origin.command,
            input=input_path,
            relative_input=os.path.relpath(input_path, self.path.resolve()) if input_path else None,
            weights=origin.weights,
            weights_checksum=origin.weights_checksum,
            job=origin.job,
        )

    def _describe_conflict(self, path: Path, checksum: str, origin_fields: ManifestEntry) -> str | None:
        """Return why the existing file `path` must be kept, or None if it is an unchanged output of the origin."""
        entry = self.get_entry(path)
        if entry is None:
            return f"{path}: exists and is not an earlier result of this command, or was edited. {_REMEDY}"
        if checksum not in (entry.sha256, entry.previous_sha256):
            return f"{path}: was edited after segwright wrote it. {_REMEDY}"
        is_dangling_link = not path.exists()  # its source has moved
        if _has_origin(entry, origin_fields) or is_dangling_link:
            return None
        if entry.command != origin_fields.command:
            return f"{path}: is an output of `segwright {entry.command}`. {_REMEDY}"
        return f"{path}: is the output for another input, {entry.input}. {_REMEDY}"

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):  # the first directory that is not empty ends the loop
            for parent in path.relative_to(self.path).parents[:-1]:
                (self.path / parent).rmdir()


@contextmanager
def open_output_directory(path: Path, accelerator: Accelerator, *, force: bool) -> Iterator[OutputDirectory]:
    """Yield this rank's `OutputDirectory` for one command. All ranks must call it.

    It deletes what a killed command had staged, and compacts the manifest at the end. A new directory that is still
    empty then is removed.
    """
    existed = path.exists()
    if accelerator.is_main_process:
        for directory in path.glob(f"{_STAGING_PREFIX}*"):
            with suppress(OSError), _try_lock(directory) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(directory)
    outputs = OutputDirectory(path, force=force)
    accelerator.wait_for_everyone()
    try:
        yield outputs
        accelerator.wait_for_everyone()
    finally:
        if accelerator.is_main_process:
            with suppress(UserError):  # the manifest is valid without compaction
                compact_manifest(path)
            if not existed:
                with suppress(OSError):
                    path.rmdir()


@contextmanager
def stage_on_all_ranks(outputs: OutputDirectory, accelerator: Accelerator) -> Iterator[Staging]:
    """Yield the same `Staging` directory on every rank. The main rank commits it, after a barrier, within the block."""
    if accelerator.is_main_process:
        with outputs.stage() as staging:
            broadcast_object_list([staging.directory.name])
            yield staging
    else:
        (name,) = broadcast_object_list([None])
        yield Staging(outputs.path / name, outputs.path)


def hide_staging_directory(message: str) -> str:
    """Return `message` with each staged file's final path in place of its temporary one."""
    return re.sub(rf"{re.escape(_STAGING_PREFIX)}\w+/", "", message)


def _has_origin(entry: ManifestEntry, origin_fields: ManifestEntry) -> bool:
    if entry.command != origin_fields.command:
        return False
    if entry.input is None or origin_fields.input is None:
        return True
    return entry.input == origin_fields.input or entry.relative_input == origin_fields.relative_input


def _create_entry(path: Path, name: str, origin_fields: ManifestEntry) -> ManifestEntry:
    return origin_fields._replace(path=name, sha256=compute_sha256(path), stamp=_get_stamp(path))


def _get_stamp(path: Path) -> str | None:
    with suppress(OSError):
        status = path.lstat()
        if status.st_size > MAX_ALWAYS_HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
    return None


def _get_checksum_quickly(path: Path, entry: ManifestEntry) -> str:
    if entry.sha256 and entry.stamp and entry.stamp == _get_stamp(path):
        return entry.sha256
    return compute_sha256(path)


def _raise_conflicts(messages: Sequence[str]) -> None:
    if messages:
        raise UserError("\n  ".join(group_messages(messages)))


def _is_bookkeeping(name: str) -> bool:
    return name == MANIFEST_FILE or name.startswith(TEMPORARY_PREFIX)


def _list_files(directory: Path) -> list[Path]:
    return sorted(parent / name for parent, _, names in directory.walk() for name in names)


def _move_file(staged_path: Path, path: Path) -> None:
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            staged_path.replace(path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with atomic_write(path) as temporary_path:  # a subdirectory is on another file system
                shutil.copy2(staged_path, temporary_path, follow_symlinks=False)


@contextmanager
def _try_lock(directory: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired. A staging directory is locked while its process lives."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
