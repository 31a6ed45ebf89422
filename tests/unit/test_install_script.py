"""How `make` finds the pinned Python and creates .venv. Shell stubs replace Python and uv, so nothing is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PINNED_VERSION = (ROOT / ".python-version").read_text().strip()
PYTHON_STUB = """
[[ $1 == -c ]] && { [[ $2 == *"'$version'"* ]] && echo "$0"; exit; }
echo "python$version $*" >> calls.log
case $2 in
    venv) mkdir -p .venv/bin; cp "$0" .venv/bin/python; touch .venv/pyvenv.cfg ;;
    ensurepip) [[ ! -e no-ensurepip ]] && touch .venv/bin/pip ;;
    pip) [[ -e .venv/bin/pip && ! ( $3 == install && -e offline ) ]] ;;
esac
"""
UV_STUB = """
echo "uv $*" >> calls.log
if [[ $1 == run ]]; then [[ ! -e offline ]] && exec "$PWD/downloaded/python" "${@:6}"; fi
"""


def write_stub(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shutil.which('bash')}\n{source}")
    path.chmod(0o755)


def write_python_stub(path, version=PINNED_VERSION):
    write_stub(path, f"version={version}{PYTHON_STUB}")


def run_make(checkout, *arguments):
    environment = {"PATH": str(checkout / "bin")}
    return subprocess.run(
        ["make", *arguments], cwd=checkout, env=environment, capture_output=True, text=True, timeout=60
    )


def read_calls(checkout):
    return (checkout / "calls.log").read_text()


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose PATH has another Python version as the default, and a failing shim for the pinned one."""
    directory = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    os.utime(directory / "pyproject.toml", (0, 0))
    write_python_stub(directory / "bin/python3", "3.99")
    write_stub(directory / f"bin/python{PINNED_VERSION}", "echo 'pyenv: command not found' >&2; exit 127")
    for name in ("bash", "cp", "make", "mkdir", "mv", "touch"):
        (directory / "bin" / name).symlink_to(shutil.which(name))
    return directory


@pytest.mark.parametrize("name", [f"python{PINNED_VERSION}", "python3", "python", "custom"])
def test_pinned_python_is_found(name, checkout):
    write_python_stub(checkout / "bin" / name)
    variables = ["PYTHON=custom"] if name == "custom" else []
    result = run_make(checkout, "install", *variables)
    assert (result.returncode, result.stderr) == (0, "")
    assert read_calls(checkout).endswith(f"python{PINNED_VERSION} -m pip install --no-compile --editable .\n")


def test_uv_obtains_python_and_installs(checkout):
    write_stub(checkout / "bin/uv", UV_STUB)
    write_python_stub(checkout / "downloaded/python")
    assert run_make(checkout, "install-dev").returncode == 0
    calls = read_calls(checkout)
    assert f"uv run --no-project --python {PINNED_VERSION} python" in calls
    assert f"python{PINNED_VERSION} -m venv" in calls
    assert calls.endswith("uv pip install --python .venv/bin/python pip --editable .[dev]\n")


@pytest.mark.parametrize("has_uv", [False, True])
@pytest.mark.parametrize("target", ["demo", "test"])
def test_missing_python_gives_one_line_and_keeps_the_environment(target, has_uv, checkout):
    write_python_stub(checkout / ".venv/bin/python", "3.99")
    if has_uv:
        write_stub(checkout / "bin/uv", UV_STUB)
        (checkout / "offline").touch()
    result = run_make(checkout, target)
    assert result.returncode != 0
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("make: ")]
    assert f"Install Python {PINNED_VERSION}" in message
    assert (checkout / ".venv/bin/python").exists()


def test_missing_ensurepip_names_the_package(checkout):
    write_python_stub(checkout / "bin/python")
    (checkout / "no-ensurepip").touch()
    result = run_make(checkout, "install")
    assert result.returncode != 0
    assert f"Install python{PINNED_VERSION}-venv" in result.stderr


@pytest.mark.parametrize("version", ["3.99", None], ids=["other-version", "no-interpreter"])
def test_unusable_environment_is_renamed(version, checkout):
    write_python_stub(checkout / "bin/python")
    (checkout / ".venv.old-1").mkdir()
    (checkout / ".venv").mkdir()
    for name in ("pyvenv.cfg", "installed", "user_file"):
        (checkout / ".venv" / name).touch()
    if version:
        write_python_stub(checkout / ".venv/bin/python", version)
    result = run_make(checkout, "install")
    assert result.returncode == 0
    assert "Renamed it to .venv.old-2" in result.stderr
    assert (checkout / ".venv.old-2/user_file").exists()
    assert f"python{PINNED_VERSION} -m pip install" in read_calls(checkout)


def test_installation_repeats_only_after_a_failure_or_a_change(checkout):
    write_python_stub(checkout / "bin/python")
    (checkout / "offline").touch()
    assert run_make(checkout, "install-dev").returncode != 0
    (checkout / "offline").unlink()
    for target in ("install-dev", "install-dev", "install"):
        assert run_make(checkout, target).returncode == 0
    assert read_calls(checkout).count("pip install") == 2

    os.utime(checkout / ".venv/installed-dev", (0, 0))
    os.utime(checkout / "pyproject.toml")
    assert run_make(checkout, "install-dev").returncode == 0
    assert read_calls(checkout).count("pip install") == 3
    assert read_calls(checkout).count("-m venv") == 1
