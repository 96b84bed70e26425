# Thin calls of the `rcnn` command, which knows what is up to date. `make` alone lists the targets.

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
STAGES := proposals rpn finetune rpn2 finetune2 features svm regress evaluate

# Values reach the shell as environment variables, so that spaces, quotes and $ in them stay text.
VARIABLES := DATA PRESET CONFIG SET PLUGIN CACHE DEVICE JOBS SCHEDULER IMAGE MODEL OUT GRID
$(foreach name,$(VARIABLES),$(eval override export $(name) := $$(value $(name))))
option = $(if $($(2)),$(1) "$$$(2)")
flag = $(if $(filter-out 0 no false,$($(2))),$(1))

HARDWARE = $(call option,--device,DEVICE) $(call option,--jobs,JOBS)
RUN = $(call option,--data,DATA) $(call option,--preset,PRESET) $(call option,--config,CONFIG) \
	$(call option,--set,SET) $(call option,--plugin,PLUGIN) $(call option,--cache,CACHE) $(HARDWARE) \
	$(call option,--scheduler,SCHEDULER)

.PHONY: help install $(STAGES) train paper status clean report compare detect explain demo test lint bench gpu
.NOTPARALLEL:

help:
	@echo 'make demo | test | lint | bench | gpu | install'
	@echo 'make proposals | finetune | features | svm | regress | evaluate | train | status | clean'
	@echo '   | rpn | rpn2 | finetune2 | paper'
	@echo '     [DATA= PRESET= CONFIG= SET="key=value ..." PLUGIN= CACHE= DEVICE= JOBS= SCHEDULER= FORCE=1 TOUCH=1 MODEL=]'
	@echo 'make report [OUT=report.html] | compare GRID="key=a,b ..."    with the same variables'
	@echo 'make detect | explain IMAGE=image.jpg [MODEL=model.rcnn OUT=output.jpg]'

install: $(VENV)/.installed

has_python_version = $(1) -V 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).'

$(VENV)/.installed: setup.cfg pyproject.toml .python-version
	@test -x $(BIN)/python || $(call has_python_version,$(PYTHON)) || { \
		echo 'rcnn needs Python $(PYTHON_VERSION), and `$(PYTHON)` is missing or another version. Install it with' \
			'`uv python install $(PYTHON_VERSION)`, `pyenv install $(PYTHON_VERSION)` or from python.org,' \
			'or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)' >&2; exit 1; }
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(call has_python_version,$(BIN)/python) || { \
		echo '$(VENV) was not made with Python $(PYTHON_VERSION). Delete it, or give another VENV=.' >&2; exit 1; }
	@$(BIN)/python -m pip install --editable '.[dev]' >&2
	@touch $@

$(VENV)/.bench-installed: $(VENV)/.installed
	@$(BIN)/python -m pip install --editable '.[bench]' >&2
	@touch $@

$(filter-out evaluate,$(STAGES)): install
	@$(BIN)/rcnn $@ $(RUN) $(call flag,--force,FORCE) $(call flag,--touch,TOUCH)

evaluate: install
	@$(BIN)/rcnn $@ $(RUN) $(call flag,--force,FORCE) $(call flag,--touch,TOUCH) $(call option,--model,MODEL)

train: install
	@$(BIN)/rcnn $@ $(RUN) $(call flag,--force,FORCE) $(call flag,--touch,TOUCH) $(call option,--output,MODEL)

paper: install
	@$(BIN)/rcnn $@ $(RUN) $(call flag,--touch,TOUCH) $(call option,--output,MODEL)

status clean: install
	@$(BIN)/rcnn $@ $(RUN)

report: install
	@$(BIN)/rcnn $@ $(RUN) $(call option,--output,OUT)

compare: install
	@$(BIN)/rcnn $@ $(RUN) $(call option,--grid,GRID)

detect explain: install
	$(if $(IMAGE),,$(error Name an image: make $@ IMAGE=image.jpg))
	@$(BIN)/rcnn $@ $(call option,--model,MODEL) $(call option,--output,OUT) $(call option,--set,SET) \
		$(call option,--plugin,PLUGIN) $(HARDWARE) -- "$$IMAGE"

demo: install
	@$(BIN)/rcnn $@ $(call option,--cache,CACHE) $(HARDWARE)

test: install
	$(BIN)/python -m pytest

# mypy and import-linter cannot follow setup.cfg's mapping of two directories into one package, so they check a copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf build/typed && mkdir -p build/typed && cp -R pipeline build/typed/rcnn && cp -R stages build/typed/rcnn
	MYPYPATH=build/typed $(BIN)/mypy -p rcnn
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache --no-logo

bench: $(VENV)/.bench-installed
	$(BIN)/python -m scripts.bench $(call option,--data,DATA) $(ARGS)

# The CUDA tests and the GPU benchmark, which download nothing. Both skip without a GPU.
# GPU_PYTHON=python3 runs them offline on a copy of the source, with an interpreter (3.12 or later) that has the
# runtime dependencies. Only the test files that mention CUDA are collected, because others import optional packages.
GPU_RUN = $(if $(GPU_PYTHON),PYTHONPATH="$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON),$(BIN)/python)

gpu: $(if $(GPU_PYTHON),,install)
ifdef GPU_PYTHON
	@rm -rf build/gpu && mkdir -p build/gpu && cp -R pipeline build/gpu/rcnn && cp -R stages build/gpu/rcnn
endif
	$(GPU_RUN) -m pytest --numprocesses=0 -k cuda $$(grep -rlE 'cuda|any_gpu' --include='test_*.py' tests)
	$(GPU_RUN) -m scripts.bench.gpu $(ARGS)
