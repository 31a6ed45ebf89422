"""No task validates on what it has trained on. These tests read real files, and need no model."""

import re
import shutil
from itertools import count

import numpy as np
import pytest

from segwright.common.checkpoint import ModelMetadata
from segwright.common.errors import UserError
from segwright.data.directories import RUN_CONFIG_HEADER
from segwright.data.listing import list_files
from segwright.data.splits import SplitConfig, SplitContext, resolve_splits, select_evaluation_subset
from support.commands import invoke_cli
from support.split_data import SPLIT_DATA, remove_sample, write_cloud, write_floor, write_image, write_recording

EVENT_SETTINGS = ("stream.width=32", "stream.height=24", "stream.time_unit=us")


class EditedData:
    """A data set that knows the content of each sample, independently of the hashes under test."""

    def __init__(self, task_name, root, rng):
        self.root = root
        self.contents = {}
        self._data = SPLIT_DATA[task_name]
        self._rng = rng
        self._new_contents = count()
        self._numbers = iter(rng.permutation(1000).tolist())

    def edit(self, operation):
        name = self._rng.choice(sorted(self.contents)) if operation != "add" else None
        content = self.contents[name] if name else next(self._new_contents)
        if operation in ("rename", "convert"):
            remove_sample(self.root, name)
            del self.contents[name]
        if operation != "convert":
            name = f"{self._rng.choice(['item', 'itemb_'])}{next(self._numbers):03d}"
        self._data.write_sample(self.root, name, content, int(self._rng.integers(2)))
        self.contents[name] = content

    def open_source(self):
        return self._data.open_source(self.root)

    def get_contents(self, source, subset):
        return {self.contents[re.search(r"item\w+", source.get_name(sample))[0]] for sample in subset.samples}


def create_context(splits):
    return SplitContext(metadata=ModelMetadata("any", {}, training_record=splits.record))


def get_names(source, subset):
    return [source.get_name(sample) for sample in subset.samples]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 12))])
@pytest.mark.parametrize("task_name", SPLIT_DATA)
def test_no_trained_sample_is_validated_after_any_edits(task_name, seed, tmp_path):
    rng = np.random.default_rng(seed)
    data = EditedData(task_name, tmp_path / "data", rng)
    for _ in range(6):
        data.edit("add")
    context = None
    trained_contents = set()
    for _ in range(5):
        if rng.random() < 0.2:  # a run without train.init
            context = None
            trained_contents = set()
        source = data.open_source()
        splits = resolve_splits(source, SplitConfig(split_seed=int(rng.integers(3))), context)
        trained_contents |= data.get_contents(source, splits.train)
        val_contents = data.get_contents(source, splits.val)
        assert val_contents
        assert val_contents.isdisjoint(trained_contents)
        context = create_context(splits)
        for operation in rng.choice(["add", "rename", "copy", "convert"], 4):
            data.edit(operation)
        if rng.random() < 0.3:
            data.root = data.root.rename(f"{data.root}_moved")
        source = data.open_source()
        scored_contents = data.get_contents(source, select_evaluation_subset(source, None, context))
        assert scored_contents >= val_contents
        assert scored_contents.isdisjoint(trained_contents)


@pytest.mark.parametrize("task_name", SPLIT_DATA)
def test_new_data_with_the_same_names_is_scored_whole(task_name, tmp_path):
    write_sample, open_source = SPLIT_DATA[task_name]
    for index in range(5):
        write_sample(tmp_path / "old", f"drive{index}", index, 0)
        write_sample(tmp_path / "new", f"drive{index}", index + 5, 0)
    context = create_context(resolve_splits(open_source(tmp_path / "old"), SplitConfig()))
    source = open_source(tmp_path / "new")
    subset = select_evaluation_subset(source, None, context)
    assert subset.samples == source.list_samples().samples
    assert subset.overlap["training_overlap"].startswith("0 of the ")


@pytest.mark.parametrize("task_name", SPLIT_DATA)
def test_copy_across_own_split_is_refused(task_name, tmp_path):
    write_sample, open_source = SPLIT_DATA[task_name]
    for name, content, variant in (("first", 0, 0), ("second", 1, 0), ("copy", 0, 1)):
        write_sample(tmp_path, name, content, variant)
    if task_name == "smnet":
        (tmp_path / "envs_splits.json").write_text('{"train_envs": ["first"], "val_envs": ["second", "copy"]}')
    else:
        (tmp_path / "train.txt").write_text("first.npz" if task_name == "esr" else "first")
        (tmp_path / "val.txt").write_text("second.npz\ncopy.csv" if task_name == "esr" else "second\ncopy")
    source = open_source(tmp_path)
    with pytest.raises(UserError, match=r"copy\S* = \S*first"):
        resolve_splits(source, SplitConfig())
    splits = resolve_splits(source, SplitConfig(duplicates="drop"))
    assert all("second" in name for name in get_names(source, splits.val))


