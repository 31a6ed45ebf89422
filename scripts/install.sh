#!/usr/bin/env bash
# Create .venv with the Python version in .python-version, and install the checkout into it.
# Usage, from the repository root: scripts/install.sh [dev]
set -euo pipefail
read -r version < .python-version
stamp=.venv/installed${1:+-$1}

# Print the interpreter's path if the command "$@" runs the pinned version. A pyenv shim can exist and still fail.
find_interpreter() {
    "$@" -c "import sys; sys.exit(1) if '%d.%d' % sys.version_info[:2] != '$version' else print(sys.executable)" \
        2>/dev/null
}

has_uv() {
    uv --version &>/dev/null
}

exit_with_error() {
    echo "error: $1" >&2
    exit 1
}

find_pinned_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} "python$version" python3 python; do
        find_interpreter "$candidate" && return
    done
    # uv also searches its own installations, and downloads the version if there is none.
    has_uv && find_interpreter uv run --no-project --python "$version" python
}

# Rename instead of deleting: the directory may hold packages that the user installed.
rename_existing_environment() {
    local index=1
    while [[ -e .venv.old-$index || -L .venv.old-$index ]]; do index=$((index + 1)); done
    mv .venv ".venv.old-$index"
    echo ".venv is not a working Python $version environment. Renamed it to .venv.old-$index, which you can delete." >&2
}

if ! find_interpreter .venv/bin/python >/dev/null; then
    python=$(find_pinned_python) || if has_uv; then
        exit_with_error "Python $version was not found, and uv could not download it. Install Python $version."
    else
        exit_with_error "Python $version was not found. Install Python $version, or uv (https://docs.astral.sh/uv/)."
    fi
    if [[ -e .venv || -L .venv ]]; then rename_existing_environment; fi
    "$python" -m venv --without-pip .venv
fi

if [[ $stamp -nt pyproject.toml ]]; then exit 0; fi

# Neither installer compiles bytecode here: Python compiles the few modules that are used, on their first import.
requirement=.${1:+[$1]}
if has_uv; then
    # pip is included so that `pip install` in the activated environment does not reach another environment's pip.
    uv pip install --python .venv/bin/python pip --editable "$requirement"
else
    .venv/bin/python -m pip --version &>/dev/null || .venv/bin/python -m ensurepip --default-pip &>/dev/null ||
        exit_with_error "Python $version has no ensurepip module. Install python$version-venv, or uv."
    .venv/bin/python -m pip install --no-compile --editable "$requirement"
fi
touch "$stamp" .venv/installed
