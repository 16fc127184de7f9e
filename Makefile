# Each target first installs what it needs into $(VENV). With `make VENV= TARGET`, nothing is
# installed and $(PYTHON) is used as it is.
PYTHON ?= python3
VENV ?= .venv
PY := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
TRAIN := $(if $(VENV),$(VENV)/train.installed)
DEV := $(if $(VENV),$(VENV)/dev.installed)

.PHONY: demo test test-slow lint benchmark gpu-report

demo: $(TRAIN)
	PYTHON=$(PY) launch/torchrun.sh configs/tiny.yaml $(ARGS)

test: $(DEV)
	$(PY) -m pytest -q -n 3 --dist worksteal $(ARGS)
	@if nvidia-smi -L >/dev/null 2>&1; then $(PY) -m pytest -q -m gpu; fi

test-slow: $(DEV)
	$(PY) -m pytest -q -s -m slow $(ARGS)

lint: $(DEV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

benchmark: $(DEV)
	$(PY) -m benchmarks $(ARGS)

gpu-report: $(DEV)
	@PYTHON=$(PY) scripts/gpu-report.sh

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
	$@ -m pip install --quiet --upgrade pip

$(VENV)/%.installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
