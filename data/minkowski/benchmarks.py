"""Constants of the point cloud benchmarks.

They are ScanNet v2 (Dai et al., 2017), S3DIS (Armeni et al., 2016), Synthia 4D (Choy et al., 2019), SemanticKITTI
(Behley et al., 2019), nuScenes-lidarseg (Fong et al., 2022) and Semantic3D (Hackel et al., 2017).
"""

import re
from pathlib import Path

from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.layouts import find_s3dis_annotations, get_scene_path, is_kitti_scan
from segwright.data.minkowski.nuscenes import find_nuscenes_scan
from segwright.data.nuscenes_splits import get_official_scenes

# NYU40 id → class name and the benchmark's color
_SCANNET_CLASSES = {
    1: ("wall", "aec7e8"),
    2: ("floor", "98df8a"),
    3: ("cabinet", "1f77b4"),
    4: ("bed", "ffbb78"),
    5: ("chair", "bcbd22"),
    6: ("sofa", "8c564b"),
    7: ("table", "ff9896"),
    8: ("door", "d62728"),
    9: ("window", "c5b0d5"),
    10: ("bookshelf", "9467bd"),
    11: ("picture", "c49c94"),
    12: ("counter", "17becf"),
    14: ("desk", "f7b6d2"),
    16: ("curtain", "dbdb8d"),
    24: ("refrigerator", "ff7f0e"),
    28: ("shower curtain", "9edae5"),
    33: ("toilet", "2ca02c"),
    34: ("sink", "708090"),
    36: ("bathtub", "e377c2"),
    39: ("otherfurniture", "5254a3"),
}
SCANNET_COLORS = {name: tuple(bytes.fromhex(color)) for name, color in _SCANNET_CLASSES.values()}
SCANNET_SCAN_PATTERN = re.compile(r"(?P<scan_id>scene(?P<scene>\d{4})_\d\d)(_vh_clean_2)?")
SCANNET_FIRST_TEST_SCENE = 707
_VAL_SCENE_TABLE = """
11 15 19 25 30 46 50 63 64 77 81 84 86 88 95 100 131 139 144 146 149 153 164 169 187 193 196 203 207 208
217 221 222 231 246 249 251 256 257 277 278 300 304 307 314 316 328 329 334 338 342 343 351 353 354 355 356 357 377 378
382 389 406 412 414 423 426 427 430 432 435 441 458 461 462 474 488 490 494 496 500 518 527 535 549 550 552 553 558 559
565 568 574 575 578 580 583 591 593 595 598 599 606 607 608 609 616 618 621 629 633 643 644 645 647 648 651 652 653 655
658 660 663 664 665 670 671 678 684 685 686 689 690 693 695 696 697 699 700 701 702 704"""
SCANNET_VAL_SCENES = frozenset(map(int, _VAL_SCENE_TABLE.split()))

S3DIS_CLASS_NAMES = (
    *("clutter", "beam", "board", "bookcase", "ceiling", "chair", "column"),
    *("door", "floor", "sofa", "stairs", "table", "wall", "window"),
)
POINTCEPT_S3DIS_CLASS_NAMES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
PTV3_S3DIS_CLASSES = {label: "clutter" if name == "stairs" else name for label, name in enumerate(S3DIS_CLASS_NAMES)}
_SYNTHIA_CLASSES = {
    2: "building",
    3: "road",
    4: "sidewalk",
    5: "fence",
    6: "vegetation",
    7: "pole",
    8: "car",
    9: "traffic sign",
    10: "pedestrian",
    11: "bicycle",
    12: "lane marking",
    15: "traffic light",
}
SYNTHIA_SEQUENCE_PATTERN = re.compile(r"SYNTHIA-SEQS-(?P<sequence>\d\d)-(?P<weather>\w+)")

