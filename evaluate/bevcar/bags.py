"""Bags as the source of `segwright prepare` and `segwright predict`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from segwright.common.errors import UserError, collect_errors, wrap_write_errors
from segwright.common.output_directory import Origin, OutputDirectory, stage_on_all_ranks
from segwright.data.bevcar.nuscenes.layout import list_table_directories
from segwright.data.bevcar.rig.layout import find_scenes, is_rig_directory
from segwright.data.bevcar.ros.bag import find_recordings
from segwright.data.bevcar.ros.config import NO_TOPIC, BagConfig
from segwright.data.bevcar.ros.files import list_bag_paths
from segwright.data.bevcar.ros.prepare import convert_recordings


class TemporaryRig(NamedTuple):
    directory: Path
    source_files: dict[str, list[Path]]  # by scene name: the files that it was converted from


def is_bag_source(root: Path) -> bool:
    """Return whether `root` is or contains a bag. Tables and rigs that keep their source bags do not count."""
    root = root.expanduser()
    if not is_rig_directory(root):
        return not (root.is_dir() and list_table_directories(root)) and bool(list_bag_paths(root))
    if not list_bag_paths(root, max_depth=2):
        return False
    try:
        with collect_errors([]):
            return not find_scenes(root)
    except UserError:  # only a calibration file, for bag.calibration
        return True


def prepare_bags(source: Path, outputs: OutputDirectory, config: BagConfig) -> int:
    """Write the bags at or below `source` as a rig directory, and return the number of frames."""
    origin = Origin("prepare bevcar", source)
    outputs.check_dedicated(origin)
    with outputs.write(origin, outputs.list_outputs(origin)) as staging:
        return convert_recordings(find_recordings(source), staging.directory, config)


@contextmanager
def create_temporary_rig(
    source: Path, outputs: OutputDirectory, config: BagConfig, accelerator: Accelerator, *, uses_radar: bool
) -> Iterator[TemporaryRig]:
    """Yield the bags as a rig without labels, in a hidden directory of `outputs`. All ranks must call it."""
    recordings = find_recordings(source.expanduser())
    config = config.model_copy(update={"boxes": config.boxes or NO_TOPIC})
    if not (uses_radar or config.calibration):
        config = config.model_copy(update={"radars": (NO_TOPIC,)})
    with stage_on_all_ranks(outputs, accelerator) as staging:
        error_message = None
        if accelerator.is_main_process:
            try:
                with wrap_write_errors(outputs.path):
                    convert_recordings(recordings, staging.directory, config)
            except UserError as error:
                error_message = str(error)
        if error_message := broadcast_object_list([error_message])[0]:
            raise UserError(error_message)
        source_files = {}
        for name, paths in recordings.items():
            files = [file for path in paths for file in (sorted(path.glob("[!.]*")) if path.is_dir() else [path])]
            source_files[name] = [*files, config.calibration.expanduser()] if config.calibration else files
        yield TemporaryRig(staging.directory, source_files)
