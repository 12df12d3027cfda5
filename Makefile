PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Compiling every installed module takes a minute, so Python compiles those that it imports and caches the bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: baseline install demo test test-cuda lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/sas demo --out runs/demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-cuda: $(INSTALLED)
	SAS_TEST_CUDA=1 $(BIN)/pytest tests/test_cuda.py

baseline: $(INSTALLED)
	$(BIN)/pytest tests/test_algorithm_version.py
	$(BIN)/python -m scripts.update_baseline

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