def test_video_frames_are_held_out_in_blocks(tmp_path):
    for index in range(20):
        write_image(tmp_path, f"clip{index // 10}/frame_{index % 10:04d}", index)
    source = SPLIT_DATA["imagenet_s"].open_source(tmp_path)
    splits = resolve_splits(source, SplitConfig(val_share=0.1))
    assert get_names(source, splits.val) == ["images/clip0/frame_0009.png", "images/clip1/frame_0009.png"]
    assert {name[-5] for name in get_names(source, splits.train)} == set("01234567")


def test_lidar_sequences_are_held_out_whole(tmp_path):
    for index in range(15):
        write_cloud(tmp_path / f"seq{index // 5}", f"{index % 5:06d}", index)
    splits = resolve_splits(SPLIT_DATA["minkowski"].open_source(tmp_path), SplitConfig())
    assert (len(splits.train.samples), len(splits.val.samples)) == (10, 5)
    assert len({file.parent for file in splits.val.samples}) == 1


def test_strip_of_single_cloud_survives_relabeling_and_conversion(tmp_path):
    open_source = SPLIT_DATA["minkowski"].open_source
    write_cloud(tmp_path / "first", "site", 0)
    write_cloud(tmp_path / "second", "renamed", 0, variant=1)
    splits = resolve_splits(open_source(tmp_path / "first"), SplitConfig())
    subset = select_evaluation_subset(open_source(tmp_path / "second"), None, create_context(splits))
    assert subset.is_held_out
    assert (
        subset.boundary
        == splits.val.boundary
        != resolve_splits(open_source(tmp_path / "second"), SplitConfig()).val.boundary
    )
    assert (
        resolve_splits(open_source(tmp_path / "second"), SplitConfig(), create_context(splits)).val.boundary
        == subset.boundary
    )


def test_numbered_scans_are_not_one_building(tmp_path):
    for index, name in enumerate([*(f"scan_{number:02d}" for number in range(9)), "lab"]):
        write_floor(tmp_path, name, index)
    splits = resolve_splits(SPLIT_DATA["smnet"].open_source(tmp_path), SplitConfig())
    assert (len(splits.train.samples), len(splits.val.samples)) == (8, 2)


def test_tours_in_split_directories_are_honored(tmp_path):
    write_floor, open_source = SPLIT_DATA["smnet"]
    for content, (floor, split) in enumerate({"a": "train", "b": "train", "c": "valid", "d": "test"}.items()):
        write_floor(tmp_path, floor, content, 0)
        (tmp_path / "tours" / split).mkdir(exist_ok=True)
        (tmp_path / "tours" / floor).rename(tmp_path / "tours" / split / floor)
        shutil.copy(tmp_path / "tours/camera-intrinsics.txt", tmp_path / "tours" / split)
    splits = resolve_splits(open_source(tmp_path), SplitConfig())
    assert (splits.train.samples, splits.val.samples) == (["a", "b"], ["c"])


def test_prepared_recordings_keep_their_lists(tmp_path):
    source = tmp_path / "source"
    prepared = tmp_path / "prepared"

    def prepare_lists():
        invoke_cli("prepare", "esr", source, prepared, *EVENT_SETTINGS)
        return [set((prepared / f"{name}.txt").read_text().split()) for name in ("train", "valid")]

    for index in range(5):
        write_recording(source, f"rec{index}", index)
        write_recording(source, f"rec{index}_backup", index, variant=1)
    train, val = prepare_lists()
    assert (len(train), len(val), len({name[:4] for name in val})) == (8, 2, 1)
    test_name = min(train)
    (prepared / "test.txt").write_text(f"# my test set\n{test_name}\n")
    for index in range(5, 10):
        write_recording(source, f"new{index}", index)
    new_train, new_val = prepare_lists()
    assert new_train >= {name for name in train if name[:4] != test_name[:4]}
    assert new_val > val
    assert all(name[:4] != test_name[:4] for name in new_train | new_val)
    assert (prepared / "test.txt").read_text() == f"# my test set\n{test_name}\n"


def test_run_and_cache_directories_are_not_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data_names = ["a.h5", "data/b.h5", "other/twins/c.h5"]
    for name in [*data_names, "twins/a.h5", "runs/new/twins/a.h5", "runs/demo/data/a.h5", "cache/segwright/a.h5"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "config.yaml").write_text(f"{RUN_CONFIG_HEADER}data:\n  root: .\n")
    (tmp_path / "runs/demo/config.yaml").write_text(f"{RUN_CONFIG_HEADER}data:\n  root: null\n")
    (tmp_path / "runs/new/.lock").touch()
    assert [path.as_posix() for path in list_files(tmp_path, {".h5"})] == data_names
    (tmp_path / "runs/new/overview.png").touch()
    assert not list_files(tmp_path, {".png"})
    assert len(list_files(tmp_path / "runs/demo/data", {".h5"})) == 1
