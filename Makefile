# Each target sets up what it needs in .venv; test-lowest and clients have environments of their own.
PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

# For the demo: another file, its sizes (as in ARGS="--dim seq=64"), its samples, and the budgets.
MODEL ?=
ARGS ?=
SAMPLES ?=
ERROR ?= 0.01
TRIALS ?= 500

.PHONY: test test-lowest demo bench clients gpu-check

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The tests, on the lowest versions that pyproject.toml admits. ARGS goes to pytest.
LOWEST := build/lowest
test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/pytest -n auto --maxprocesses 8 $(ARGS)

$(LOWEST)/ready: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --requirement $(LOWEST)/requirements.txt --editable .
	touch $@

ifeq ($(MODEL),)
demo: FILE = $$($(BIN)/python -m benchmarks.models minilm)
demo: ARGS = --dim batch_size=1 --dim sequence_length=128
demo: SAMPLES = build/demo-sentences
demo: build/demo-sentences
else
demo: FILE = $(MODEL)
endif
demo: .venv/has-demo
	mkdir -p build
	file="$(FILE)" && db="build/demo-$$(printf %s "$$file" | cksum | cut -d' ' -f1).db" && \
	$(BIN)/tune "$$file" $(ARGS) --trials $(TRIALS) --db "$$db" \
		$(if $(SAMPLES),--inputs "$(SAMPLES)" --error $(ERROR)) && \
	$(BIN)/build --from-db --db "$$db" -o build/demo.tw
	$(BIN)/tilewright bench build/demo.tw --against onnxruntime --source "$(FILE)" \
		$(if $(SAMPLES),--inputs "$(SAMPLES)")

build/demo-sentences: | .venv/has-demo
	$(BIN)/python -m benchmarks.samples minilm $@.part && mv $@.part $@

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

# The libraries of docs/libraries.md, of which Optimum needs an earlier transformers than .venv has.
CLIENTS ?= build/clients
clients: $(CLIENTS)/ready
	$(CLIENTS)/bin/python -m benchmarks.clients $(ARGS)

$(CLIENTS)/ready: pyproject.toml
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --quiet --editable ".[clients]"
	touch $@

# It installs nothing, so that it needs no network, and uses .venv if that is there.
# ARGS names parts, as in ARGS="machine models".
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu.check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
