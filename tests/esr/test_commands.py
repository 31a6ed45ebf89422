"""The commands `prepare`, `evaluate` and `predict`, and the training script."""

import random
import shutil
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from segwright import models
from segwright.data.esr.config import DataConfig
from segwright.data.esr.splits import RecordingSource
from segwright.data.esr.streams import StreamConfig, write_recording
from segwright.data.splits import resolve_splits
from support import split_data
from support.commands import invoke_cli, read_metrics, read_outcome, run_evaluate_command, run_process
from support.events import RECORDED, UNIX_TIME, read_recording, write_moving_bar

UPSTREAM_YAML = """
experiment: test
SEQN: &SEQN 3
model: {name: DeepRecurrNet, args: {inch: 2, basech: 1, num_frame: *SEQN}}
optimizer: {name: SGD, args: {lr: !!float 1e-3, momentum: 0.9}}
lr_scheduler: {name: ExponentialLR, args: {gamma: 0.5}}
trainer:
    output_path: /path/to/output
    epoch_based_train: {enabled: True, epochs: 9, save_period: 1, train_log_step: 9, valid_log_step: 9, valid_step: 1}
    iteration_based_train: {enabled: False, iterations: !!float 100e+8}
    monitor: max valid_loss
    early_stop: 1
    vis: {enabled: True, train_img_writer_num: 20}
train_dataloader:
    path_to_datalist_txt: list.txt
    batch_size: 2
    dataset: &DATA
        {scale: 2, ori_scale: down4, need_gt_frame: True, need_gt_events: True, mode: events, window: 512,
         sliding_window: 256, hot_filter: {enabled: False},
         sequence: {sequence_length: 3, seqn: *SEQN, step_size: null}}
valid_dataloader: {path_to_datalist_txt: list.txt, batch_size: 2, shuffle: False, dataset: *DATA}
"""


@pytest.mark.parametrize(
    "settings",
    [
        ["output.format=h5"],
        ["output.format=aedat4", "data.window=700", "data.overlap=100"],
        ["output.format=raw", "data.mode=time", "data.window=0.04"],
    ],
)
def test_predict_doubles_the_resolution(settings, blur_weights, tmp_path):
    path = write_moving_bar(tmp_path / "bar é.aedat4")
    output = invoke_cli("predict", "esr", blur_weights, path, "--out", tmp_path / "out", *settings)
    assert "6,000 events of 40×24 became" in output
    size, (x, y, t, p) = read_recording(next(tmp_path.glob("out/events/bar é.*")))
    assert size == (48, 80)
    assert len(t) == pytest.approx(4 * 6000, rel=0.35)
    assert UNIX_TIME <= t[0] < UNIX_TIME + 1000
    assert UNIX_TIME + 599_000 < t[-1] <= UNIX_TIME + 600_000
    assert np.histogram(t, 10)[0].min() > len(t) / 20  # no time interval is missing
    assert abs(np.mean(x - (t - UNIX_TIME) * 80 / 600_000)) < 2
    assert np.mean(p == (y < 24)) > 0.9
    assert Image.open(tmp_path / "out/animations/bar é.gif").n_frames > 5


@pytest.mark.slow
def test_predict_uses_constant_memory(blur_weights, tmp_path):
    peak_bytes = []
    for count in (400_000, 2_000_000):
        path = write_moving_bar(tmp_path / f"{count}.dat", count, (16, 16))
        tracemalloc.start()
        invoke_cli(
            "predict", "esr", blur_weights, path, "--out", tmp_path / "out", "data.window=5000", "output.format=dat"
        )
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


def test_predict_handles_short_empty_and_sizeless_recordings(blur_weights, tmp_path):
    (tmp_path / "in").mkdir()
    write_recording(tmp_path / "in/empty.h5", (8, 8), [])
    (tmp_path / "in/few.csv").write_text("t [us],x,y,p\n5,1,1,1\n7,2,2,0\n9,99,2,0\n")
    (tmp_path / "in/notes.txt").write_text("Recorded in the hall.\n")
    arguments = "predict", "esr", blur_weights, tmp_path / "in", "--out", tmp_path / "out"
    assert "few.csv: it does not store its sensor size" in invoke_cli(*arguments, status=2)
    output = invoke_cli(*arguments, "stream.width=8", "stream.height=8")
    assert "empty: 0 events" in output
    assert "few: 2 events" in output
    assert "dropped: 1" in output


