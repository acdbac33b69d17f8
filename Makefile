# Each target first makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
# Passed on to pytest or to the benchmarks: make test ARGS="-k pool"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml plugins/*/hatch_build.py)

.PHONY: demo demo-text test test-all lint docs conform benchmark

demo: $(VENV)/.demo
	@$(BIN)/python examples/classify_photo.py

demo-text: $(VENV)/.demo
	$(BIN)/offramp lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o build/smol $(ARGS)
	$(BIN)/offramp generate build/smol "Why is the sky blue?"

test: $(VENV)/.test $(VENV)/.oracle
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.test $(VENV)/.oracle
	$(PYTEST) -m "slow or not slow" $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=examples/offramp-extension/src:examples/offramp-onnxruntime/src:examples/offramp-int8/src $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	rm -rf build/scaffold && $(BIN)/offramp new-backend scaffold --dir build/scaffold >/dev/null
	$(BIN)/mypy build/scaffold/src

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

conform: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/offramp conform xnnpack openvino qnn mps enn --all --jobs 2 --table docs/operators.md $(ARGS)

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: requirements/torch.txt | $(BIN)/python
	@$(INSTALL) -r $<
	@touch $@

$(VENV)/.demo: requirements/demo.txt $(PROJECTS) $(VENV)/.torch
	@$(INSTALL) -r $<
	@touch $@

$(VENV)/.test: requirements/test.txt requirements/demo.txt requirements/pte.txt $(PROJECTS) $(VENV)/.torch
	@$(INSTALL) -r $<
	@touch $@

# The ENN tests compare with ExecuTorch 1.6. It pins another torch, so it gets a folder of its own.
$(VENV)/.oracle: | $(BIN)/python
	@$(INSTALL) --no-deps --no-compile --upgrade --target $(VENV)/executorch-1.6 executorch==1.6.0
	@touch $@

$(VENV)/.benchmark: requirements/benchmark.txt $(VENV)/.test
	@$(INSTALL) -r $<
	@touch $@
