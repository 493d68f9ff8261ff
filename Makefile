PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints/newest.txt

.PHONY: demo test test-oldest lint libraries

demo: $(VENV)/installed
	@$(VENV)/bin/python examples/diabetes.py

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

# Outside CI. NAMES="chemprop darts" runs only those.
libraries: .venv-libraries/installed
	OMP_NUM_THREADS=1 .venv-libraries/bin/python -m benchmarks.libraries $(NAMES)

.venv-libraries/installed: pyproject.toml constraints/newest.txt constraints/libraries.txt constraints/libraries-imports.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install -q -c constraints/newest.txt -r constraints/libraries-imports.txt -e .
	.venv-libraries/bin/python -m pip install -q --no-deps -r constraints/libraries.txt
	touch $@
