"""Conversion of nuScenes to the rig directory format. Both formats yield the same samples."""

import shutil
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from segwright.common.output_directory import Origin, OutputDirectory
from segwright.common.progress import ProgressBar
from segwright.data.bevcar.calibration import ALL_RADARS, CALIBRATION_FILE_NAMES, LABELS_DIRECTORY, Calibration
from segwright.data.bevcar.nuscenes.dataset import NuScenesDataset
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.preprocess import RADAR_COLUMNS, SHALLOW_COLUMNS
from segwright.data.bevcar.rig.scene import IGNORE_VEHICLE_MASK


def write_rig_directory(datasets: list[NuScenesDataset], source: Path, outputs: OutputDirectory) -> None:
    """Write one directory per split. Sweeps are merged into the ego frame, so the rig has one radar and no poses."""
    sample_count = sum(len(dataset.names) for dataset in datasets)
    origin = Origin("prepare bevcar", source)
    outputs.check_dedicated(origin)
    split_directories = [outputs.path / dataset.split for dataset in datasets]
    earlier_paths = [path for path in outputs.list_outputs(origin) if any(map(path.is_relative_to, split_directories))]
    with (
        outputs.write(origin, earlier_paths) as staging,
        ProgressBar("writing", sample_count) as progress_bar,
    ):
        for dataset in datasets:
            last_indices = {scene: index for index, (scene, _) in enumerate(dataset.scene_frame_ids)}
            for index, (scene, frame) in enumerate(dataset.scene_frame_ids):
                scene_directory = staging.directory / dataset.split / scene
                calibration = _write_sample(dataset, index, scene_directory, frame)
                if index == last_indices[scene]:
                    text = yaml.safe_dump(calibration, sort_keys=False, default_flow_style=None)
                    (scene_directory / CALIBRATION_FILE_NAMES[0]).write_text(text, encoding="utf-8")
                progress_bar.advance()


def _write_sample(dataset: NuScenesDataset, index: int, scene_directory: Path, frame: str) -> dict[str, object]:
    """Write the images, the radar points and the labels, and return the contents of the calibration file."""

    def create_output_path(subdirectory: str, suffix: str) -> Path:
        (scene_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        return scene_directory / subdirectory / f"{frame}{suffix}"

    cameras = {}
    for name, reading in zip(dataset.cameras, dataset.get_camera_readings(index), strict=True):
        image_path = dataset.get_reading_path(reading)
        shutil.copyfile(image_path, create_output_path(name, image_path.suffix))
        camera = dataset.index.calibrations[reading["calibration"]]
        pose = dataset.sensors.get_ego_from_sensor(reading)
        stored_pose = {"translation": camera["pose"][:3].tolist(), "rotation": camera["pose"][3:].tolist()}
        cameras[name] = {
            "pose": stored_pose if np.array_equal(pose, pose_to_matrix(camera["pose"])) else pose.tolist(),
            "intrinsics": camera["intrinsics"].tolist(),
            "size": reading["size"].tolist() if all(reading["size"]) else None,
        }
        if camera["distortion"].any():
            cameras[name]["distortion"] = camera["distortion"].tolist()
        if dataset.sensors.conventions.distortion_model == "fisheye" and not camera["distortion"][4:].any():
            cameras[name]["distortion_model"] = "fisheye"
    ego_from_ref = dataset.get_ego_from_ref(index)
    front_pose = dataset.sensors.get_ego_from_sensor(dataset.get_camera_readings(index))[0]
    has_reference_camera = np.array_equal(ego_from_ref, front_pose)
    calibration: dict[str, object] = {
        "cameras": cameras,
        "radars": {ALL_RADARS: {"pose": np.eye(4).tolist()}},
        "reference": dataset.cameras[0] if has_reference_camera else None,
        "label_reach": dataset.grid.reach,
    }
    if not dataset.sensors.conventions.check_plausibility:
        calibration["check_plausibility"] = False
    if not has_reference_camera:
        ego_from_ref = Calibration.model_validate(calibration).ego_from_ref

    points = dataset.load_radar_points(index)
    rows = np.column_stack([points[:, :3], points[:, SHALLOW_COLUMNS]])
    np.savetxt(create_output_path(ALL_RADARS, ".csv"), rows, "%.9g", ",", header=",".join(RADAR_COLUMNS), comments="")

    labels, valid = dataset.rasterize_labels(index, ego_from_ref)
    masks = dict(zip(dataset.classes, labels, strict=True))
    if "vehicle" in dataset.classes:
        masks[IGNORE_VEHICLE_MASK] = ~valid
    for name, mask in masks.items():
        Image.fromarray(mask[::-1]).save(create_output_path(f"{LABELS_DIRECTORY}/{name}", ".png"))
    return calibration
