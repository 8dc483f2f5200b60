# Every target sets up what it needs in .venv. Needs Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# pip would compile on one core, and also the libraries' own tests. Like pip, this skips bad files.
BYTECODE = $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' \
  src/meshplan src/meshplan/*/ $(VENV)/lib/python*/site-packages
# The oldest and the newest that adapters/pytorch/internals.py accepts.
TORCH_VERSIONS ?= 2.11 2.16
TORCH_VENVS ?= .venv-torch
TORCH_TESTS ?= tests/runtime
EXPORT_VENVS ?= .venv-exports
# The frameworks, at the versions for which adapters/exports/ writes. Two import triton undeclared.
EXPORTS = accelerate deepspeed megatron torchtitan
NEEDS_accelerate = accelerate==1.16.0 transformers==5.27.1
NEEDS_deepspeed = deepspeed==0.19.8 transformers==5.27.1
NEEDS_megatron = triton
NEEDS_torchtitan = torchtitan==0.3.0 triton
# Those that start no server and train no model.
QUICK_TESTS = tests/schemas tests/simulator tests/report tests/solver/engines tests/solver/model \
  tests/solver/schedule tests/solver/space

.PHONY: install run check test lint unit wheel-check test-torch-versions test-exports bench format schemas pins

install: $(VENV)/.dev  ## everything, with PyTorch and the test tools

run: $(VENV)/.server  ## the service and its demo; options go in ARGS="--port 8001"
	$(BIN)/meshplan serve --demo $(ARGS)

check: lint  ## lint, types and the quick tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK_TESTS)

test: lint unit wheel-check  ## all checks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

unit: install  # Three processes on two cores, since servers and ranks spend much time waiting.
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

wheel-check: install  ## a built wheel works outside the checkout
	$(BIN)/python .ci/check_wheel.py

# Not part of `test`: each version takes several GB. For others: TORCH_VERSIONS="2.12 2.14"
test-torch-versions: $(TORCH_VERSIONS:%=$(TORCH_VENVS)/%/.dev)  ## the runtime on other PyTorches
	@failed=; for version in $(TORCH_VERSIONS); do \
	  echo "Testing on PyTorch $$version ..."; \
	  $(TORCH_VENVS)/$$version/bin/pytest $(TORCH_TESTS) $(ARGS) || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "Failed on PyTorch$$failed"; exit 1; }

# Not part of `test`: it installs 2 GB. It also runs the launches that need no GPU.
test-exports: install $(EXPORTS:%=$(EXPORT_VENVS)/%/.ready)  ## launches, by their frameworks' parsers
	MESHPLAN_EXPORT_VENVS=$(EXPORT_VENVS) $(BIN)/pytest --thorough tests/adapters/exports $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

schemas: install  ## after a change to a document, a flag, a route, a setting or a public docstring
	$(BIN)/python -m meshplan.schemas.publish docs/schemas
	$(BIN)/python docs/make_reference.py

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
	$(INSTALL) --no-compile --editable '.[$*]'
	$(BYTECODE) & $(BIN)/python -m meshplan.solver.precompile; status=$$?; wait; exit $$status
	@touch $@

# PyTorch chooses the versions of what it needs itself, so their pins are left out.
$(TORCH_VENVS)/%/.dev: pyproject.toml constraints.txt
	@echo "Installing meshplan[dev] with PyTorch $* into $(@D) ..."
	$(PYTHON) -m venv $(@D)
	grep -Eiv '^(torch|triton|setuptools|sympy|mpmath|(nvidia|cuda)[-_].*)==' constraints.txt \
	  > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt \
	  'torch==$*.*' --editable '.[dev]'
	$(@D)/bin/python -m meshplan.solver.precompile
	@touch $@

# Each sees the packages of $(VENV) behind its own, and so shares PyTorch. Megatron's wheel is for
# Python 3.12, and its parser is plain Python.
$(EXPORT_VENVS)/%/.ready: | $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(@D)
	own=$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])') && \
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > "$$own/shared.pth" && \
	DS_ACCELERATOR=cpu $(@D)/bin/python -m pip install --quiet --no-compile $(NEEDS_$*) && \
	if [ $* = megatron ]; then $(@D)/bin/python -m pip install --quiet --no-compile --no-deps \
	  --python-version 3.12 --ignore-requires-python --target "$$own" megatron-core==0.19.2; fi
	@touch $@
