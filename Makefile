# Each target sets up the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The newest JAX, and with it the benchmarks, needs Python 3.12 or newer.
NEWEST ?= $(or $(shell .ci/newest-python),$(PYTHON))
# With CASES=, `make test` runs every case of the long sweeps too.
CASES ?= not exhaustive
BENCH = PYTHONPATH=.:examples

.PHONY: demo test lint wheel-test check-models bench bench-peers bench-hosts bench-rounding bench-gpu bench-compile

demo: $(VENV)/ready
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(VENV)/ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "$(CASES)" $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-test: $(VENV)/ready
	.ci/check-package $(BIN)/python

check-models: .venv-frameworks/ready
	.venv-frameworks/bin/python -m pytest -q tests/examples/test_frameworks.py
	$(BENCH) .venv-frameworks/bin/python -m benchmarks.run.other_frameworks $(ARGS)

bench: .venv-bench/ready
	$(BENCH) .venv-bench/bin/python -m benchmarks.run $(ARGS)
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.scaling
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.fully_sharded
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.budget
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.microbatches
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.models
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.waiting

bench-peers: .venv-peers/ready
	$(MAKE) bench ARGS="--torch-python .venv-peers/bin/python $(ARGS)"

bench-hosts: .venv-bench/ready .venv-peers/ready
	$(BENCH) .venv-bench/bin/python -m benchmarks.hosts --torch-python .venv-peers/bin/python --plot docs/hosts.png $(ARGS)

bench-rounding: .venv-bench/ready
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.rounding gpt --plot docs/rounding-gpt.png
	$(BENCH) .venv-bench/bin/python -m benchmarks.run.rounding llama --plot docs/rounding-llama.png

bench-gpu: .venv-gpu/ready
	.venv-gpu/bin/python -m benchmarks.run.one_device $(ARGS)

bench-compile: .venv-gpu/ready .venv-bench/ready
	.venv-gpu/bin/python -m benchmarks.compile llama h100-8 --only layers=scanned
	.venv-gpu/bin/python -m benchmarks.compile llama h100-8 --only layers=list
	.venv-gpu/bin/python -m benchmarks.compile llama h100-8 --only layers=list-of-8 mesh=8 stage=3
	.venv-gpu/bin/python -m benchmarks.compile llama h100-8 --only optimizer=muon layers=scanned stage=3
	.venv-gpu/bin/python -m benchmarks.compile llama h100-8 --only step=offload layers=scanned layers=70b mesh=8 stage=3
	.venv-gpu/bin/python -m benchmarks.compile.budget --plot docs/budget.png
	.venv-gpu/bin/python -m benchmarks.compile.sequence
	.venv-gpu/bin/python -m benchmarks.compile.nodes
	.venv-gpu/bin/python -m benchmarks.compile.published
	.venv-gpu/bin/python -m benchmarks.compile.plan
	.venv-gpu/bin/python -m benchmarks.compile.command
	$(BENCH) .venv-bench/bin/python -m benchmarks.compile.examples
	.venv-gpu/bin/python -m benchmarks.compile step h100-8
	.venv-gpu/bin/python -m benchmarks.compile memory h100-8
	.venv-gpu/bin/python -m benchmarks.compile memory cpu-8

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

.venv-bench/ready: PACKAGES = -e ".[examples]"
.venv-peers/ready: PACKAGES = -e ".[peers]"
.venv-frameworks/ready: PACKAGES = -e ".[dev,frameworks]"
.venv-gpu/ready: PACKAGES = -e . "jax[cuda13]" matplotlib
.venv-bench/ready .venv-peers/ready .venv-frameworks/ready .venv-gpu/ready: pyproject.toml
	$(NEWEST) -m venv $(@D)
	$(@D)/bin/python -m pip install -q $(PACKAGES)
	touch $@