def test_prepare_copies_eventzoom_and_samples_its_lists(tmp_path):
    source = tmp_path / "in"
    output_directory = tmp_path / "out"
    with h5py.File(RECORDED / "zoom.h5", locking=False) as expected:
        for directory_name, level in {"ev_hr": "ori", "ev_lr_1": "down2", "ev_llr_1": "down4"}.items():
            directory = source / "data" / directory_name
            directory.mkdir(parents=True)
            t, x, y, p = (expected[f"{level}_events/{column}"][:2000] for column in ("ts", "xs", "ys", "ps"))
            for index, stem in enumerate("cabde"):  # of different lengths, since copies would share a list
                rows = np.c_[t, x, y, p > 0][index:]
                np.savetxt(directory / f"{stem}.txt", rows, "%.17g", header="222 124", comments="")
        assert "train.txt has 4, valid.txt has 1" in invoke_cli("prepare", "esr", source, output_directory)
        with h5py.File(output_directory / "c.h5") as actual:
            for level in ("ori", "down4", "down8"):
                for column in ("ts", "xs", "ys", "ps"):
                    key = f"{level}_events/{column}"
                    np.testing.assert_array_equal(actual[key], expected[key][:2000], strict=True)
    modification_time = (output_directory / "c.h5").stat().st_mtime_ns
    invoke_cli("prepare", "esr", source, output_directory, "lists.num=2", "lists.valid_num=2")
    assert (output_directory / "c.h5").stat().st_mtime_ns == modification_time
    names = [f"{stem}.h5" for stem in "abcde"]
    train_names = random.Random(123).sample(names, 2)
    val_names = random.Random(123).sample(sorted(set(names) - set(train_names)), 2)
    assert (output_directory / "train.txt").read_text().split() == train_names
    assert (output_directory / "valid.txt").read_text().split() == val_names


def test_prepare_simulates_each_level_from_frames(tmp_path):
    for sequence in ("parkour/240/parkour", "edge/edge/240", "edge/edge/30"):
        (tmp_path / "in" / sequence).mkdir(parents=True)
        for index in (8, 9, 10):  # a red edge that moves right
            frame = np.full((72, 128, 3), 60, np.uint8)
            frame[:, : 4 * index, 0] = 255
            Image.fromarray(frame).save(tmp_path / "in" / sequence / f"{index}.png")
    (tmp_path / "in/parkour/240/parkour.txt").write_text('0 10 20 30 40 1 0 0 0 "person"\n')
    invoke_cli("prepare", "esr", tmp_path / "in", tmp_path / "out", "levels=8,16")
    assert (tmp_path / "out/train.txt").read_text() == "edge.h5\n"
    assert (tmp_path / "out/test.txt").read_text() == "parkour.h5\n"
    with h5py.File(tmp_path / "out/edge.h5") as file:
        assert file.attrs["sensor_resolution"].tolist() == [720, 1280]
        assert file["ori_images/image000000002"][0, 0].tolist() == [60, 60, 255]
        events = file["down8_events"]
        assert len(events["ts"]) == pytest.approx(4 * len(file["down16_events/ts"]), rel=0.3)
        assert np.mean(events["xs"]) == pytest.approx(36 * 10 / 8, abs=1)
        assert np.mean(events["ps"]) > 0.9
        assert 0 < events["ts"][0] < events["ts"][-1] <= 2 / 240


