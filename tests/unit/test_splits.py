"""The split logic, on a data set of text files whose first line is the input and whose second line has the classes."""

import os
from collections import Counter

import numpy as np
import pytest
import torch

from segwright.common.checkpoint import Checkpoint, ModelMetadata, read_checkpoint_file, write_checkpoint
from segwright.common.errors import UserError
from segwright.common.fingerprint import hash_text
from segwright.common.training_record import TrainingRecord, pack_hashes
from segwright.data.splits import (
    SplitConfig,
    SplitContext,
    SplitSource,
    Subset,
    resolve_splits,
    select_evaluation_subset,
)
from segwright.data.splits.hashes import NO_HASH


class TextSource(SplitSource):
    def __init__(self, root, has_groups=False):
        self.root = root
        self.has_groups = has_groups
        self.hashed_names = []

    def list_samples(self):
        return Subset("all", sorted(path.relative_to(self.root).as_posix() for path in self.root.rglob("*.*")))

    def find_split(self, name):
        samples = [sample for sample in self.list_samples().samples if sample.startswith(f"{name}/")]
        return Subset(name, samples) if samples else None

    def get_name(self, sample):
        return sample

    def get_stem(self, sample):
        return sample.rpartition(".")[0]

    def get_files(self, sample):
        return [self.root / sample]

    def get_group(self, sample):
        return sample.partition("/")[0] if self.has_groups else None

    def compute_hash(self, sample):
        self.hashed_names.append(sample)
        content = (self.root / sample).read_text().split("\n")[0]
        return hash_text(content) if content else NO_HASH

    def get_version1_keys(self, sample):
        return [sample]

    def read_classes(self, sample):
        return (self.root / sample).read_text().split("\n")[1].split()


def write_samples(root, stems, content=None, classes="a", suffix=".txt"):
    for stem in stems:
        path = root / f"{stem}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{stem if content is None else content}\n{classes}")


def split_directory(root, context=None, has_groups=False, **settings):
    return resolve_splits(TextSource(root, has_groups), SplitConfig(**settings), context)


def create_context(splits, is_resuming=False):
    return SplitContext(None, ModelMetadata("toy", {}, training_record=splits.record), is_resuming)


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize(
    "pattern",
    ["clip{0}/frame_{1}", "clip{0}_{1:04d}", "Breed{0}x_{1}", "{0}/frame_{1}_cam2", "{0}/13050311{1:02d}.175"],
)
def test_each_sequence_gives_one_block_with_a_gap(pattern, seed, tmp_path):
    positions = {pattern.format(clip, frame): (clip, frame) for clip in range(3) for frame in range(40)}
    write_samples(tmp_path, positions)
    splits = split_directory(tmp_path, split_seed=seed)
    train = {positions[name[:-4]] for name in splits.train.samples}
    val = {positions[name[:-4]] for name in splits.val.samples}
    assert val == {(clip, frame) for clip in range(3) for frame in range(32 - 8 * seed, 40 - 8 * seed)}
    assert train.isdisjoint((clip, frame + step) for clip, frame in val for step in (-1, 0, 1))
    assert len(train) >= 90


@pytest.mark.parametrize(("directory_count", "file_count"), [(100, 1), (50, 3), (12, 7), (3, 8), (7, 14)])
def test_held_out_fraction_is_near_the_setting(directory_count, file_count, tmp_path):
    write_samples(tmp_path, [f"d{a}/{b}" for a in range(directory_count) for b in range(file_count)])
    assert 0.07 < len(split_directory(tmp_path, val_share=0.1).val.samples) / directory_count / file_count < 0.13


@pytest.mark.parametrize("seed", range(4))
def test_groups_copies_and_formats_stay_in_one_split(seed, tmp_path):
    write_samples(tmp_path / "groups", [f"drive{drive}/{frame}" for drive in range(5) for frame in range(4)])
    write_samples(tmp_path / "groups", ["copy/0"], content="drive4/0")
    splits = split_directory(tmp_path / "groups", has_groups=True, split_seed=seed)
    val_groups = {name.partition("/")[0] for name in splits.val.samples}
    assert val_groups in [{"drive0"}, {"drive1"}, {"drive2"}, {"drive3"}, {"drive4", "copy"}]
    assert len(splits.train.samples) + len(splits.val.samples) == 21

    write_samples(tmp_path / "formats", "abcde")
    for stem in "abcde":
        write_samples(tmp_path / "formats", [stem], content=f"rounded {stem}", suffix=".csv")
    first, second = split_directory(tmp_path / "formats", split_seed=seed).val.samples
    assert first[0] == second[0]


