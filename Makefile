PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint wheel-test bench pins

demo: .venv/installed
	$(BIN)/sb3-mrm study demo --out runs/demo --jobs 2

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-test: .venv/installed
	.ci/wheel-test

bench: .venv-bench/installed
	for name in buffers stock_dqn footprint envs dqn_speed recurrent study; do \
		OMP_NUM_THREADS=1 .venv-bench/bin/python -m benchmarks.$$name || exit; done

pins: .venv/installed
	$(BIN)/python .ci/pins.py > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# The peers cap some shared dependencies below our pins, so only the versions that matter are fixed.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	grep -iE '^(torch|numpy|numba|gymnasium|stable.baselines3)==' constraints.txt > .venv-bench/constraints.txt
	.venv-bench/bin/pip install --quiet -c .venv-bench/constraints.txt -e ".[bench]"
	touch $@
