PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo gpu-check test lint pytest install

demo: install
	$(BIN)/subspan ask docs/examples/agreement.csv
	$(BIN)/subspan rasp-train count
	$(BIN)/subspan llm-patch --pair en-math
	@echo "Results: runs/agreement-gpt2/report.html, runs/count/report.html and runs/gpt2/report.html"

# Side by side, since mypy uses one core and takes a minute without its cache.
test: install
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# It installs nothing, since a GPU's machine may have no network. Status 3 asks for another turn.
gpu-check:
	@until $(firstword $(wildcard $(BIN)/python) $(PYTHON)) cli.py gpu-check $(OPTIONS); do \
		[ $$? -eq 3 ] || exit 1; \
	done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "subspan needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