@pytest.mark.parametrize("seed", range(3))
def test_every_class_stays_in_training(seed, tmp_path):
    for index in range(20):
        write_samples(tmp_path / "directories", [f"class{index}/{number}" for number in range(4)], classes=index)
    splits = split_directory(tmp_path / "directories", split_seed=seed)
    assert len(Counter(name.partition("/")[0] for name in splits.train.samples)) == 20
    assert len(splits.val.samples) >= 12

    write_samples(tmp_path / "flat", range(10))
    write_samples(tmp_path / "flat", [7], classes="a rare")
    assert "7.txt" in split_directory(tmp_path / "flat", split_seed=seed).train.samples


def test_split_directories_are_honored_at_any_depth(tmp_path):
    write_samples(tmp_path, ["a/b/train/0", "a/b/Val/1", "a/b/test/2", "c/training/test/3", "c/valid/4"])
    splits = split_directory(tmp_path)
    assert splits.train.samples == ["a/b/train/0.txt", "c/training/test/3.txt"]
    assert splits.val.samples == ["a/b/Val/1.txt", "c/valid/4.txt"]
    assert select_evaluation_subset(TextSource(tmp_path), "test").samples == ["a/b/test/2.txt"]
    resumed = split_directory(tmp_path, create_context(splits, is_resuming=True))
    assert (resumed.train.samples, resumed.val.samples) == (splits.train.samples, splits.val.samples)


def test_duplicates_in_own_split_are_refused_or_dropped(tmp_path):
    write_samples(tmp_path, ["train/a", "train/b", "val/c"])
    write_samples(tmp_path, ["train/blank", "val/blank"], content="")
    assert len(split_directory(tmp_path).val.samples) == 2
    write_samples(tmp_path, ["val/d"], content="train/a", classes="other")
    with pytest.raises(UserError, match=r"val/d\.txt = train/a\.txt: in both .*data\.duplicates=drop"):
        split_directory(tmp_path)
    splits = split_directory(tmp_path, duplicates="drop")
    assert splits.val.samples == ["val/blank.txt", "val/c.txt"]
    assert split_directory(tmp_path, create_context(splits, is_resuming=True)).val.samples == splits.val.samples
    assert select_evaluation_subset(TextSource(tmp_path), None, create_context(splits)).samples == splits.val.samples
    source = TextSource(tmp_path)
    source.is_benchmark = True
    assert len(resolve_splits(source, SplitConfig()).val.samples) == 3


def test_samples_keep_their_split_when_files_are_added(tmp_path):
    write_samples(tmp_path, range(100, 130))
    first = split_directory(tmp_path)
    write_samples(tmp_path, [*range(80, 100), *range(130, 160)])
    second = split_directory(tmp_path)
    assert set(first.train.samples) <= set(second.train.samples)
    assert set(first.val.samples) <= set(second.val.samples)
    assert len(second.val.samples) == 16


def test_initial_weights_keep_their_training_samples_out_of_validation(tmp_path):
    write_samples(tmp_path / "first", range(10))
    first = split_directory(tmp_path / "first")
    write_samples(tmp_path / "second", "abcdef")
    second = split_directory(tmp_path / "second", create_context(first))
    for index in range(7):
        write_samples(tmp_path / "third", [f"renamed{index}"], content=index)
    with pytest.raises(UserError, match=r"train\.init was trained on all .*training_record=false"):
        split_directory(tmp_path / "third", create_context(second))
    write_samples(tmp_path / "third", ["renamed7"], content="new")
    assert split_directory(tmp_path / "third", create_context(second)).val.samples == ["renamed7.txt"]
    assert split_directory(tmp_path / "first", create_context(first), split_seed=2).val == first.val


def test_repaired_sample_keeps_its_split_on_resuming(tmp_path):
    write_samples(tmp_path, range(10))
    first = split_directory(tmp_path)
    write_samples(tmp_path, [0], content="repaired")
    write_samples(tmp_path, [9], content="also repaired")
    resumed = split_directory(tmp_path, create_context(first, is_resuming=True))
    assert (resumed.train, resumed.val) == (first.train, first.val)
    assert resumed.record.trained == pack_hashes(map(hash_text, [*"0123456", "repaired"]))


