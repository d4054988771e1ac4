# Needs Python 3.15 or newer. Pass options on with ARGS, as in: make run ARGS="--port 8080"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA_PACKAGES := etcd kubernetes-server kubernetes-client kubernetes-helm docker-compose postgresql redis-server
COMPILE := uv pip compile pyproject.toml --quiet --universal --no-header --no-annotate --python-version 3.15

.PHONY: run test lint bench tools lock

run: $(VENV)/.requirements
	$(BIN)/kueueui serve $(ARGS)

# Installs the servers first if micromamba is available.
test: $(VENV)/.requirements-dev $(if $(shell command -v micromamba),tools)
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.requirements-dev
	$(BIN)/python -m bench $(ARGS)

# The servers and clients that the tests and the benchmark start. Needs micromamba.
tools: .tools/bin/redis-server

# Needs uv. ARGS=--upgrade moves to the newest versions.
lock:
	$(COMPILE) $(ARGS) --output-file requirements.lock
	$(COMPILE) $(ARGS) --group dev --constraint requirements.lock --output-file requirements-dev.lock

.tools/bin/redis-server:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge $(CONDA_PACKAGES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("kueueui needs Python 3.15 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: %.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --requirement $< --editable .
	@touch $@
