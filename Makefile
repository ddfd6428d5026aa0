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

# DATA holds photos/, tensor-cores/ and text/.
PHOTOS ?= $(DATA)/photos
TENSOR_CORES ?= $(DATA)/tensor-cores
BENCHMARK := $(BIN)/python -m benchmarks

benchmarks: .venv/.dev
	$(BENCHMARK).speed
	$(BENCHMARK).formats
	$(BENCHMARK).datapaths
	$(BENCHMARK).dumps
	$(BENCHMARK).identify $(TENSOR_CORES)
	$(BENCHMARK).rtl $(PHOTOS)
	$(BENCHMARK).accuracy $(PHOTOS)
	$(BENCHMARK).format_accuracy $(PHOTOS)
	$(BENCHMARK).pt2e $(PHOTOS)
	$(BENCHMARK).memory $(PHOTOS)
	$(BENCHMARK).analog_speed
	$(BENCHMARK).analog_ir_drop
	$(BENCHMARK).analog_accuracy $(PHOTOS) adc
	$(BENCHMARK).analog_accuracy $(PHOTOS) drift
	$(BENCHMARK).torch_ao $(PHOTOS)
	$(BENCHMARK).onnx_models $(PHOTOS)
	$(BENCHMARK).reconstruction $(PHOTOS)
	$(BENCHMARK).sweep $(PHOTOS)
	$(BENCHMARK).size $(PHOTOS)
	$(BENCHMARK).training
	$(BENCHMARK).pruning
	$(BENCHMARK).language_speed
ifdef DATA
	$(BENCHMARK).integer_only $(DATA)
	$(BENCHMARK).language $(DATA)/text
endif

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
