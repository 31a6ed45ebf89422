PYTHON ?= python3
BIN = .venv/bin
LOWER_BOUNDS_PYTHON ?= 3.12
LOWER_BOUNDS_VENV ?= .venv.lower-bounds

# Packages are installed without bytecode. With this variable set, every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-all test-lower-bounds fuzz lint gpu install install-dev

demo: install
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no train/bevcar.py

test: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow and not exhaustive" -n 2 --dist worksteal

test-slow: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "slow and not exhaustive" -n 2 --dist worksteal

test-all: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# Python 3.12 with every `name>=version` of pyproject.toml pinned to that version, run from the checkout.
# The deselected test compares with stored losses, and an older Pillow gives slightly different augmented images.
test-lower-bounds: TESTS ?= -m "not exhaustive" -n 2 --ignore tests/unit/test_packaging.py \
	--deselect "tests/compat/test_files.py::test_resumed_run_matches_uninterrupted_run[imagenet_s]"
test-lower-bounds: install-dev
	$(BIN)/uv venv --no-project --allow-existing --python "$(LOWER_BOUNDS_PYTHON)" "$(LOWER_BOUNDS_VENV)"
	grep -oE '"[A-Za-z][][A-Za-z0-9_-]*>=[0-9.]+"' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' \
		> "$(LOWER_BOUNDS_VENV)/constraints.txt"
	$(BIN)/uv pip install --python "$(LOWER_BOUNDS_VENV)" --only-binary :all: \
		--constraints "$(LOWER_BOUNDS_VENV)/constraints.txt" --requirements pyproject.toml --extra dev
	PYTHONPATH="$(CURDIR)/.pkg" OMP_NUM_THREADS=1 "$(LOWER_BOUNDS_VENV)/bin/python" -m pytest $(TESTS)

# Ten minutes for each group of parsers. FUZZ=--help lists the options.
fuzz: install-dev
	PYTHONPATH=tests OMP_NUM_THREADS=1 $(BIN)/python -m fuzz $(FUZZ)

# In the active environment, so that nothing is downloaded. The benchmark runs even if a test fails.
gpu:
	@PYTHONPATH="$(CURDIR)/.pkg:$$PYTHONPATH" HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PYTHON) benchmarks/gpu.py --tests

docs: install
	$(BIN)/python scripts/settings_reference.py

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install:
	@scripts/install.sh

install-dev:
	@scripts/install.sh dev
