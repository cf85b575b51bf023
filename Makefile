PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
# uv fetches PyTorch's gigabytes in parallel, and links what two environments share.
UV = $(BIN)/uv --quiet
# It leaves compiling to the first import, so without cached bytecode each process would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
# Box2D is built for a few tests, which gain nothing from minutes of optimizing.
QUICK_BUILD = CFLAGS=-O0 CXXFLAGS=-O0
CPPRB = cpprb-11.0.0

.PHONY: demo test test-oldest lint wheel-test docs bench pins

demo: .venv/demo
	$(BIN)/sb3-mrm study demo --out runs/demo --jobs 2

# In the order of their names, since by size the slow tests of studies would come last and leave a core idle.
test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-oldest: .venv-oldest/dev
	.venv-oldest/bin/pytest $(OLDEST_TESTS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-test: .venv/dev
	.ci/wheel-test

docs: .venv/docs
	$(BIN)/mkdocs build --strict --site-dir site

bench: .venv-bench/bench
	for name in buffers her data atari footprint pauses soak algorithms dqn_speed dqn_targets dqn_parts \
		'recurrent --tables speed padding' interfaces envs study report; do \
		OMP_NUM_THREADS=1 .venv-bench/bin/python -m benchmarks.$$name || exit; done

# Nightly builds get deleted, so they have no pin.
pins: | $(BIN)/uv
	$(UV) pip compile pyproject.toml --extra dev --upgrade --no-annotate --no-emit-package tfp-nightly \
		--custom-compile-command 'make pins' --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV) pip install --python .venv -c constraints.txt -e ".[study]" pygame-ce
	touch $@

.venv/docs: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV) pip install --python .venv -c constraints.txt -e ".[docs]"
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(QUICK_BUILD) $(UV) pip install --python .venv -c constraints.txt -e ".[dev]"
	touch $@ .venv/docs .venv/demo

# The peers cap some shared dependencies below our pins, so only the versions that matter are fixed.
# cpprb has no wheel for this Python, and its source reads a field that NumPy 2 has put behind a function.
.venv-bench/bench: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV) venv --clear --python $(PYTHON) .venv-bench
	grep -E '^(torch|numpy|numba|gymnasium|stable-baselines3)==' constraints.txt > .venv-bench/constraints.txt
	$(BIN)/pip download --quiet --no-deps --no-binary cpprb --dest .venv-bench $(subst -,==,$(CPPRB))
	tar -xzf .venv-bench/$(CPPRB).tar.gz -C .venv-bench
	sed -i.old 's/__pyx_v_d->subarray/PyDataType_SUBARRAY(__pyx_v_d)/' .venv-bench/$(CPPRB)/cpprb/*.cpp
	$(UV) pip install --python .venv-bench -c .venv-bench/constraints.txt .venv-bench/$(CPPRB) -e ".[bench]"
	touch $@

.venv-oldest/dev: .venv/dev .ci/install-oldest
	.ci/install-oldest
	touch $@
