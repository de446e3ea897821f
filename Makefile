# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

# For the demo: another file, its sizes (as in ARGS="--dim seq=64"), and the budget.
MODEL ?=
ARGS ?=
TRIALS ?= 500

.PHONY: test demo bench gpu-check

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 8

ifeq ($(MODEL),)
demo: FILE = $$($(BIN)/python -m benchmarks.models minilm)
demo: ARGS = --dim batch_size=1 --dim sequence_length=128
else
demo: FILE = $(MODEL)
endif
demo: .venv/has-demo
	mkdir -p build
	file="$(FILE)" && db="build/demo-$$(printf %s "$$file" | cksum | cut -d' ' -f1).db" && \
	$(BIN)/tune "$$file" $(ARGS) --trials $(TRIALS) --db "$$db" && \
	$(BIN)/build --from-db --db "$$db" -o build/demo.tw
	$(BIN)/tilewright bench build/demo.tw --against onnxruntime

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

# It installs nothing, so that it needs no network. It uses .venv if that is there.
gpu-check: RUN = $(or $(wildcard $(BIN)/python),$(PYTHON)) -m
gpu-check:
	$(RUN) benchmarks.gpu --probe
	REAL_GPU=1 $(RUN) pytest -n auto --maxprocesses 8 tests/gpu
	$(RUN) benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
