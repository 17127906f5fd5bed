# Every target sets up what it needs in .venv. `make run ARGS=model.onnx` serves your own model.

PYTHON ?= python3
ARGS ?= --demo
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test test-full lint generate bench

run: .venv/base.stamp
	@exec $(BIN)/onnxserve serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest -q -m "not full"

# The backend cases, fresh installs, outside clients and a downloaded model.
test-full: .venv/dev.stamp
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(BIN)/pytest -q -m full

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_schemas.py --check

generate: .venv/dev.stamp
	$(BIN)/python scripts/generate_schemas.py

# Needs two idle cores and h2load.
bench: .venv/dev.stamp
	$(BIN)/python benchmarks/request_path.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "onnxserve needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/base.stamp
