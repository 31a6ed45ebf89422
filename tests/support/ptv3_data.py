"""Tiny Point Transformers in the authors' file layouts, and generated data in the layouts of their benchmarks."""

import json

import numpy as np
import plyfile
import torch

from segwright.data.minkowski.readers.ply import write_ply
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.network import PointTransformer
from support.point_files import generate_tile, write_array
from support.pointcept import write_encoder_files

TINY_SIZES = {"width": 0.0625, "encoder_depths": (1,) * 5, "decoder_depths": (1,) * 4}
GRID_SIZE = 20


def create_tiny_state(in_channels, class_count, **settings):
    torch.manual_seed(0)
    config = PointTransformerConfig(**TINY_SIZES, **settings)
    return PointTransformer(config, in_channels, class_count).state_dict()


def write_tiny_model(path, in_channels=6, class_count=20):
    """Write a whole model as Pointcept's training does, and return `path`."""
    torch.save({"state_dict": create_tiny_state(in_channels, class_count)}, path)
    return path


def write_tiny_encoder(directory, variant="sonata"):
    """Write an encoder and its head for ScanNet's classes, and return both paths."""
    return write_encoder_files(create_tiny_state(9, 20, variant=variant, decoder=False), directory, variant)


def generate_surface(seed):
    """Return the points, colors, NYU40 labels and upward faces of a bumpy 30 cm square, with about 2 points a voxel."""
    rng = np.random.default_rng(seed)
    cells = np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1).T
    ground_points = 0.015 * cells + rng.uniform(0, 0.002, cells.shape)
    points = np.column_stack([ground_points, 0.03 * np.sin(15 * ground_points[:, 0])]) + np.array([1, 2, 3])
    corners = np.flatnonzero((cells < GRID_SIZE - 1).all(1))[:, None]
    faces = (corners + np.array([0, GRID_SIZE, 1, 1, GRID_SIZE, GRID_SIZE + 1])).reshape(-1, 3)
    colors = rng.integers(0, 256, points.shape).astype(np.uint8)
    return points.astype(np.float32), colors, np.where(cells[:, 0] < GRID_SIZE / 2, 1, 2), faces


def write_raw_scannet(root):
    """Write two training scans and three validation scans, with the other files of the download."""
    for seed, scene in enumerate((0, 1, 11, 15, 19)):
        directory = root / f"scans/scene{scene:04}_00"
        directory.mkdir(parents=True)
        points, colors, labels, faces = generate_surface(seed)
        vertices = np.rec.fromarrays([*points.T, *colors.T], names="x,y,z,red,green,blue")
        face_records = np.rec.fromarrays([faces], [("vertex_indices", "i4", (3,))])
        elements = [plyfile.PlyElement.describe(vertices, "vertex"), plyfile.PlyElement.describe(face_records, "face")]
        for suffix in ("_vh_clean.ply", "_vh_clean_2.ply"):
            plyfile.PlyData(elements).write(directory / f"{directory.name}{suffix}")
        write_ply(directory / f"{directory.name}_vh_clean_2.labels.ply", points, np.zeros_like(colors), labels)
        (directory / f"{directory.name}.txt").write_text(
            "axisAlignment = 1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1\nfx_color = 9\n"
        )
    (root / "scannetv2-labels.combined.tsv").write_text("id\traw_category\n1\twall\n")
    return root


def write_raw_s3dis(root):
    """Write a room in area 1 and in area 5. Each has 200 points of floor, and 200 of stairs."""
    for area in (1, 5):
        room = root / f"Area_{area}/copyRoom_1"
        (room / "Annotations").mkdir(parents=True)
        points, colors, labels, _ = generate_surface(area)
        rows = np.hstack([points, colors])
        np.savetxt(room / "copy_Room_1.txt", rows)
        np.savetxt(room / "Annotations/floor_1.txt", rows[labels == 1])
        np.savetxt(room / "Annotations/stairs_1.txt", rows[labels == 2])
        (room.parent / f"Area_{area}_alignmentAngle.txt").write_text("## Global alignment angle\ncopyRoom_1 90\n")
    (root / "ReadMe.txt").write_text("Stanford Large-Scale 3D Indoor Spaces Dataset\n")
    return root


def write_pointcept_scenes(root, names, class_indices):
    """Write a scene for each of `names`, with upward normals and the two `class_indices`."""
    for seed, name in enumerate(names):
        points, colors, labels, _ = generate_surface(seed)
        arrays = {"coord": points, "color": colors, "normal": np.tile([0, 0, 1.0], (len(points), 1))}
        for stem, array in (arrays | {"segment": np.take(class_indices, labels - 1)}).items():
            write_array(root / name / f"{stem}.npy", array)
    return root


def write_nuscenes(root):
    """Write two training scans and a validation scan, with lidarseg's ids of a road and a car."""
    tables = {"scene": [], "sample": [], "sample_data": []}
    for seed, scene in enumerate(["scene-0061", "scene-0553", "scene-0103"]):
        points, colors, labels = generate_tile(seed, 300, labels=(24, 17))
        filename = f"samples/LIDAR_TOP/n008__LIDAR_TOP__{seed}.pcd.bin"
        write_array(root / filename, np.column_stack([points, colors[:, 0], np.ones(len(points))]).astype("<f4"))
        write_array(root / f"lidarseg/v1.0-mini/{seed}_lidarseg.bin", labels.astype(np.uint8))
        tables["scene"].append({"token": scene, "name": scene})
        tables["sample"].append({"token": scene, "scene_token": scene})
        reading = {"token": str(seed), "sample_token": scene, "filename": filename, "is_key_frame": True}
        tables["sample_data"].append(reading)
    (root / "v1.0-mini").mkdir()
    for name, rows in tables.items():
        (root / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))
    return root
