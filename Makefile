PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint lit wheel pytest

demo: .venv/installed
	$(BIN)/fp8-iree run samples/mlir/linear_gelu.mlir --check

# These three leave cores idle, and pytest does not.
test: .venv/installed
	$(MAKE) --jobs=2 lit wheel lint
	$(MAKE) pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lit: .venv/installed
	$(BIN)/lit --succinct --verbose test/lit

wheel: .venv/installed
	test/install.sh

# Each worker has a core, and numpy's threads would only take turns on it.
pytest: .venv/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadgroup --quiet

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
