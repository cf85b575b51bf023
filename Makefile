PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-oldest lint wheel-test bench pins

demo: .venv/installed
	$(BIN)/sb3-mrm study demo --out runs/demo --jobs 2

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-test: .venv/installed
	.ci/wheel-test

bench: .venv-bench/installed
	for name in buffers her atari footprint pauses soak algorithms dqn_speed dqn_targets recurrent envs study report; do \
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

# The oldest SB3 and Gymnasium that pyproject.toml admits, with our pins for the rest.
.venv-oldest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	grep -viE '^(gymnasium|stable.baselines3|shimmy)==' constraints.txt > .venv-oldest/constraints.txt
	grep -oE '(gymnasium|stable-baselines3)>=[0-9.]+' pyproject.toml | tr '>' = >> .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/constraints.txt -e ".[dev]"
	touch $@