def test_prepare_keeps_explicit_splits_and_existing_files(tmp_path):
    for name in ("train/a", "train/b", "val/c", "test/d"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_moving_bar(tmp_path / f"in/{name}.dat")
    (tmp_path / "in/train/times.txt").write_text("0.1\n0.2\n0.3\n0.4\n")
    output_directory = tmp_path / "out"
    invoke_cli("prepare", "esr", tmp_path / "in", output_directory)
    lists = [sorted((output_directory / f"{name}.txt").read_text().split()) for name in ("train", "valid", "test")]
    assert lists == [["train/a.h5", "train/b.h5"], ["val/c.h5"], ["test/d.h5"]]
    user_path = write_moving_bar(output_directory / "user.h5")
    contents = user_path.read_bytes()
    assert "Name a new directory" in invoke_cli("prepare", "esr", user_path, output_directory, status=2)
    assert user_path.read_bytes() == contents


def test_validation_files_inside_the_root_are_excluded_from_training(tmp_path):
    (tmp_path / "val_root").mkdir()
    train_path = write_moving_bar(tmp_path / "a.dat")
    split_data.write_recording(tmp_path / "val_root", "b", content=0)
    val_path = tmp_path / "val_root/b.npz"
    config = DataConfig(root=tmp_path, val_root=tmp_path / "val_root")
    splits = resolve_splits(RecordingSource(config, StreamConfig(), tmp_path), config)
    assert splits.train.samples == [train_path]
    assert splits.val.samples == [val_path]


def test_single_recording_trains_and_evaluates_without_preparation(tmp_path):
    path = write_moving_bar(tmp_path / "bar.aedat4")
    run_directory = tmp_path / "run"
    settings = "model.basech=2", "train.steps=2", "data.density=0.3"
    run_process(sys.executable, "train/esr.py", "finetune", "--data", path, "--out", run_directory, *settings)
    result = run_evaluate_command("esr", run_directory, path)
    assert result["protocol"]["split"] == "the end of bar.aedat4"
    assert result["scores"]["mse"] == pytest.approx(read_metrics(run_directory)[-1]["val/mse"], rel=1e-5)
    assert "lpips" not in result["scores"]
    assert "cannot be fetched" in result["protocol"]["lpips"]
    assert result["scores"]["scaled_bicubic_mse"] < result["scores"]["zeros_mse"]
    assert run_evaluate_command("esr", run_directory, path, "data.most_windows=1000")["scores"] == result["scores"]
    assert run_evaluate_command("esr", run_directory, path, "data.most_windows=6")["samples"] == 4
    invoke_cli("prepare", "esr", path, tmp_path / "prepared")
    full_result = run_evaluate_command("esr", run_directory, path, "--split", "all")
    assert full_result["samples"] > 4 * result["samples"]
    assert run_evaluate_command("esr", run_directory, tmp_path / "prepared")["scores"] == result["scores"]
    image_tags = EventAccumulator(str(run_directory / "tensorboard")).Reload().Tags()["images"]
    assert sorted(image_tags) == ["train/counts", "val/overview"]


def test_upstream_yaml_with_epochs_stops_early(tmp_path):
    (tmp_path / "list.txt").write_bytes(f"\ufeff{RECORDED / 'zoom.h5'}\r\n\r\n".encode())
    shutil.copyfile(RECORDED / "zoom.h5", tmp_path / "other.h5")
    with h5py.File(tmp_path / "other.h5", "r+") as file:
        file["ori_events/ps"][0] *= -1
    (tmp_path / "other.txt").write_text("other.h5")
    (tmp_path / "run.yml").write_text("other.txt".join(UPSTREAM_YAML.rsplit("list.txt", 1)))
    run_process(sys.executable, "-m", "segwright.train.esr", "run.yml", "--out", "run", cwd=tmp_path)
    assert read_outcome(tmp_path / "run") == {"outcome": "finished", "step": 6, "reason": "train.early_stop"}
    assert [row["step"] for row in read_metrics(tmp_path / "run") if "val/loss" in row] == [2, 4, 6]
    assert models.read_checkpoint(tmp_path / "run").metadata.step == 2


def test_evaluate_without_targets_writes_images_and_no_scores(blur_weights, tmp_path):
    arguments = "data.level=down4", "data.truth=false", "--out", tmp_path / "out"
    assert run_evaluate_command("esr", blur_weights, RECORDED / "zoom.h5", *arguments)["scores"] == {}
    assert Image.open(tmp_path / "out/files/zoom.h5/event_img/hr_esr_event_img/000000000.png").size == (112, 62)
    output = invoke_cli("evaluate", "esr", blur_weights, RECORDED / "zoom.h5", "data.level=down16", status=2)
    assert "no level down16; its levels are" in output


@pytest.mark.exhaustive
def test_demo_mse_is_ten_percent_below_both_baselines(tmp_path):
    run_process(sys.executable, "train/esr.py", "--out", tmp_path)
    scores = read_metrics(tmp_path)[-1]
    assert 1 - scores["val/mse"] / min(scores["val/zeros_mse"], scores["val/scaled_bicubic_mse"]) >= 0.1
