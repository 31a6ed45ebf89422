"""The documentation's commands, settings keys, recipes and snippets, as they are written.

compat/test_pages.py runs those of the released pages, so only the ones that differ from them are run here. The
snippets of export.md are in commands/test_export.py.
"""

import re

import pytest

from segwright.evaluate.tasks import TASKS
from support.commands import ROOT
from support.examples import ExampleRunner, collect_commands, collect_settings_keys, run_tour
from support.pages import (
    extract_commands,
    extract_repository_paths,
    extract_snippets,
    get_page_task,
    list_user_pages,
)
from support.released import RELEASED_PAGES_ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_COMMANDS = collect_commands(RELEASED_PAGES_ROOT)
RELEASED_KEYS = collect_settings_keys(RELEASED_PAGES_ROOT)
RELEASED_SNIPPETS = extract_snippets(list_user_pages(RELEASED_PAGES_ROOT))
NEW_COMMANDS = [command for command in collect_commands(ROOT) if command not in RELEASED_COMMANDS]
NEW_KEYS = [
    (command, task_name, new_keys)
    for (command, task_name), keys in collect_settings_keys(ROOT).items()
    if (new_keys := keys - RELEASED_KEYS.get((command, task_name), set()))
]
NEW_SNIPPETS = [
    snippet
    for snippet in extract_snippets(list_user_pages(ROOT))
    if snippet not in RELEASED_SNIPPETS and snippet.page_name != "export.md"
]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return ExampleRunner(tmp_path_factory.mktemp("examples"))


@pytest.mark.parametrize("command", NEW_COMMANDS)
def test_new_command_is_accepted(command, runner):
    runner.check_command(command)


@pytest.mark.parametrize(("command", "task_name", "keys"), NEW_KEYS)
def test_new_settings_keys_are_accepted(command, task_name, keys, runner):
    runner.check_settings_keys(command, task_name, keys)


@pytest.mark.parametrize("snippet", NEW_SNIPPETS, ids=lambda snippet: snippet.page_name)
def test_new_snippet_runs(snippet, runner, tmp_path):
    runner.run_snippet(snippet, tmp_path)


def test_predictor_snippets_are_collected():
    """The README, and a page of each task, show `load_predictor` in a snippet that `test_new_snippet_runs` runs."""
    page_names = {snippet.page_name for snippet in NEW_SNIPPETS if "load_predictor(" in snippet.text}
    assert "README.md" in page_names
    assert {get_page_task(ROOT / name) for name in page_names} >= set(TASKS)


def test_changed_tour_runs(tmp_path):
    if extract_commands([ROOT / "docs/tour.md"]) == extract_commands([RELEASED_PAGES_ROOT / "docs/tour.md"]):
        pytest.skip("compat/test_pages.py runs the same commands")
    run_tour(ROOT / "docs/tour.md", tmp_path)


def test_launcher_files_exist():
    paths = extract_repository_paths(PAGES)
    assert paths
    assert [path for path in paths if not (ROOT / path).is_file()] == []


@pytest.mark.parametrize(
    ("command", "mistake"),
    [
        ("segwright evaluate esr runs/mine data --splt test", "--splt"),
        ("segwright evaluate minkowski runs/mine data eval.vote=2", "eval.vote"),
        ("segwright predict esr runs/mine data --out finer output.format=aedat9", "aedat9"),
        ("segwright prepare smnet data prepared model.encoder.nmae=resnet18", "nmae"),
        ("segwright check bevcar rig data.sweep=1", "data.sweep"),
        ("segwright demo-data esr mine scene=3", "scene"),
        ("segwright export runs/bevcar/demo a.onnx onnx.camera=2", "onnx.camera"),
        ("segwright compare a b --format csv", "csv"),
        ("train/esr.py finetun --data recordings", "finetun"),
        ("train/esr.py finetune --data recordings train.init=a.pth train.step=5", "train.step"),
    ],
)
def test_command_check_detects_mistake(command, mistake, runner):
    with pytest.raises(AssertionError) as raised:
        runner.check_command(command)
    assert mistake in str(raised.value).replace(command, "")


@pytest.mark.parametrize(
    ("command", "task_name", "keys", "mistake"),
    [
        ("train", "esr", {"data.scale", "model.basechh", "train.steps"}, "model.basechh"),
        ("evaluate", "esr", {"eval.scores", "output.format"}, "output.format"),
        ("predict", None, {"colored_clouds"}, "colored_clouds"),
    ],
)
def test_settings_check_detects_mistake(command, task_name, keys, mistake, runner):
    with pytest.raises(AssertionError, match=mistake):
        runner.check_settings_keys(command, task_name, keys)


def list_heading_anchors(page):
    """Return the anchors that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("task_name", TASKS)
def test_task_pages_have_same_sections(task_name):
    text = (ROOT / "docs" / f"{task_name}.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == ["Quick start", "Data", "From Python", "Results", "Settings"]
    assert f"(settings/{task_name}.md)" in text.partition("\n## Settings")[2]


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in (ROOT / "docs").glob("*.md") if f"(docs/{path.name})" not in readme] == []


def test_relative_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                assert anchor in list_heading_anchors(path), (page, target)
