PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup lab test test-online lint notebooks constraints

setup: $(READY)

# The build backend goes in first, so that it too comes from constraints.txt.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("workbench needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt hatchling editables
	$(CPU_TORCH)
	$(BIN)/python -m pip install -c constraints.txt --no-build-isolation -e '.[dev]'
	touch $@

# On Linux, PyPI's torch brings several GB of CUDA, which only an NVIDIA GPU can use.
lab: CPU_TORCH = if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi; then \
	$(BIN)/python -m pip install -c constraints.txt --no-deps --retries 1 torch \
	--index-url https://download.pytorch.org/whl/cpu || echo 'No CPU build found: taking torch from PyPI'; fi
lab: setup
	$(BIN)/workbench lab notebooks

# Small models gain more from a process for each core than from threads.
test: setup
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# These fail, and never skip, without the hub, llama.cpp or Chromium.
test-online: setup
	$(BIN)/pytest -m 'hub or peer'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: setup
	$(BIN)/python scripts/refresh_notebooks.py

constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
