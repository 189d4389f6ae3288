PYTHON ?= python3
VENV ?= .venv
# `make EXTRAS=dev,cuda test` on a machine with an NVIDIA GPU
EXTRAS ?= dev
BIN := $(VENV)/bin

.PHONY: install demo test test-slow test-docs test-wheel lint benchmark

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --quiet --no-deps --requirement benchmarks/peers.txt
	touch $@

demo: install
	$(BIN)/jaxperturb demo

test: install
	$(BIN)/pytest -q --numprocesses 2 -m "not slow and not docs"

test-slow: install
	$(BIN)/pytest -q --numprocesses 2 -m slow

# Runs every Python block and command in the README and docs/ as written, and
# each docstring's example.
test-docs: install
	$(BIN)/pytest -q --numprocesses 2 -m docs

# Installs a built wheel in a fresh environment outside the checkout, and runs the demo there.
test-wheel: install
	.ci/wheel $(BIN)/python

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.table
