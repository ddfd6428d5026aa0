PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Tests compare with AIHWKit. It requires torchvision, which they do not use and which would replace torch.
AIHWKIT := --no-deps aihwkit==1.1.0
FLOORS ?= build/floors
# Specs, each datapath against its reference, stored programs, and the commands from end to end.
QUICK_TESTS := tests/spec/test_spec.py tests/formats/test_formats.py tests/engine tests/graph \
	$(addprefix tests/datapaths/test_,table.py integer_cases.py integer_kernels.py float_cases.py analog.py) \
	tests/cli/test_commands.py tests/verify/test_export.py tests/test_public_surface.py

.PHONY: demo test pytest test-quick lint floors benchmarks

demo: .venv/.base
	$(BIN)/hwsim demo

# mypy uses one core, so the tests start beside it.
test: .venv/.dev
	$(MAKE) --jobs=2 --no-print-directory lint pytest

pytest: .venv/.dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_ARGS)

test-quick: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(QUICK_TESTS) $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p hwsim
	$(BIN)/lint-imports

# The tests on the oldest versions that setup.cfg admits. Kernels that the older numba compiles are kept apart.
floors:
	$(PYTHON) -m venv "$(FLOORS)"
	sed -nE 's/^ +([A-Za-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg > "$(FLOORS)/floors.txt"
	"$(FLOORS)/bin/pip" install --quiet --no-compile --constraint "$(FLOORS)/floors.txt" --editable ".[dev]"
	"$(FLOORS)/bin/pip" install --quiet --no-compile $(AIHWKIT)
	NUMBA_CACHE_DIR="$(abspath $(FLOORS))/kernels" "$(FLOORS)/bin/pytest" $(PYTEST_ARGS)

# DATA holds models/, photos/, tensor-cores/ and text/. PHOTOS or TENSOR_CORES names one that lies elsewhere.
benchmarks: .venv/.dev
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(PHOTOS),--photos "$(PHOTOS)") \
		$(if $(TENSOR_CORES),--tensor-cores "$(TENSOR_CORES)")

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) $(AIHWKIT)
	touch $@
