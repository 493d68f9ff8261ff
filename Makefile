PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints/newest.txt

.PHONY: demo test test-oldest lint

demo: $(VENV)/installed
	$(VENV)/bin/python examples/diabetes.py

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n 2

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints/oldest.txt

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -c $(CONSTRAINTS) -e ".[dev]"
	touch $@