def test_evaluation_states_the_overlap(tmp_path):
    write_samples(tmp_path / "data", range(10))
    context = create_context(split_directory(tmp_path / "data"))

    def select(directory, name=None, context=context):
        subset = select_evaluation_subset(TextSource(tmp_path / directory), name, context)
        return len(subset.samples), subset.overlap["training_overlap"]

    assert select("data") == (2, "0 of the 2 scored samples were trained on")
    assert select("data", "train") == (7, "7 of the 7 scored samples were trained on")
    assert select("data", "all") == (10, "7 of the 10 scored samples were trained on")
    assert select("data", context=None) == (10, "unknown: these weights have no record of their training data")
    for index in range(10):
        write_samples(tmp_path / "new", [index], content=f"new {index}")
    assert select("new")[0] == 10
    write_samples(tmp_path / "new", ["copy"], content=0)
    assert select("new")[0] == 10
    write_samples(tmp_path / "trained", [0])
    with pytest.raises(UserError, match="--split all"):
        select("trained")


def test_large_test_split_is_not_scored_with_the_held_out_samples(tmp_path):
    write_samples(tmp_path, [f"train/{index}" for index in range(10)])
    write_samples(tmp_path, [f"test/{index}" for index in range(30)])
    splits = split_directory(tmp_path)
    assert select_evaluation_subset(TextSource(tmp_path), None, create_context(splits)).samples == splits.val.samples


def test_split_of_version_1_takes_precedence_over_nested_directories(tmp_path):
    write_samples(tmp_path, ["tiles/train/0", "tiles/train/1", "tiles/val/0", "tiles/val/1"])
    source = TextSource(tmp_path)
    for held_out, expected in (("tiles/train/1.txt", 1), ("other.txt", 2)):
        context = SplitContext(None, ModelMetadata("toy", {}, {"held_out": [held_out]}))
        samples = select_evaluation_subset(source, None, context).samples
        assert (len(samples), held_out in samples) == (expected, expected == 1)


def test_samples_that_version_1_weights_name_as_trained_are_not_drawn(tmp_path):
    write_samples(tmp_path, "abcdefghij")
    metadata = ModelMetadata("toy", {}, {"held_out": ["absent.txt"], "trained_on": [f"{s}.txt" for s in "abcdefgh"]})
    context = SplitContext(None, metadata, has_initial_weights=True)
    for seed in range(4):
        assert set(split_directory(tmp_path, context, split_seed=seed).val.samples) <= {"i.txt", "j.txt"}


def test_changed_fraction_and_seed_override_the_cached_draw(tmp_path):
    write_samples(tmp_path, range(40))
    first = split_directory(tmp_path).val.samples
    assert set(split_directory(tmp_path, split_seed=1).val.samples).isdisjoint(first)
    assert len(split_directory(tmp_path, val_share=0.5).val.samples) == 20
    assert split_directory(tmp_path).val.samples == first


def test_only_edited_files_are_hashed_again(tmp_path, monkeypatch):
    root = tmp_path / "data"
    write_samples(root, range(5))
    split_directory(root)
    status = (root / "1.txt").stat()
    (root / "replacement").write_text("x\na")
    os.utime(root / "replacement", ns=(status.st_atime_ns, status.st_mtime_ns))
    (root / "replacement").replace(root / "1.txt")
    source = TextSource(root)
    expected = resolve_splits(source, SplitConfig())
    assert source.hashed_names == ["1.txt"]
    assert len(list(root.iterdir())) == 5
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "0.txt"))  # a file, in which nothing can be created
    assert split_directory(root) == expected


def test_record_of_imagenet_size_is_stored(tmp_path):
    hashes = np.random.default_rng(0).integers(2**64, size=1_300_000, dtype=np.uint64).tobytes()
    record = TrainingRecord(trained=hashes, boundaries={2**63 + 1: {"axis": 1}}, is_complete=False)
    path = tmp_path / "weights.safetensors"
    write_checkpoint(Checkpoint(ModelMetadata("toy", {}, training_record=record), {"weight": torch.ones(1)}), path)
    assert read_checkpoint_file(path).metadata.training_record == record
