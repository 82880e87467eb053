PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip would compile every file of every package. Python compiles only the few that are imported.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PEERS := build/bench-peers
VLLM := build/vllm
LLAMA_CPP := build/llama.cpp
FLOOR := build/floor
FLOOR_VERSION := $(shell sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' pyproject.toml)

# A worker for each core, with one thread each: OpenMP crawls when its threads must share cores.
WORKERS := --numprocesses auto --maxprocesses 4 --dist loadfile
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS)

.PHONY: demo test-fast test test-system test-floor docs lint bench setup vllm

demo: setup
	SEMIOPEN_HOME=build/demo/home $(BIN)/semiopen pack HuggingFaceTB/SmolLM2-135M-Instruct \
		--epsilon 0.05 -o build/demo/package --overwrite
	SEMIOPEN_HOME=build/demo/home $(BIN)/python examples/generate.py build/demo/package

test-fast: setup
	$(PYTEST) -m "not slow and not system"

test: setup
	$(PYTEST) -m "not system"

test-system: setup vllm $(LLAMA_CPP)/.ready
	TEST_LLAMA_CPP=$(abspath $(LLAMA_CPP))/bin $(PYTEST) -m system

# With the oldest transformers that pyproject.toml admits. For other tests: ARGS=tests/runtime
test-floor: setup $(FLOOR)/.ready
	OMP_NUM_THREADS=1 NEWEST_PYTHON=$(abspath $(BIN))/python $(FLOOR)/bin/python -m pytest \
		$(WORKERS) -m "not system" $(or $(ARGS),@tests/floor/selection.txt)

docs: setup
	$(BIN)/mkdocs build --strict --site-dir build/site

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For some rows only, or with options: make bench ARGS="seal unseal --runs 9"
bench: setup vllm $(PEERS)/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

setup: $(VENV)/.ready

# torch goes first and alone, so that no other package pulls in a different build of it.
$(VENV)/.ready: pyproject.toml requirements-dev.txt requirements-docs.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --requirement requirements-dev.txt --requirement requirements-docs.txt --editable .
	touch $@

# Beside the environment and not in it, so that the peers use its torch and change none of its pins.
$(PEERS)/.ready: requirements-bench.txt | setup
	rm -rf $(PEERS)
	$(BIN)/pip install --quiet --no-deps --target $(PEERS) --requirement requirements-bench.txt
	touch $@

vllm: $(VLLM)/.ready

# Apart from the main environment, whose pins vLLM's do not allow.
$(VLLM)/.ready: pyproject.toml requirements-vllm.txt tools/build_vllm.py
	rm -rf $(VLLM)
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile torch==2.13.0
	$(VLLM)/bin/pip install --quiet --no-compile --requirement requirements-vllm.txt --editable '.[onnx]'
	$(VLLM)/bin/python tools/build_vllm.py
	touch $@

# It makes the GGUF files that the tests trace.
$(LLAMA_CPP)/.ready:
	rm -rf $(LLAMA_CPP)
	micromamba create --quiet --yes --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge 'llama.cpp=*=cpu*'
	touch $@

# An environment that holds transformers alone, and borrows all else. Unlike a folder on PYTHONPATH,
# it reaches every process that a test starts.
$(FLOOR)/.ready: pyproject.toml | setup
	$(BIN)/python -m venv --clear --without-pip $(FLOOR)
	$(BIN)/pip --python $(FLOOR)/bin/python install --quiet --no-compile --no-deps \
		transformers==$(FLOOR_VERSION)
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/*/site-packages)')" \
		>"$$(echo $(FLOOR)/lib/*/site-packages)/borrowed.pth"
	touch $@
