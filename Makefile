PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint lit pytest

demo: .venv/installed
	$(BIN)/fp8-iree run samples/mlir/linear_gelu.mlir --check

# mypy uses one core, and lit fills the other.
test: .venv/installed
	$(MAKE) --jobs=2 lint lit
	$(MAKE) pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lit: .venv/installed
	$(BIN)/lit --succinct --verbose test/lit

pytest: .venv/installed
	$(BIN)/pytest --numprocesses auto --dist loadgroup --quiet

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
