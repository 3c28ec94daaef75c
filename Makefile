PYTHON ?= python3
BIN := .venv/bin
ARGS ?=
# `make parity CPU=1` takes PyTorch's CPU build, which is about 5 GB smaller.
TORCH_INDEX ?= $(if $(CPU),https://download.pytorch.org/whl/cpu)

export OPENVINO_TELEMETRY_OPTOUT = 1
export ORT_DISABLE_TELEMETRY = 1

.PHONY: parity setup test test-oldest lint gate gpu-test benchmark gpu-benchmark

parity: .venv/.base ## The main job; add options with ARGS="..."
	$(BIN)/pytest parity --model yolov8 $(ARGS)

setup: .venv/.dev ## Everything that development needs

test: .venv/.dev ## Tests on real models run when PARITY_TEST_DATA is set
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not gpu and not smoke" $(ARGS)

# The floors of pyproject.toml. A library that OLDEST_PYTHON has at its floor, such as a Jetson's PyTorch, is used as it is.
OLDEST_PYTHON ?= python3.10
OLDEST ?= .venv-oldest
SMOKE := tests/test_smoke.py tests/compare tests/graph/test_convert.py tests/graph/test_quantise.py

test-oldest: $(OLDEST)/.floors ## A sample of the tests; name others with ARGS
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -m "not gpu" $(or $(ARGS),$(SMOKE))

$(OLDEST)/.floors: pyproject.toml
	$(OLDEST_PYTHON) -m venv --system-site-packages $(OLDEST)
	sed -nE '/^dependencies/,/^]/s/^  "([a-z0-9-]+)>=([0-9.]+).*/\1==\2.*/p' pyproject.toml > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[yolo]"
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gate: .venv/.base ## The accuracy gate, on the bundled model unless ARGS says otherwise
	$(BIN)/parity gate $(or $(ARGS),--model yolov8 --max-drop 0.02)

benchmark: .venv/.dev ## Needs PARITY_TEST_DATA; name some with ARGS="layers diff"
	$(BIN)/python -m benchmarks $(ARGS)

# A GPU host often has no network and its own PyTorch, so these two use .venv only if it is there.
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))

gpu-test:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA device')"
	$(GPU_PYTHON) -m pytest -m gpu $(ARGS)

gpu-benchmark:
	$(GPU_PYTHON) -m benchmarks --gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install --quiet torch torchvision --index-url $(TORCH_INDEX))

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q parity
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q parity
	touch $@ .venv/.base
