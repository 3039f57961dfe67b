PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

# Only what is imported gets compiled, and once: that is quicker than either all at install or all at each start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all lint

demo: .venv/.core
	$(BIN)/python examples/lqr_finite_class.py

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-all: .venv/.dev
	$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.uv: .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install -q uv
	touch $@

.venv/.core: .venv/.uv setup.cfg
	$(INSTALL) -e ".[plot]"
	touch $@

# Box2D has no wheel for this Python. These flags halve the time that it takes to compile.
.venv/.dev: .venv/.uv setup.cfg
	CFLAGS="-O1 -g0" CXXFLAGS="-O1 -g0" $(INSTALL) -e ".[plot,test,lint]"
	touch $@
