PYTHON ?= python3
BIN := .venv/bin
# Compiling only the modules that are imported, and keeping them, saves a minute of the install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs gpu-check lint test test-clients test-device test-main

demo: .venv/installed
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		train.py --config quickstart.yaml

test: .venv/installed-dev
	$(MAKE) -j 3 --output-sync lint test-device test-main

test-main: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# In a process of their own, because they register a device.
test-device: .venv/installed-dev
	$(BIN)/pytest -q tests/device

docs: .venv/installed
	$(BIN)/python scripts/redraw.py

gpu-check: .venv/installed-dev
	$(BIN)/python scripts/gpu_check.py

test-clients: .venv/installed-clients
	$(BIN)/pytest -q -n 2 --dist worksteal tests/clients

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-clients: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -e '.[dev,clients]'
	touch $@ .venv/installed-dev .venv/installed
