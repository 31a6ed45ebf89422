"""Command-line overrides and YAML files."""

import pytest

from segwright.common.config import parse_assignments, read_yaml
from segwright.common.errors import UserError
from segwright.train.engine.config import RunConfig


def parse_config(*assignments):
    return RunConfig().apply_overrides(parse_assignments(assignments))


def test_shorthand_values_are_parsed():
    config = parse_config("train.max_minutes=3e-4", "train.keep_steps=5,7", "train.trackers.wandb.mode=offline").train
    assert config.max_minutes == 3e-4
    assert config.keep_steps == (5, 7)
    assert config.trackers == {"wandb": {"mode": "offline"}}
    assert parse_config("train.keep_steps=[5]") == parse_config("train.keep_steps=5")


@pytest.mark.parametrize("value", ["wandb", "[wandb]"])
def test_tracker_given_by_name_takes_arguments_later(value):
    config = parse_config(f"train.trackers={value}")
    assert config.train.trackers == {"wandb": None}
    assert config.apply_overrides({"train.trackers.wandb.id": "a"}).train.trackers == {"wandb": {"id": "a"}}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.step=5", "no setting train.step. Did you mean train.steps?"),
        ("train.steps=many", "train.steps = 'many'"),
        ("train.steps=[", "not valid YAML"),
        ("train.micro_batch=3", "micro_batch 3 must divide batch_size 1"),
        ("train.restore=step", "need train.init"),
        ("steps", "key=value"),
    ],
)
def test_invalid_setting_is_named(assignment, message):
    with pytest.raises(UserError) as error:
        parse_config(assignment)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_with_windows_encodings_and_line_endings(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("train:\n  init: é.pth\n\n", encoding=encoding, newline="\r\n")
    assert read_yaml(tmp_path / "a.yaml") == {"train": {"init": "é.pth"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: !!python/name:os.getcwd", "constructor"),
        ("plain text", "key: value"),
        ("train: {seed: 1}\ntrain: {keep: 2}", "train is given twice"),
    ],
)
def test_invalid_yaml_is_named(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"(?s)a\.yaml.*{cause}"):
        read_yaml(tmp_path / "a.yaml")
