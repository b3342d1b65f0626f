# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# Each folder of tests has an interpreter of its own: a fork takes twice as long in one that has imported every library.
# "top" is the files in tests/ itself. The longest start first, so that no core is idle at the end.
LONGEST := workers examples top core acceleration policy envs
FOLDERS := $(sort $(shell find tests -mindepth 2 -name 'test_*.py' | cut -d/ -f2))
GROUPS := $(addprefix test/,$(LONGEST) $(filter-out $(LONGEST),$(FOLDERS)))

.PHONY: run test $(GROUPS) test-others lint bench clean

PIP_FLAGS := --quiet
# The tests start hundreds of interpreters, each of which would compile mprunner again.
unexport PYTHONDONTWRITEBYTECODE

run: PIP_FLAGS :=
run: .venv/has-examples
	$(BIN)/python examples/ppo.py

test: .venv/has-dev
	@$(MAKE) --no-print-directory --keep-going --jobs 3 --output-sync $(GROUPS)

$(GROUPS): test/%: .venv/has-dev
	$(BIN)/python -m pytest -q $(if $(filter top,$*),tests/test_*.py,tests/$*)

test-others:
	PYTHON=$(PYTHON) .ci/other-pythons

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.typed_usage
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	@echo "Making a virtual environment in .venv"
	@$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mprunner[$*] into .venv. The first time takes some minutes."
	$(BIN)/pip install $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	@touch $@
