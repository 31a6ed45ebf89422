"""The commands, settings keys, recipes and Python snippets of the released user pages still work."""

import numpy as np
import pytest

from support.examples import ExampleRunner, collect_commands, collect_settings_keys, create_snippet_inputs, run_tour
from support.pages import extract_repository_paths, extract_snippets, list_user_pages
from support.released import RELEASED_PAGES_ROOT, ROOT

PAGES = list_user_pages(RELEASED_PAGES_ROOT)
COMMANDS = collect_commands(RELEASED_PAGES_ROOT)
SETTINGS_KEYS = collect_settings_keys(RELEASED_PAGES_ROOT)
SNIPPETS = extract_snippets(PAGES)
ONNX_SNIPPETS = [snippet for snippet in SNIPPETS if snippet.page_name == "export.md"]
# For each page's snippet: the expected shapes of the variables that it computes
SNIPPET_SHAPES = {
    "README.md": {},
    "bevcar.md": {"logits": (1, 8, 32, 32)},
    "esr.md": {"counts": (1, 3, 2, 16, 24)},
    "imagenet_s.md": {"logits": (1, 5, 12, 16), "labels": (96, 128)},
    "minkowski.md": {"logits": (300, 5)},
    "smnet.md": {},
    "sparse.md": {"result": (3, 5)},
}
ONNX_SHAPES = {
    "bevcar": {"vehicles": (32, 32)},
    "esr": {"counts": (1, 2, 52, 70)},
    "imagenet_s": {"labels": (64, 86)},
    "minkowski": {"names": (5000,)},
    "smnet": {"logits": (6, 40, 50), "observed": (40, 50)},
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return ExampleRunner(tmp_path_factory.mktemp("examples"))


def test_extraction_finds_every_example():
    """The pages are frozen, so a change in these counts means that the shared extraction code lost something."""
    assert len(COMMANDS) == 104
    assert sum(map(len, SETTINGS_KEYS.values())) == 619
    assert len(SNIPPETS) == len(SNIPPET_SHAPES) + len(ONNX_SHAPES)


@pytest.mark.parametrize(
    "command",
    [pytest.param(command, marks=[pytest.mark.slow] if command.startswith("train/") else []) for command in COMMANDS],
)
def test_command_is_accepted(command, runner):
    runner.check_command(command)


@pytest.mark.parametrize(("command", "task_name"), list(SETTINGS_KEYS))
def test_settings_keys_are_accepted(command, task_name, runner):
    runner.check_settings_keys(command, task_name, SETTINGS_KEYS[command, task_name])


def test_launcher_files_exist():
    paths = extract_repository_paths(PAGES)
    assert paths
    assert [path for path in paths if not (ROOT / path).is_file()] == []


def test_tour_runs(tmp_path):
    run_tour(RELEASED_PAGES_ROOT / "docs/tour.md", tmp_path)


@pytest.mark.parametrize("page_name", SNIPPET_SHAPES)
def test_snippet_runs(page_name, runner, tmp_path):
    (snippet,) = [snippet for snippet in SNIPPETS if snippet.page_name == page_name]
    variables = runner.run_snippet(snippet, tmp_path)
    for name, expected_shape in SNIPPET_SHAPES[page_name].items():
        assert variables[name].shape == expected_shape
    if page_name == "smnet.md":
        result = variables["now"]
        assert result.observed.any()
        assert result.labels.shape == result.observed.shape == result.heights.shape == result.colours.shape[:2]
        assert len(result.origin) == 2
        assert result.cell == 0.16


@pytest.mark.exhaustive  # commands/test_export.py runs the current page's snippets in CI
@pytest.mark.parametrize("task_name", ONNX_SHAPES)
def test_onnx_snippet_runs(task_name, runner, tmp_path):
    (snippet,) = [snippet for snippet in ONNX_SNIPPETS if f'"{task_name}' in snippet.text]
    variables = runner.run_snippet(snippet, tmp_path)
    if task_name == "smnet":  # this snippet only defines a function
        inputs = create_snippet_inputs(task_name)
        frames = [(*frame, inputs["intrinsics"]) for frame in inputs["camera"]]
        variables["logits"], variables["observed"] = variables["map_of"](frames, (-4, -4), (40, 50))
        assert np.any(variables["observed"])
    for name, expected_shape in ONNX_SHAPES[task_name].items():
        assert variables[name].shape == expected_shape
