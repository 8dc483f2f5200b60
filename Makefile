# Every target sets up what it needs in .venv. Needs Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install run test lint unit wheel-check bench format schemas pins

install: $(VENV)/.dev  ## everything, with PyTorch and the test tools

run: $(VENV)/.server  ## the service and its demo; options go in ARGS="--port 8001"
	$(BIN)/meshplan serve --demo $(ARGS)

test: lint unit wheel-check  ## all checks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

unit: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

wheel-check: install  ## a built wheel works outside the checkout
	$(BIN)/python .ci/check_wheel.py

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

schemas: $(VENV)/.server  ## after a change to a document
	$(BIN)/python -m meshplan.schemas.publish docs/schemas

pins:  ## records the versions in .venv, less local labels such as +cpu
	{ echo '# The versions that the Makefile installs. `make pins` writes this file.'; \
	  $(BIN)/python -m pip list --format=freeze --exclude meshplan --exclude pip | sed 's/+.*//'; \
	} > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
	  "meshplan needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.server $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing meshplan[$*] into $(VENV) ..."
	$(INSTALL) --editable '.[$*]'
	$(BIN)/python -m meshplan.solver.precompile
	@touch $@
