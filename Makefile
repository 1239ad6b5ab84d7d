PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint reference install

demo: $(INSTALLED)
	$(BIN)/harness run --protocol digits_b0s5 --seeds 1 --executor local --device cpu --results results/demo --force
	$(BIN)/harness compare supernet mctd --protocol digits_b0s5 --results results/demo
	$(BIN)/harness plot temperature --protocol digits_b0s5 --results results/demo --out figures/demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(INSTALLED)
	$(BIN)/python figures/regenerate.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
