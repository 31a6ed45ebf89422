"""The cases of event super-resolution, with each architecture as `finetune` sizes it."""

import faery
import numpy as np

from command_cases.case import (
    Case,
    Input,
    create_command_case,
    create_dataset_cases,
    create_demo_data,
    create_export_case,
    create_weights,
)
from segwright import load_predictor
from segwright.data.esr.streams import WRITABLE_SUFFIXES, Events, write_recording

SENSOR_SIZE = (90, 120)
VGA_SIZE = (480, 640)
CHUNK_LENGTH = 1000
ARCHITECTURE_SETTINGS = {"residual": [], "esr": [], "bmcnet": ["data.scale=4"]}


def generate_events(event_count, sensor_size, spread):
    """Return noise, and a cluster on a circular path whose deviation is the fraction `spread` of the sensor."""
    rng = np.random.default_rng(0)
    t = 1_700_000_000_000_000 + 2 * np.arange(event_count)
    angles = np.arange(event_count) / 50_000
    positions = 0.5 + 0.3 * np.stack([np.sin(angles), np.cos(angles)]) + rng.normal(0, spread, (2, event_count))
    positions = np.where(rng.random(event_count) < 0.02, rng.random((2, event_count)), positions % 1)
    y, x = (positions * np.array(sensor_size)[:, None]).astype(np.int16)
    return Events(x, y, t, rng.random(event_count) < 0.5)


def create_recording(name, small_count, sensor_size=SENSOR_SIZE, spread=0.3):
    def write_events(path, size_factor):
        events = generate_events(small_count * size_factor, sensor_size, spread)
        records = np.rec.fromarrays(events, names=Events._fields)
        if path.suffix in WRITABLE_SUFFIXES:
            write_recording(path, sensor_size, [events])
        elif path.suffix == ".es":
            packet = np.rec.fromarrays([events.t - events.t[0], events.x, events.y, events.p], faery.EVENTS_DTYPE)
            faery.file_encoder.events_to_file([packet], path, sensor_size[::-1], file_type="es")
        elif path.suffix == ".aedat":
            addresses = events.y.astype(np.int64) << 22 | events.x.astype(np.int64) << 12 | events.p << 11
            words = np.column_stack([addresses, events.t - events.t[0]]).astype(">u4")
            path.write_bytes(b"#!AER-DAT2.0\r\n#End Of ASCII Header\r\n" + words.tobytes())
        elif path.suffix == ".npz":
            np.savez(path, **events._asdict(), height=sensor_size[0], width=sensor_size[1])
        elif path.suffix == ".npy":
            np.save(path, records)
        else:
            np.savetxt(path, np.column_stack(events), "%d", ",", header="x,y,t,p", comments="")

    return Input(name, write_events, f"{small_count:,} events")


def predict_chunks(weights, path):
    predictor = load_predictor(weights)
    with np.load(path) as arrays:
        records = np.rec.fromarrays([arrays[name] for name in Events._fields], names=Events._fields)
    for start in range(0, len(records), CHUNK_LENGTH):
        predictor.predict(records[start : start + CHUNK_LENGTH], SENSOR_SIZE)
    predictor.flush()


SCENES = create_demo_data("esr", "scenes", 2)
RECORDING = create_recording("events.npz", 2000)
TRAINING_RECORDING = create_recording("training.h5", 100_000)
WEIGHTS = {
    name: create_weights("esr", name, "finetune", TRAINING_RECORDING, f"model.architecture={name}", *settings)
    for name, settings in ARCHITECTURE_SETTINGS.items()
}


def iterate_cases():
    yield from create_dataset_cases("esr", SCENES, WEIGHTS["residual"])
    size_settings = (f"stream.height={SENSOR_SIZE[0]}", f"stream.width={SENSOR_SIZE[1]}")
    for suffix in (*WRITABLE_SUFFIXES, ".aedat", ".es", ".npy", ".npz", ".csv"):
        recording = create_recording(f"long{suffix}", 100_000)
        arguments = ("prepare", "esr", recording, "prepared", *size_settings)
        yield create_command_case(f"`prepare`, `{suffix}`", *arguments)
    cluster = create_recording("cluster.h5", 5000, VGA_SIZE, spread=0.01)
    label = "`predict`, `residual`, concentrated events at 640×480"
    yield create_command_case(label, "predict", "esr", WEIGHTS["residual"], cluster, "--out", "predicted")
    for name, weights in WEIGHTS.items():
        target = create_recording("target.h5", 10_000)
        yield create_command_case(f"`evaluate`, `{name}`", "evaluate", "esr", weights, target, "--out", "scored")
        yield create_command_case(f"`predict`, `{name}`", "predict", "esr", weights, RECORDING, "--out", "predicted")
        yield Case(f"predictor, `{name}`", predict_chunks, (weights, RECORDING))
        yield create_export_case(f"`{name}`", weights)


def iterate_startup_inputs():
    for name, weights in WEIGHTS.items():
        yield f"`{name}`", weights, create_recording("short.h5", 1000, (45, 80))
