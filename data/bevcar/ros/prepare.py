"""Write bags as scenes of a rig directory."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import scipy
import yaml

from segwright.common.errors import UserError
from segwright.common.logging import log, show_result
from segwright.common.progress import ProgressBar
from segwright.data.bevcar.calibration import CALIBRATION_FILE_NAMES
from segwright.data.bevcar.preprocess import RADAR_COLUMNS
from segwright.data.bevcar.rig.boxes import BOX_COLUMNS
from segwright.data.bevcar.rig.scene import BOXES_DIRECTORY, POSES_FILE_NAME
from segwright.data.bevcar.rig.tables import POSE_COLUMNS
from segwright.data.bevcar.ros.bag import Bag
from segwright.data.bevcar.ros.boxes import decode_box_rows
from segwright.data.bevcar.ros.config import BagConfig
from segwright.data.bevcar.ros.images import encode_image_file
from segwright.data.bevcar.ros.recording import Recording

MAX_QUIET_DROP_FRACTION = 0.2


def convert_recordings(recordings: Mapping[str, Sequence[Path]], directory: Path, config: BagConfig) -> int:
    """Write a scene into `directory` for each result of `find_recordings`, and return the number of frames."""
    frame_count = 0
    shown_lines: list[str] = []
    first_cameras: list[str] = []
    for name, paths in recordings.items():
        with Bag(paths) as bag:
            recording = Recording(bag, config)
            if (lines := recording.describe_sources()) != shown_lines:
                show_result("\n  ".join([f"{bag.path}:", *lines]))
                shown_lines = lines
            cameras = list(recording.selection.cameras)
            first_cameras = first_cameras or cameras
            if cameras != first_cameras:
                raise UserError(
                    f"{bag.path}: has the cameras {', '.join(cameras)}, but the earlier bags have "
                    f"{', '.join(first_cameras)}. Set bag.cameras to the common ones, or convert it separately."
                )
            is_complete = _select_complete_frames(recording, name)
            _write_scene(recording, is_complete, directory / name)
            frame_count += int(is_complete.sum())
    return frame_count


def _select_complete_frames(recording: Recording, scene_name: str) -> np.ndarray:
    """Return the mask of the frames that have every sensor, and report the others."""
    masks = recording.find_incomplete_frames()
    is_complete = np.ones(len(recording.frame_times), bool)
    for mask in masks.values():
        is_complete &= ~mask
    causes = "; ".join(f"{mask.sum():,} with {cause}" for cause, mask in masks.items())
    remedy = "Raise bag.tolerance, or set bag.timestamps=receive if the sensors' clocks differ."
    if not is_complete.any():
        raise UserError(
            f"{recording.bag.path}: none of its {len(is_complete):,} frames is complete: {causes}. {remedy}"
        )
    dropped_count = int((~is_complete).sum())
    show_result(
        f"{scene_name}: {is_complete.sum():,} frames, {dropped_count:,} dropped{f': {causes}' if causes else ''}"
    )
    if dropped_count > MAX_QUIET_DROP_FRACTION * len(is_complete):
        log.warning(f"{recording.bag.path}: {dropped_count / len(is_complete):.0%} of the frames are dropped. {remedy}")
    return is_complete


def _write_scene(recording: Recording, is_complete: np.ndarray, directory: Path) -> None:
    """Write each message as it is read, so that none is kept in memory."""
    selection = recording.selection
    names = {topic: name for name, topic in (selection.cameras | selection.radars).items()}
    if selection.boxes:
        names[selection.boxes] = BOXES_DIRECTORY
    for name in names.values():
        (directory / name).mkdir(parents=True)
    calibration_text = yaml.safe_dump(recording.calibration.values, sort_keys=False, default_flow_style=None)
    (directory / CALIBRATION_FILE_NAMES[0]).write_text(calibration_text, encoding="utf-8")
    poses = {"": recording.world_from_ego} | {
        name: recording.compute_exposure_poses(name) for name in selection.cameras
    }
    for name, matrices in poses.items():
        if matrices is not None:
            _write_poses(directory / name / POSES_FILE_NAME, recording.frame_times[is_complete], matrices[is_complete])

    with ProgressBar("writing", len(names) * int(is_complete.sum())) as progress_bar:
        for index, topic, message in recording.iterate_messages(is_complete):
            name = names[topic]
            path = directory / name / f"{recording.frame_times[index]}.csv"
            if topic == selection.boxes:
                _write_table(path, BOX_COLUMNS, decode_box_rows(message, recording.matches[topic].transforms[index]))
            elif name in selection.radars:
                with recording.wrap_decoding_errors(topic, index):
                    points = recording.decode_radar(name, index, message)
                _write_table(path, RADAR_COLUMNS, points.round(6).tolist())
            else:
                with recording.wrap_decoding_errors(topic, index):
                    suffix, contents = encode_image_file(message)
                path.with_suffix(suffix).write_bytes(contents)
            progress_bar.advance()


def _write_poses(path: Path, frame_times: np.ndarray, poses: np.ndarray) -> None:
    quaternions = np.roll(scipy.spatial.transform.Rotation.from_matrix(poses[:, :3, :3]).as_quat(), 1, axis=1)
    values = np.column_stack([poses[:, :3, 3], quaternions]).tolist()
    _write_table(path, POSE_COLUMNS, ([time, *row] for time, row in zip(frame_times.tolist(), values, strict=True)))


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
