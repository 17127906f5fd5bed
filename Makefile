# Every target sets up what it needs in .venv. `make run ARGS=model.onnx` serves your own model.

PYTHON ?= python3
ARGS ?= --demo
SELF_CONTAINED := not (full or image or reference)
BY_FILE := --dist loadfile --no-loadscope-reorder
BIN := .venv/bin
# Every pytest process imports each file that it is given, which takes longer than many tests.
files_marked = $$(grep -rlE --include='test_*.py' 'mark\.($(1))' tests | sort)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of servers, each of which would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-grpcio test-placement test-full test-reference test-zoo image test-image docs lint generate bench soak fuzz

run: .venv/base.stamp
	@exec $(BIN)/onnxserve serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest -q -m "not slow and $(SELF_CONTAINED)" -n 3 $(BY_FILE)

# The tests of the gRPC port, once more on the other engine.
test-grpcio: .venv/dev.stamp
	ONNXSERVE_GRPC_ENGINE=grpcio $(BIN)/pytest -q -m "grpc and $(SELF_CONTAINED)"

# The contract, once more with every model in a process of its own.
test-placement: .venv/dev.stamp
	ONNXSERVE_PLACEMENT=process $(BIN)/pytest -q -m served tests/contract

# Crashes, updates and outages, the backend cases, fresh installs, outside clients and a downloaded model.
# They wait more than the others do, so more of them run at once.
test-full: .venv/dev.stamp
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(BIN)/pytest -q -m "slow or full" -n 5 $(BY_FILE) \
		$(call files_marked,slow|full)

# Compares the tasks' answers with those of transformers, sentence-transformers and Ultralytics, in an
# environment of its own. It needs 10 GB.
test-reference: .venv/dev.stamp
	test -x build/reference/bin/python || $(PYTHON) -m venv build/reference
	build/reference/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 sentence-transformers timm \
		ultralytics onnx onnxscript onnxruntime
	$(BIN)/pytest -q -s -m reference $(call files_marked,reference)

# Exports real models with today's tools, once, and checks how each is batched. It needs 10 GB.
test-zoo: .venv/dev.stamp
	test -x build/zoo/env/bin/python || $(PYTHON) -m venv build/zoo/env
	build/zoo/env/bin/pip install --quiet torch==2.13.0 transformers onnx onnxscript onnxruntime \
		matplotlib opencv-python-headless polars psutil requests
	build/zoo/env/bin/pip install --quiet --no-deps rapidocr-onnxruntime==1.4.4 ultralytics
	build/zoo/env/bin/python scripts/export_zoo.py build/zoo/models
	ZOO=build/zoo/models $(BIN)/pytest -q tests/batching/test_zoo.py

image:
	scripts/build_image $(IMAGE_ARGS)

test-image: image .venv/dev.stamp
	$(BIN)/pytest -q -m image $(call files_marked,image)

docs: .venv/dev.stamp
	$(BIN)/mkdocs serve

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd clients/python && ../../$(BIN)/mypy --cache-dir ../../.mypy_cache
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_schemas.py --check
	$(BIN)/python scripts/generate_reference.py --check

generate: .venv/dev.stamp
	$(BIN)/python scripts/generate_schemas.py
	$(BIN)/python scripts/generate_reference.py

# These need two idle cores. The first run installs the peers into build/peers.
bench: .venv/dev.stamp
	$(INSTALL) matplotlib fastapi uvicorn
	$(BIN)/python benchmarks/compare.py --chart build/benchmarks.svg $(BENCH_ARGS)
	$(BIN)/python benchmarks/mixed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/placement.py
	$(BIN)/python benchmarks/batching.py
	$(BIN)/python benchmarks/tasks.py
	$(BIN)/python benchmarks/pipelines.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/releases.py
	$(BIN)/python benchmarks/on_demand.py
	$(BIN)/python benchmarks/lifecycle.py
	$(BIN)/python benchmarks/overload.py
	$(BIN)/python benchmarks/admission.py
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/sizing.py

soak: .venv/dev.stamp
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/grpc_endurance.py

# Finds go to build/fuzz. Move each to tests/fuzz/finds, where `make test` replays it.
FUZZ_SECONDS ?= 30
fuzz: .venv/dev.stamp
	$(INSTALL) atheris
	$(BIN)/python tests/fuzz/run.py $(FUZZ_SECONDS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "onnxserve needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/python scripts/run_uv.py pip install --quiet --python $(BIN)/python -c constraints.txt -e ".[dev]"
	@touch $@ .venv/base.stamp
