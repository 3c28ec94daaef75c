PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: parity setup test lint gate gpu-test benchmark gpu-benchmark

parity: .venv/.base ## The main job; add options with ARGS="..."
	$(BIN)/pytest parity --model yolov8 $(ARGS)

setup: .venv/.dev ## Everything that development needs

test: .venv/.dev ## Tests on real models run when PARITY_TEST_DATA is set
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not gpu" $(ARGS)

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

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q parity
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q parity
	touch $@ .venv/.base
