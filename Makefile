PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmarks

demo: .venv/.base
	$(BIN)/hwsim demo

test: lint
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p hwsim
	$(BIN)/lint-imports

# PHOTOS is a folder that holds eval/ and calibration/, and TENSOR_CORES one that holds the recordings.
benchmarks: .venv/.dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.datapaths
	$(BIN)/python -m benchmarks.dumps
	$(BIN)/python -m benchmarks.identify $(TENSOR_CORES)
	$(BIN)/python -m benchmarks.rtl $(PHOTOS)
	$(BIN)/python -m benchmarks.accuracy $(PHOTOS)
	$(BIN)/python -m benchmarks.format_accuracy $(PHOTOS)
	$(BIN)/python -m benchmarks.pt2e $(PHOTOS)
	$(BIN)/python -m benchmarks.memory $(PHOTOS)

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
