"""Imports point one way, no task imports another, and one module holds all uses of PyTorch's private API."""

import ast
import re
import sys

import pytest

from segwright.evaluate.tasks import TASKS
from support.commands import ROOT, run_process

PACKAGE_LEVELS = {"common": 0, "data": 1, "metrics": 1, "models": 1, "evaluate": 2, "train": 3}
# The members of other libraries that start with an underscore: those of `NamedTuple`, `os` and `atexit`
NON_TORCH_MEMBERS = {"_asdict", "_fields", "_make", "_replace", "_exit", "_run_exitfuncs"}


def parse_package(package):
    """Return the syntax tree of each module in `package`, by its path in the repository."""
    paths = sorted((ROOT / package).rglob("*.py"))
    assert paths
    return {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def iterate_imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"relative import: {ast.unparse(node)}"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_private_names(tree):
    """Return the private names that a module imports from PyTorch, or reads from objects that it does not define."""
    names = {name for name in iterate_imported_names(tree) if re.match(r"torch\w*\b.*\._[^_]", name)}
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    defined_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined_names |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    for node in attributes:
        if node.attr not in defined_names | NON_TORCH_MEMBERS and ast.unparse(node.value) not in ("self", "cls"):
            names.add(ast.unparse(node))
    return names


def find_tasks(components):
    """Return the tasks that a module's name components belong to: `minkowski`, or `minkowski_ptv3`."""
    return {task for task in TASKS for component in components if f"{component}_".startswith(f"{task}_")}


@pytest.mark.parametrize("package", PACKAGE_LEVELS)
def test_imports_point_down(package):
    for path, tree in parse_package(package).items():
        module_tasks = find_tasks(path.with_suffix("").parts)
        for name in iterate_imported_names(tree):
            top_level, *components = name.split(".")
            if top_level == "segwright" and components != ["__version__"]:
                is_lower = PACKAGE_LEVELS[components[0]] < PACKAGE_LEVELS[package]
                assert components[0] == package or is_lower, f"{path} imports {name}"
                assert find_tasks(components) <= module_tasks, f"{path} imports {name}"


def test_private_torch_api_is_used_only_in_torch_internals():
    names_by_path = {}
    for package in PACKAGE_LEVELS:
        for path, tree in parse_package(package).items():
            if names := find_private_names(tree):
                names_by_path[path.as_posix()] = names
    assert names_by_path.pop("common/torch_internals.py") >= {
        "torch.nn.modules.batchnorm._BatchNorm",
        "torch._foreach_copy_",
        "loader_iterator._shutdown_workers",
    }
    assert names_by_path == {}


def test_help_needs_no_pytorch():
    result = run_process(sys.executable, "-X", "importtime", "-m", "segwright", "--help")
    assert "evaluate" in result.stdout
    assert "torch" not in result.stderr
