PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

# The install is editable, so only these call for another.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard core/csrc/*.* core/csrc/*/*)

.PHONY: demo test test-full test-gpu lint bench

demo: $(VENV)/.has-hf
	$(BIN)/python recipes/hf_finetune.py $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4
	LEANADAM_TEST_DEVICE=simulated $(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/device

# The same device tests, on the accelerator that torch finds.
test-gpu: $(VENV)/.has-test
	LEANADAM_TEST_DEVICE=real $(BIN)/pytest tests/device

# Every combination of options, and a tensor past 2^31 elements, which takes 14 GB.
test-full: lint
	$(BIN)/pytest --full

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory $(if $(TEXT),--text $(TEXT))
	$(BIN)/python -m benchmarks.fidelity $(if $(TEXT),--text $(TEXT))
	$(BIN)/python -m benchmarks.training $(if $(TEXT),--text $(TEXT))

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	touch $@

$(VENV)/.has-%: $(BUILD_INPUTS) | $(VENV)/.has-torch
	$(PIP) --editable ".[$*]"
	touch $@
