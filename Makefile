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

# DATA holds photos/, tensor-cores/ and text/. PHOTOS or TENSOR_CORES names one that lies elsewhere.
benchmarks: .venv/.dev
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(PHOTOS),--photos "$(PHOTOS)") \
		$(if $(TENSOR_CORES),--tensor-cores "$(TENSOR_CORES)")

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
