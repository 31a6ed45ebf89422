"""Times opening synthetic tables of trainval's size: 850 scenes, 34,000 samples and 2.6 M readings.

python benchmarks/bevcar_tables.py DIRECTORY    # writes it if it does not exist, then measures in new processes
"""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

from side_by_side import get_peak_memory_gb

from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.nuscenes.layout import CHANNELS, LIDAR, RADARS
from segwright.data.bevcar.nuscenes.tables import TABLE_NAMES
from segwright.data.bevcar.synthetic.sensors import SENSOR_POSES
from segwright.data.nuscenes_splits import get_official_scenes
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models.bevcar.config import BevModelConfig

SAMPLES_PER_SCENE = 40
READINGS_PER_SAMPLE = 6  # of each camera and radar
LIDAR_READINGS_PER_SAMPLE = 10
BOXES_PER_SAMPLE = 34
POSE = {"translation": [1.0, 2.0, 0.0], "rotation": [1.0, 0.0, 0.0, 0.0]}


def write_tables(root):
    tables = {name: [] for name in TABLE_NAMES}
    tables["log"] = [{"token": "log", "location": "boston-seaport"}]
    tables["category"] = [{"token": "car", "name": "vehicle.car"}]
    tables["instance"] = [{"token": "car", "category_token": "car"}]
    for channel in CHANNELS:
        tables["sensor"].append({"token": channel, "channel": channel})
        pose = {"translation": SENSOR_POSES[channel][:3].tolist(), "rotation": SENSOR_POSES[channel][3:].tolist()}
        tables["calibrated_sensor"].append({"token": channel, "sensor_token": channel, "camera_intrinsic": []} | pose)
        (root / "samples" / channel).mkdir(parents=True)
    for scene in (*get_official_scenes("train"), *get_official_scenes("val")):
        tables["scene"].append({"token": scene, "name": scene, "log_token": "log", "description": ""})
        previous_tokens = dict.fromkeys(CHANNELS, "")
        for timestamp in range(SAMPLES_PER_SCENE):
            sample = f"{len(tables['sample']):032x}"
            tables["sample"].append({"token": sample, "scene_token": scene, "timestamp": timestamp})
            box = {"sample_token": sample, "instance_token": "car", "size": [2, 4, 2], "visibility_token": "4"}
            tables["sample_annotation"] += [box | POSE] * BOXES_PER_SAMPLE
            for channel in CHANNELS:
                reading_count = LIDAR_READINGS_PER_SAMPLE if channel == LIDAR else READINGS_PER_SAMPLE
                for age in reversed(range(reading_count)):
                    token = f"{len(tables['ego_pose']):032x}"
                    name = f"samples/{channel}/{scene}__{channel}__{token}"
                    links = {"sample_token": sample, "ego_pose_token": token, "calibrated_sensor_token": channel}
                    fields = {
                        "is_key_frame": age == 0,
                        "filename": name,
                        "timestamp": timestamp,
                        "prev": previous_tokens[channel],
                    }
                    tables["sample_data"].append({"token": token} | links | fields)
                    tables["ego_pose"].append({"token": token} | POSE)
                    previous_tokens[channel] = token
                    if channel in RADARS or age == 0:
                        os.mknod(f"{root}/{name}")
    (root / "v1.0-trainval").mkdir()
    for name, rows in tables.items():
        (root / f"v1.0-trainval/{name}.json").write_text(json.dumps(rows))


def measure_opening(root):
    initial_peak_gb = get_peak_memory_gb()
    start_time = time.perf_counter()
    dataset = open_split(DataConfig(root=root), "train", BevModelConfig(task="object"))
    duration = time.perf_counter() - start_time
    print(f"{len(dataset.names):,} samples in {duration:.2f} s, {get_peak_memory_gb() - initial_peak_gb:.2f} GB more")
    index_bytes = sum(path.stat().st_size for path in dataset.index.directory.iterdir())
    print(f"a worker gets {len(pickle.dumps(dataset)) / 1e6:.0f} MB, and maps a shared {index_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if sys.argv[2:]:
        measure_opening(directory)
    else:
        if not directory.exists():
            write_tables(directory)
        for stage in ("first", "cached"):
            print(stage, flush=True)
            subprocess.run([sys.executable, *sys.argv, stage], check=True)
