PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/.demo
	$(BIN)/python -m benchmarks.demo

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. torch goes in first, so that no other package picks its build.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
