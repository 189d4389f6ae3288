PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# With an NVIDIA card this is the extra that uses it. CUDA 13 needs driver 580 and a Turing card.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }')
comma := ,
EXTRAS ?= dev$(if $(CUDA),$(comma)$(CUDA))
# The extras are in its name, so that other extras install again.
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

# httpcore2 2.19 overflows on a timeout of over 24 days, and then no weights can be downloaded.
ifeq ($(shell [ "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 86400 ] && echo long),long)
export HF_HUB_ETAG_TIMEOUT := 86400
endif

.PHONY: install demo test test-slow test-as-gpu test-docs test-wheel lint benchmark gpu-compile gpu-report

install: $(INSTALLED)

$(INSTALLED): pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --quiet --no-deps --requirement benchmarks/peers.txt
	touch $@

demo: install
	$(BIN)/jaxperturb demo

test: install
	$(PYTEST) -m "not slow and not docs" $(ARGS)

test-slow: install
	$(PYTEST) -m slow

# Gives the CPU a card's schedule, kernels and TF32. `make test-as-gpu AS_GPU=tests` runs all of it.
AS_GPU ?= tests/gpu tests/engine/test_shapes.py tests/defend/test_certificates.py tests/test_bfloat16.py
test-as-gpu: install
	$(PYTEST) --as-gpu -m "not slow and not docs" $(AS_GPU)

# Runs every Python block and command in the README and docs/ as written, and
# each docstring's example.
test-docs: install
	$(PYTEST) -m docs $(ARGS)

# Installs a built wheel in a fresh environment outside the checkout, and runs the demo there.
test-wheel: install
	.ci/wheel $(BIN)/python

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.table $(ARGS)

# Needs no card. JAX's CUDA plugin gets an environment of its own, as it complains without one.
GPU_VENV ?= .venv-h100
gpu-compile:
	$(MAKE) install VENV=$(GPU_VENV) EXTRAS=cuda
	$(GPU_VENV)/bin/python -m benchmarks.gpu.compile $(ARGS)

# Installs nothing. It takes the project's environment if there is one, and otherwise $(PYTHON).
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu.report $(ARGS)
