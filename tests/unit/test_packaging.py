"""The package as a wheel, a git URL and a checkout without metadata. Each uses this environment's libraries."""

import ast
import re
import shutil
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from segwright import __version__
from support.commands import ROOT, read_outcome, run_process

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGE_PATHS = PYPROJECT["tool"]["hatch"]["build"]["only-include"]


def create_virtual_environment(directory):
    """Return the interpreter of a new environment that links to every installed library except segwright."""
    run_process(sys.executable, "-m", "venv", "--without-pip", directory)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "segwright" not in path.name:
            (site_packages / path.name).symlink_to(path)
    return directory / "bin/python"


def install_and_train(requirement, directory):
    python = create_virtual_environment(directory / "environment")
    options = {"cwd": directory, "PYTHONPATH": None}
    run_process(python, "-m", "pip", "install", "--no-deps", "--no-compile", requirement, **options)
    code = "import importlib.metadata, segwright; print(importlib.metadata.version('segwright'), segwright.__file__)"
    assert run_process(python, "-c", code, **options).stdout.startswith(f"{__version__} {directory / 'environment'}")
    assert "evaluate" in run_process(python.with_name("segwright"), "--help", **options).stdout
    overrides = "train.steps=2", "data.generated_scenes=2"
    run_process(python, "-m", "accelerate.commands.launch", "-m", "segwright.train.bevcar", *overrides, **options)
    assert read_outcome(directory / "runs/bevcar/demo")["outcome"] == "finished"


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.slow
def test_wheel_trains_outside_the_checkout(tmp_path):
    run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("segwright") for name in archive.namelist())
    install_and_train(wheel, tmp_path)


@pytest.mark.exhaustive
def test_git_url_trains_outside_the_checkout(tmp_path):
    """The working tree is committed to a temporary repository, so that uncommitted changes are tested too."""
    git = "git", "--git-dir", tmp_path / "repository/.git", "--work-tree", ROOT
    run_process("git", "init", tmp_path / "repository")
    run_process(*git, "add", ".pkg", ".gitignore", "LICENSE", "README.md", "pyproject.toml", *PACKAGE_PATHS)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    run_process(*git, *identity, "commit", "--message", "Add the working tree", GIT_CONFIG_GLOBAL="/dev/null")
    install_and_train(f"git+{(tmp_path / 'repository').as_uri()}", tmp_path)


def test_checkout_predicts_without_installed_metadata(demo_artifacts, tmp_path):
    """`predict` is the command that reads the version."""
    python = create_virtual_environment(tmp_path / "environment")
    options = {"cwd": tmp_path, "PYTHONPATH": ROOT / ".pkg"}
    code = "import importlib.metadata; importlib.metadata.version('segwright')"
    assert "PackageNotFoundError" in run_process(python, "-c", code, status=1, **options).stderr
    weights = demo_artifacts.get_run_directory("imagenet_s")
    image = shutil.copy(min(demo_artifacts.get_data_root("imagenet_s").rglob("*.JPEG")), tmp_path / "image.jpg")
    run_process(python, "-m", "segwright", "predict", "imagenet_s", weights, image, "--out", "out", **options)
    assert (tmp_path / "out/masks/image.png").exists()


def test_every_imported_package_is_declared():
    module_names = set()
    for path in (path for name in PACKAGE_PATHS for path in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                module_names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module_names.add(node.module)
    # Triton is imported only on request, and PyTorch's CUDA builds pin its version.
    packages = {name.split(".")[0] for name in module_names} - sys.stdlib_module_names - {"segwright", "triton"}
    assert "torch" in packages

    project = PYPROJECT["project"]
    extras = [requirements for name, requirements in project["optional-dependencies"].items() if name != "dev"]
    declared = {normalize_name(item) for requirements in (project["dependencies"], *extras) for item in requirements}
    distributions = packages_distributions()
    assert {name for name in packages if declared.isdisjoint(map(normalize_name, distributions[name]))} == set()
