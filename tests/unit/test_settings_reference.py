"""The generated settings reference matches the config classes."""

import re
import runpy

import pytest

from segwright.evaluate.tasks import TASKS
from support.commands import ROOT

GENERATOR = runpy.run_path(str(ROOT / "scripts/settings_reference.py"))


@pytest.fixture(scope="module")
def pages():
    return GENERATOR["format_pages"]()


def test_pages_are_current(pages):
    outdated = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert outdated == [], "run `make docs`"


def test_every_setting_has_a_description(pages):
    undescribed_keys = re.findall(r"^\| `([\w.]+)`.*\|  \|$", "\n".join(pages.values()), re.MULTILINE)
    assert undescribed_keys == []


@pytest.mark.parametrize("task", TASKS)
def test_every_key_of_every_recipe_has_a_row(task, pages):
    text = pages[ROOT / "docs/settings.md"] + pages[ROOT / f"docs/settings/{task}.md"]
    documented_keys = set(re.findall(r"^\| `([\w.]+)`", text, re.MULTILINE))
    recipe_keys = {key for recipe in GENERATOR["get_recipes"](task).values() for key in recipe.flatten()}
    assert recipe_keys - documented_keys == set()
