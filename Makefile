# `make run` describes the sample cat, and `make test` runs the tests. Each first sets up $(VENV).

PYTHON ?= python3
VENV ?= .venv
# The index to take torch from. https://download.pytorch.org/whl/cpu has builds without CUDA.
TORCH_INDEX ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: run test test-slow lint

run: $(VENV)/.installed
	@$(BIN)/describe-image samples/cat.png -p "Describe this image briefly."

test: $(VENV)/.installed-dev
	$(BIN)/pytest

# The wide matrices, Ray and the browser. Each file stays in one worker, with its servers.
test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m "slow and not large" --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.platform == "win32" and sys.exit("foveal supports Linux and, untested, macOS; on Windows, run it in WSL 2.")'
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("foveal needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	@echo "Installing foveal in $(VENV). The first time takes a few minutes."
	$(if $(TORCH_INDEX),$(INSTALL) --index-url $(TORCH_INDEX) torch torchvision)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	@touch $@