# Evaluated class → the labels that it merges. SemanticKITTI's labels from 252 are moving objects.
_SEMANTIC_KITTI_LABELS = {
    "car": (10, 252),
    "bicycle": (11,),
    "other-vehicle": (13, 16, 20, 256, 257, 259),
    "motorcycle": (15,),
    "truck": (18, 258),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_NUSCENES_LABELS = {
    "pedestrian": (2, 3, 4, 6),
    "barrier": (9,),
    "traffic_cone": (12,),
    "bicycle": (14,),
    "bus": (15, 16),
    "car": (17,),
    "construction_vehicle": (18,),
    "motorcycle": (21,),
    "trailer": (22,),
    "truck": (23,),
    "driveable_surface": (24,),
    "other_flat": (25,),
    "sidewalk": (26,),
    "terrain": (27,),
    "manmade": (28,),
    "vegetation": (30,),
}
SEMANTIC_KITTI_CLASSES = dict(sorted((label, name) for name, ids in _SEMANTIC_KITTI_LABELS.items() for label in ids))
SEMANTIC_KITTI_IGNORED_LABELS = (0, 1, 52, 99)
NUSCENES_CLASSES = dict(sorted((label, name) for name, ids in _NUSCENES_LABELS.items() for label in ids))
_NUSCENES_CHALLENGE_ORDER = (
    *("barrier", "bicycle", "bus", "car", "construction_vehicle", "motorcycle", "pedestrian", "traffic_cone"),
    *("trailer", "truck", "driveable_surface", "other_flat", "sidewalk", "terrain", "manmade", "vegetation"),
)
NUSCENES_IGNORED_LABELS = (0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31)
SEMANTIC3D_CLASSES = {
    1: "man-made terrain",
    2: "natural terrain",
    3: "high vegetation",
    4: "low vegetation",
    5: "buildings",
    6: "hard scape",
    7: "scanning artefacts",
    8: "cars",
}
_KITTI_VAL_SEQUENCE = 8
_KITTI_TEST_SEQUENCES = range(11, 22)

SCANNET = DataConfig().apply_overrides(
    {
        "classes": {label: name for label, (name, _) in _SCANNET_CLASSES.items()},
        "voxel": 0.02,
        "features": "colour",
        "augment": {"elastic": [(0.2, 0.4), (0.8, 1.6)], "tilt": 180 / 64, "voxel_limit": 1_200_000},
    }
)
S3DIS = DataConfig().apply_overrides(
    {
        "classes": {label: name for label, name in enumerate(S3DIS_CLASS_NAMES) if name != "stairs"},
        "voxel": 0.05,
        "features": "colour,position",
        "augment": {"crop": 4, "crop_shift": (0.2, 0.2, 0.05), "tilt": 180 / 32},
        "augment.colour_shift": 0.05,
        "augment.colour_noise": 0.005,
    }
)
SYNTHIA = DataConfig().apply_overrides(
    {
        "classes": _SYNTHIA_CLASSES,
        "voxel": 15,
        "up": "y",
        "features": "colour",
        "thin": 7.5,
        "eval_crop": 2500,
        "augment": {"crop": 1800, "crop_shift": (0.1, 0, 0.1), "voxel_limit": 1_200_000},
    }
)

# Point Transformer V3. Lengths are in meters: Utonia's scale of 0.5 is part of `xyz_per_voxel`.
_PTV3 = DataConfig().apply_overrides(
    {
        "sampling": "point",
        "unit": "m",
        "augment": {"rotation_probability": 0.5, "flip": 1, "jitter": 0.005, "shift": 0, "mix": 0.8},
    }
)
PTV3_NUSCENES = _PTV3.apply_overrides(
    {
        "classes": NUSCENES_CLASSES,
        "class_order": _NUSCENES_CHALLENGE_ORDER,
        "ignore": NUSCENES_IGNORED_LABELS,
        "voxel": 0.05,
        "xyz_per_voxel": 0.05,
        "centre": False,
        "features": "xyz",
        "fields": "intensity",
        "field_scaling": {"intensity": (0, 255)},
        "augment.dropout": 0,
    }
)
_PTV3_ROOMS = _PTV3.apply_overrides(
    {
        "voxel": 0.02,
        "features": "colour,normal",
        "colour_range": (-1, 1),
        "augment": {"tilt": 180 / 64, "colour_shift": 0.05},
    }
)
PTV3_SCANNET = _PTV3_ROOMS.apply_overrides(
    {"classes": SCANNET.classes, "augment": {"elastic": SCANNET.augment.elastic, "sphere_voxels": 102_400}}
)
PTV3_S3DIS = _PTV3_ROOMS.apply_overrides(
    {
        "classes": PTV3_S3DIS_CLASSES,
        "class_order": POINTCEPT_S3DIS_CLASS_NAMES,
        "augment": {"sphere_fraction": 0.6, "sphere_voxels": 204_800},
    }
)
SONATA_SCANNET = PTV3_SCANNET.apply_overrides(
    {"features": "xyz,colour,normal", "colour_range": (0, 1), "augment.dropout": 1}
)
UTONIA_SCANNET = SONATA_SCANNET.apply_overrides({"xyz_per_voxel": 0.01, "normals": "read"})
# Concerto's outdoor encoder takes driving scans in the sensor's frame, scaled by 0.2.
CONCERTO_OUTDOOR = UTONIA_SCANNET.apply_overrides({"voxel": 0.05, "centre": False})


def get_official_splits(path: Path) -> set[str] | None:
    """Return the names of the benchmark splits that contain `path`, or None if no benchmark names a file that way."""
    if path.suffix.lower() == ".bin":
        return _get_lidar_splits(path)
    path = path.parent if find_s3dis_annotations(path) else get_scene_path(path)
    scan_match = SCANNET_SCAN_PATTERN.fullmatch(path.stem)
    if scan_match:
        scene = int(scan_match["scene"])
        if scene >= SCANNET_FIRST_TEST_SCENE:
            return {"test"}
        return {"val" if scene in SCANNET_VAL_SCENES else "train", "trainval"}
    area = path.parent.name
    if re.fullmatch(r"Area_[1-6]", area):
        complement_splits = {f"not_Area_{number}" for number in range(1, 7)} - {f"not_{area}"}
        standard_splits = {"val", "test"} if area == "Area_5" else {"train"}
        return {area} | complement_splits | standard_splits
    sequence_match = SYNTHIA_SEQUENCE_PATTERN.fullmatch(path.parent.parent.name)
    if sequence_match:
        sequence_split = {"05": "val", "06": "test"}.get(sequence_match["sequence"], "train")
        weather_split = {"FOG": "val", "SPRING": "test", "SUNSET": "test"}.get(sequence_match["weather"], "train")
        splits = {f"{sequence_split}_raw"}
        if weather_split == sequence_split:
            splits.add(sequence_split)
        return splits
    return None


def _get_lidar_splits(path: Path) -> set[str] | None:
    if is_kitti_scan(path) and path.parent.parent.parent.name == "sequences":
        sequence = int(path.parent.parent.name)
        if sequence in _KITTI_TEST_SEQUENCES:
            return {"test"}
        if sequence < _KITTI_TEST_SEQUENCES.start:
            return {"val" if sequence == _KITTI_VAL_SEQUENCE else "train", "trainval"}
    scan = find_nuscenes_scan(path)
    if scan is None:
        return None
    if scan.version == "test":
        return {"test"}
    for split in ("train", "val"):
        if scan.scene_name in get_official_scenes(split, scan.version):
            return {split, "trainval"}
    return None


def is_synthia_frame(path: Path) -> bool:
    """Return whether `path` is in a subdirectory of a Synthia sequence."""
    return SYNTHIA_SEQUENCE_PATTERN.fullmatch(path.parent.parent.name) is not None


def get_synthia_pose_path(frame_path: Path) -> Path:
    """Return the path of the camera pose file of a Synthia frame."""
    return frame_path.parent.parent / "CameraParams/Stereo_Right/Omni_F" / f"{frame_path.stem}.txt"
