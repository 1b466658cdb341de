VENV ?= .venv
CONSTRAINTS ?= constraints.txt
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := $(VENV)/Scripts
else
PYTHON ?= python3
BIN := $(VENV)/bin
endif
READY := $(VENV)/.installed
DEMO_READY := $(VENV)/.installed-demo
NEWEST_PYTHON := .cache/newest-python

.PHONY: finetune ecosystem demo test oldest newest lint docs benchmark sanitize kills windows signals upstream faults

# With --prefer-binary, a system that the latest release has no wheel for gets the last release that has one.
$(READY): EXTRA = dev
$(DEMO_READY): EXTRA = demo
$(READY) $(DEMO_READY): pyproject.toml $(CONSTRAINTS) hatch_build.py event_recorder/stats/_kernel.c
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --prefer-binary $(UPGRADE) $(CONSTRAINTS:%=--constraint %) --editable ".[$(EXTRA)]"
	touch $@

demo: $(DEMO_READY)  ## Record the example and show the recording
	IGNITE_DEV_DEBUG=1 $(BIN)/python analysis/examples/train.py
	$(BIN)/event-recorder show

test: $(READY)  ## OPTIONS go to pytest, here and in oldest, newest and windows
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(OPTIONS)

oldest: PYTHON = python3.10
oldest:  ## The tests with the oldest Python and libraries that pyproject.toml allows
	$(MAKE) test PYTHON=$(PYTHON) VENV=.cache/oldest CONSTRAINTS=tests/oldest.txt

newest: $(NEWEST_PYTHON)  ## The tests with the newest Python on conda-forge and libraries on PyPI. Needs micromamba
	$(MAKE) --always-make test PYTHON=$</bin/python VENV=.cache/newest CONSTRAINTS= \
		UPGRADE="--upgrade --upgrade-strategy eager"

$(NEWEST_PYTHON):
	micromamba create --yes --quiet --channel conda-forge --prefix $(abspath $@) python

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## Write what is generated: the tables page, the pictures and the notebooks' outputs
	$(BIN)/python docs/generate.py

benchmark: $(READY)  ## Every figure in docs/performance.md. ONLY="dispatch models" runs some
	$(BIN)/python analysis/benchmarks/run.py $(ONLY)

sanitize: $(READY)  ## The kernel's tests under GCC's address and undefined-behaviour sanitisers
	$(BIN)/python -m tests.stats.sanitize

kills: $(READY)  ## Kill a training process at 500 random moments
	$(BIN)/pytest tests/storage/test_kills.py --kills 500

signals: $(READY)  ## Interrupt training with 1,000 signals from a real timer
	$(BIN)/pytest tests/probes/test_interruptions.py --signals timer

windows: $(READY)  ## The storage, engine and launcher tests on Windows Python. Needs wine and micromamba
	$(BIN)/python tests/windows/run.py $(OPTIONS)

upstream: $(READY)  ## Ignite's own tests and examples and a MONAI trainer, recorded and not
	$(BIN)/python tests/upstream/run.py

finetune: $(READY)  ## Fine-tune a pretrained DistilBERT, recorded and not. It downloads the model
	$(BIN)/python tests/upstream/finetune.py

ecosystem: $(READY)  ## What `check` says of Ignite's own examples and MONAI's workflow tests
	$(BIN)/python tests/upstream/ecosystem.py $(OPTIONS)

faults: $(READY)  ## Score `check` on folders of scripts. OPTIONS=--reuse scores the last recordings again
	$(BIN)/python analysis/benchmarks/faults.py $(or $(FAULTS),$(wildcard ../shared/*_faults),analysis/benchmarks/reports) $(OPTIONS)
