PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint setup

demo: setup
	SEMIOPEN_HOME=build/demo/home $(BIN)/semiopen pack HuggingFaceTB/SmolLM2-135M-Instruct \
		--epsilon 0.05 -o build/demo/package --overwrite
	SEMIOPEN_HOME=build/demo/home $(BIN)/python examples/generate.py build/demo/package

# A worker for each core, with one thread each: OpenMP crawls when its threads must share cores.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.ready

# torch goes first and alone, so that no other package pulls in a different build of it.
$(VENV)/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
