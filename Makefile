PYTHON ?= python3
BIN := .venv/bin
# Each of pytest's workers has a core, and numpy's threads would only take turns on it.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadgroup --quiet
# Few of the frameworks' modules are ever imported, so Python compiles them and pip does not.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint lit wheel docs pytest

demo: .venv/installed-core
	$(BIN)/fp8-iree run samples/mlir/linear_gelu.mlir --check

# Every pass's lit tests, and every sample against float64 on the CPU.
quick: lit
	$(BIN)/ruff check .
	$(PYTEST) test/e2e/test_samples.py --device cpu

# These four leave cores idle, and pytest does not.
test: .venv/installed
	$(MAKE) --jobs=2 lit wheel lint docs
	$(MAKE) pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lit: .venv/installed
	$(BIN)/lit --succinct --verbose test/lit

wheel: .venv/installed
	test/install.sh

docs: .venv/installed
	$(BIN)/mkdocs build --quiet

pytest: .venv/installed
	$(PYTEST)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed-core: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ .venv/installed-core
