# Each target installs what it needs into .venv. Keep this file working with macOS's make 3.81.

VENV := .venv
GPU_VENV := .venv-gpu
BIN := $(VENV)/bin
DEMO_HOME := app/shortlist/demo/home
CLIENT := clients/typescript
NPM := npm --prefix $(CLIENT) --silent

# Take the first Python that is new enough: on macOS, python3 is often older than its neighbours.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for python in python3.11 python3 python3.12 python3.13 python3.14; do \
	$$python $(NEW_ENOUGH) && echo $$python && exit; done; echo python3)

.PHONY: help bench bench-rectools demo storefront install install-gpu test-gpu test lint format client client-types lint-client demo-release fixture-home

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { sub("%", "NAME", $$1); printf "make %-13s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-plain ## Serve the built-in shop, with no PyTorch; options go in ARGS="..."
	$(BIN)/shortlist demo $(ARGS)

storefront: $(VENV)/.has-plain $(CLIENT)/node_modules ## Run the example shop; it needs npm too
	$(NPM) run build
	$(BIN)/python -m examples.storefront $(ARGS)

install: $(VENV)/.has-train $(VENV)/.has-load ## Install Shortlist with training and load testing
	@echo "Installed. To put shortlist on your PATH: . $(BIN)/activate"

# Apart from .venv, since the GPU build of Faiss and PyTorch's pin different CUDA libraries.
install-gpu: ## Install a GPU server into .venv-gpu (Linux, CUDA 13)
	"$(PYTHON)" -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --upgrade pip  # Older ones cannot match cuVS's version numbers.
	$(GPU_VENV)/bin/pip install --constraint constraints.txt --editable .
	$(GPU_VENV)/bin/pip uninstall --yes faiss-cpu onnxruntime faiss-gpu-cuvs onnxruntime-gpu
	$(GPU_VENV)/bin/pip install --constraint constraints.txt --requirement requirements-gpu.txt

test-gpu: install-gpu ## Run the search tests on a GPU
	$(GPU_VENV)/bin/pip install --constraint constraints.txt httpx hypothesis psutil pytest pytest-xdist
	REQUIRE_GPU=1 $(GPU_VENV)/bin/pytest -m gpu tests/index/test_fused_scan.py tests/index/test_search.py tests/app/test_devices.py

# Three workers keep two cores busy while tests wait for servers. Each has one thread, since OpenMP
# and OpenBLAS spin while they wait for a core.
test: lint lint-client ## Run the linters, then the tests; it needs Node and npm too
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadgroup

lint: $(VENV)/.has-dev ## Check style, types and the layers of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.has-dev ## Format the code and apply the safe lint fixes
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

client: $(CLIENT)/node_modules ## Build the TypeScript client, and pack it for npm install
	cd $(CLIENT) && npm pack

client-types: $(VENV)/.has-dev $(CLIENT)/node_modules ## Regenerate its types from the OpenAPI document
	$(BIN)/python -m tests.typescript

lint-client: $(CLIENT)/node_modules ## Check its style and types, and the scripts of the console and the example shop
	$(NPM) run lint
	$(CLIENT)/node_modules/.bin/biome lint --error-on-warnings examples/storefront/site app/shortlist/console/*.js
	$(NPM) run build

demo-release: $(VENV)/.has-train ## Retrain the release that the demo serves
	shop=$$(mktemp -d) && trap 'rm -rf "$$shop"' EXIT && \
	$(BIN)/shortlist demo --write-data "$$shop" && \
	rm -rf $(DEMO_HOME) && \
	$(BIN)/shortlist train "$$shop/events.csv" --items "$$shop/items.csv" --home $(DEMO_HOME) --name demo --dim 16 --layers 32
	rm $(DEMO_HOME)/releases/_reserve

fixture-home: $(VENV)/.has-dev ## Write the tiny home, in today's formats, that later versions must open
	$(BIN)/python -m tests.stored_home

bench: bench-features ## Time every feature through each interface
bench-rectools: $(VENV)/.has-bench ## Run bench-quality beside RecTools, which pins NumPy 1
	"$(PYTHON)" -m venv .venv-rectools
	.venv-rectools/bin/pip install 'rectools[torch]==0.19.*'
	$(BIN)/python -m benchmarks.quality --rectools .venv-rectools/bin/python $(ARGS)
bench-%: $(VENV)/.has-bench ## Run a benchmark, such as bench-serve; options go in ARGS="..."
	$(BIN)/python -m benchmarks.$* $(ARGS)

$(BIN)/pip:
	@"$(PYTHON)" $(NEW_ENOUGH) || { \
		echo "Shortlist needs Python 3.11 or newer, and $(PYTHON) is older or missing."; \
		echo "Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11"; \
		exit 1; } >&2
	"$(PYTHON)" -m venv $(VENV)

# One stamp file for each extra, and one for none, so that an install is redone only when stale.
STAMPS := $(addprefix $(VENV)/.has-,plain train load dev bench)

$(STAMPS): $(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".$(filter-out [plain],[$*])"
	@touch $@

$(CLIENT)/node_modules: $(CLIENT)/package.json
	cd $(CLIENT) && npm install --ignore-scripts
	@touch $@

# Two runs of pip in one environment would trip over each other.
.NOTPARALLEL:
