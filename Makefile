PYTHON ?= python3
BIN := .venv/bin
# Ray starts many processes, and without bytecode each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
CORE := $(wildcard kernels/paceline_kernels/cpu/core/*)
# The Triton that CUDA builds of the pinned torch carry. It is installed beside the tests' own.
CUDA_TRITON := .venv/triton-3.7.1
OLDEST_RAY := .venv/ray-2.60.0
# Torch's threads must not spin, since the two workers share their cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup run check test test-long test-oldest-ray soak tools lint format gpu-rehearse gpu-check clean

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

# The hub is off and its cache empty, so a test that lacks its `download` marker fails here.
check: lint
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models $(PYTEST) \
		-m 'not (ray or download or slow or long or soak)' $(ARGS)

test: lint $(if $(filter Linux,$(shell uname)),$(CUDA_TRITON))
	$(PYTEST) $(ARGS)

# A thousand streams through faults, rollouts, autoscaling, more layouts and more cards. About an hour.
test-long: setup
	$(BIN)/pytest -m long $(ARGS)

# The tests that start a cluster, on the oldest Ray that pyproject.toml accepts.
test-oldest-ray: $(OLDEST_RAY)
	PYTHONPATH=$(abspath $<) $(BIN)/pytest -m 'ray and not long and not soak' $(ARGS)

# Twenty minutes of mixed traffic, with each process's memory.
soak: setup
	$(BIN)/pytest -m soak --capture=no

# Chromium and promtool, as root on Debian. Tests that lack a program skip, and name it.
tools: .venv/bin/promtool

.venv/bin/promtool: | setup
	apt-get update --quiet=2
	apt-get install --quiet=2 --yes --no-install-recommends chromium
	cd .venv && apt-get download prometheus && dpkg --extract prometheus_*.deb prometheus
	cp .venv/prometheus/usr/bin/promtool $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Whole GPU steps at real shapes, with no card.
gpu-rehearse: $(CUDA_TRITON)
	PYTHONPATH=$< $(BIN)/python -m tools.gpu_rehearse $(ARGS)

$(CUDA_TRITON) $(OLDEST_RAY): | setup
	$(BIN)/pip install --quiet --no-deps --target $@ $(subst -,==,$(notdir $@))

# Needs no `make setup`: it runs on the PYTHON that a GPU machine already has.
gpu-check:
	PYTHONPATH="kernels:workers:cluster:$$PYTHONPATH" $(PYTHON) -m tools.gpu_check $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info kernels/paceline_kernels/cpu/*.so
