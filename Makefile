PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: train test test-slow test-hosts lint bench bench-defaults bench-handover bench-sac

train: .venv
	$(BIN)/rl-cluster train jobs/cartpole.yaml

test: .venv/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/.test
	$(BIN)/pytest -m slow

test-hosts: .venv/.test
	$(BIN)/pytest -m hosts

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks.race

bench-defaults: .venv/.test
	$(BIN)/python -m benchmarks.defaults

bench-sac: .venv/.bench
	$(BIN)/python -m benchmarks.sac
	$(BIN)/python -m benchmarks.staleness --algorithm sac --workers 1 16 --limit 100000
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.waiting

bench-handover: .venv/.test
	$(BIN)/python -m benchmarks.handover
	$(BIN)/python -m benchmarks.overhead 1371b44

# A failed install must not look up to date, so the folder is dated back until pip is done.
# Pip compiles every package but an editable one, and Python may be set never to store what it compiles.
.venv: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) . || { touch -t 200001010000 .venv; exit 1; }
	$(BIN)/python -m compileall -q rl_cluster
	touch .venv

# The extras for tests, or for benchmarks.
.venv/.%: pyproject.toml constraints.txt | .venv
	$(INSTALL) '.[$*]'
	touch $@
