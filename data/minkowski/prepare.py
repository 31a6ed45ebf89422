"""Conversion of the raw ScanNet, S3DIS and Synthia 4D downloads to PLY files."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.config import Config
from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.logging import log
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.listing import list_files
from segwright.data.minkowski.benchmarks import get_synthia_pose_path, is_synthia_frame
from segwright.data.minkowski.cloud import PointCloud
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.normals import estimate_normals
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.ply import read_ply, write_ply
from segwright.data.minkowski.readers.s3dis import IGNORE_LABEL, read_s3dis_annotations
from segwright.data.minkowski.voxelize import voxelize
from segwright.data.preparation import PreparationJob, run_preparation_jobs

MAX_NYU40_ID = 40
S3DIS_CELL_SIZE = 0.01
NORMAL_VOXEL_SIZE = 0.02


class _Loader(NamedTuple):
    source_paths: list[Path]
    load_cloud: Callable[[], PointCloud]


type _Loaders = dict[Path, _Loader]  # by relative output path


class PrepareConfig(Config):
    poses: Path | None = None
    """The SYNTHIA download with the camera poses, which 4D models need. The default is the source directory."""
    normals: bool | None = None
    """Whether to store normals: those of ScanNet's meshes, and estimates for S3DIS. By default only a mesh's, and an
    existing file keeps its fields."""


def prepare_dataset(source: Path, outputs: OutputDirectory, config: PrepareConfig) -> str:
    """Convert the download in `source`, and return a summary. A second call keeps what is up to date."""
    if not source.is_dir():
        raise UserError(f"{source}: no such directory. Expected an unpacked download of ScanNet, S3DIS or Synthia 4D.")
    for dataset_name, find_clouds in _CLOUD_FINDERS.items():
        loaders = find_clouds(source)
        if loaders:
            if config.normals and dataset_name == "Synthia 4D":
                raise UserError(f"{source}: normals=true applies only to ScanNet and S3DIS. Remove that setting.")
            jobs = [_plan_cloud(outputs.path / file, loader, config) for file, loader in loaders.items()]
            if dataset_name == "Synthia 4D":
                jobs += _plan_synthia_poses(list(loaders), (config.poses or source).expanduser(), outputs.path)
            run_preparation_jobs(jobs, outputs, Origin("prepare minkowski", source))
            return f"{outputs.path}: {len(loaders):,} clouds of {dataset_name}"
    raise UserError(
        f"{source}: is not a supported download. Expected ScanNet's scans/, S3DIS's Area_1/ or Synthia's "
        "SYNTHIA-SEQS-… there. Other point clouds need no preparation."
    )


def _plan_cloud(path: Path, loader: _Loader, config: PrepareConfig) -> PreparationJob:
    with_normals = config.normals
    if with_normals is None:
        with suppress(UserError):  # a file that exists keeps its fields, so that the runs on it can resume
            with_normals = "nx" in read_ply(path).columns
    settings = () if config.normals is None else (f"normals={config.normals}",)
    return PreparationJob(path, loader.source_paths, partial(_write_cloud, loader, with_normals), settings)


def _write_cloud(loader: _Loader, with_normals: bool | None, path: Path) -> None:
    cloud = loader.load_cloud()
    normals = None if with_normals is False else cloud.normals
    if with_normals and normals is None:
        normals = estimate_normals(cloud.points, NORMAL_VOXEL_SIZE)
    write_ply(path, cloud.points, cloud.gather_colors(np.arange(len(cloud.points))), cloud.labels, normals=normals)


def _find_scannet_scans(source: Path) -> _Loaders:
    loaders: _Loaders = {}
    for split, subdirectory in {"train": "scans", "test": "scans_test"}.items():
        for directory in sorted(source.glob(f"{subdirectory}/scene*/")):
            load_cloud = partial(_read_scannet_scan, directory, split == "train")
            loaders[Path(split, f"{directory.name}.ply")] = _Loader(sorted(directory.glob("*.ply")), load_cloud)
    return loaders


def _read_scannet_scan(directory: Path, has_labels: bool) -> PointCloud:
    mesh_path = directory / f"{directory.name}_vh_clean_2.ply"
    label_path = directory / f"{directory.name}_vh_clean_2.labels.ply"
    cloud = read_cloud(mesh_path, DataConfig(), with_labels=False, with_normals=True)
    if not has_labels:
        return replace(cloud, labels=np.zeros_like(cloud.labels))
    labels = read_cloud(label_path, DataConfig(), with_labels=True).labels
    if len(labels) != len(cloud.points):
        raise UserError(
            f"{label_path}: expected {len(cloud.points):,} vertices as in {mesh_path.name}, got {len(labels):,}. "
            "Download both files again."
        )
    is_invalid = (labels < 0) | (labels > MAX_NYU40_ID)
    if is_invalid.any():
        invalid_ids = format_list(np.unique(labels[is_invalid]).tolist())
        log.warning(f"{label_path}: {is_invalid.sum():,} vertices with the ids {invalid_ids} become unlabelled.")
    return replace(cloud, labels=np.where(is_invalid, 0, labels))


def _find_s3dis_rooms(source: Path) -> _Loaders:
    loaders: _Loaders = {}
    for directory in sorted(source.glob("Area_*/*/Annotations/")) or sorted(source.glob("*/Area_*/*/Annotations/")):
        room = directory.parent
        loader = _Loader(sorted(directory.rglob("[!.]*")), partial(_read_s3dis_room, directory))
        loaders[Path(room.parent.name, f"{room.name}.ply")] = loader
    return loaders


def _read_s3dis_room(annotation_directory: Path) -> PointCloud:
    cloud = read_s3dis_annotations(annotation_directory)
    with wrap_read_errors(annotation_directory, "an S3DIS room"):
        grid = voxelize(cloud.points, S3DIS_CELL_SIZE)
    order = grid.first_point_indices.argsort()
    labels = grid.pool_labels(cloud.labels, IGNORE_LABEL)[order]
    return replace(cloud.select(grid.first_point_indices[order]), labels=labels)


def _find_synthia_frames(source: Path) -> _Loaders:
    files = filter(is_synthia_frame, list_files(source, [".ply"]))
    return {
        Path(*file.parts[-3:]): _Loader(
            [source / file], partial(read_cloud, source / file, DataConfig(), with_labels=True)
        )
        for file in files
    }


def _plan_synthia_poses(frame_files: list[Path], pose_root: Path, output_directory: Path) -> list[PreparationJob]:
    jobs = []
    missing_files = []
    for file in dict.fromkeys(map(get_synthia_pose_path, frame_files)):
        pose_path = pose_root / file
        if pose_path.exists():
            jobs.append(PreparationJob(output_directory / file, [pose_path], partial(_copy_pose, pose_path)))
        elif not (output_directory / file).exists():
            missing_files.append(file)
    if missing_files:
        log.warning(
            f"{pose_root}: {len(missing_files):,} pose files are missing, such as {missing_files[0]}. "
            "4D models need them: set poses= to the SYNTHIA download."
        )
    return jobs


def _copy_pose(source_path: Path, path: Path) -> None:
    with wrap_read_errors(source_path, "a camera pose"):
        text = source_path.read_text(encoding="utf-8-sig")
    path.write_text(text, encoding="utf-8")


_CLOUD_FINDERS = {"ScanNet": _find_scannet_scans, "S3DIS": _find_s3dis_rooms, "Synthia 4D": _find_synthia_frames}
