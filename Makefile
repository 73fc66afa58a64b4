PYTHON ?= python3
BIN := .venv/bin
CORE := $(wildcard kernels/paceline_kernels/cpu/core/*)

.PHONY: setup run test lint format gpu-check clean

setup: .venv/installed

# Torch goes first and alone, so that no other package's range can choose its build.
.venv/installed: pyproject.toml setup.py constraints.txt $(CORE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt torch
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --editable '.[dev]'
	touch $@

# Options go in ARGS, as in: make run ARGS='--port 8080'
run: setup
	exec $(BIN)/paceline serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Needs no `make setup`: it runs on the PYTHON that a GPU machine already has.
gpu-check:
	PYTHONPATH="kernels:workers:cluster:$$PYTHONPATH" $(PYTHON) -m tools.gpu_check $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info kernels/paceline_kernels/cpu/*.so
