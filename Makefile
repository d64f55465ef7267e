# `make train` and `make test` each set up .venv by themselves.
PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
# One process. The launcher warns of each of these that it is not told.
LAUNCH ?= --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no
PIP := PYTHONWARNINGS="ignore:Editable installation" $(BIN)/pip install --quiet

.PHONY: train test test-generated test-libraries test-gpu test-browser lint format docs bench

train: .venv/.core
	@$(BIN)/accelerate launch --quiet $(LAUNCH) train.py $(ARGS)

# Three workers for two cores: tests of signals and time limits spend much of their time waiting.
test: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal --ignore tests/libraries --ignore tests/gpu --ignore tests/browser \
		--ignore tests/generated/test_laws.py $(ARGS)

test-generated: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal tests/generated/test_laws.py $(ARGS)

test-libraries: .venv/.libraries
	$(BIN)/pytest -n 2 --dist worksteal tests/libraries -k "not on_the_device" $(ARGS)

# Writes gpu-results.txt. Without a GPU it runs on a stand-in that follows CUDA's rules.
# With WITH=python3 it takes that Python as it is, and installs nothing.
test-gpu: $(if $(WITH),,.venv/.libraries .venv/.bench)
	$(or $(WITH),$(BIN)/python) benchmarks/on_gpu.py $(ARGS)

# Needs Chromium or Chrome on the PATH.
test-browser: .venv/.browser
	$(BIN)/pytest tests/browser $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.dev
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

bench: .venv/.bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

docs: .venv/.dev
	$(BIN)/python docs/make_flags.py > docs/flags.md
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/python docs/make_refused.py > docs/refused.md

# PyPI's torch for Linux brings gigabytes of CUDA. Without a GPU, take the CPU build: from pip's own sources
# if they have it, else from PyTorch's index. A current pip installs the rest in half the time.
.venv/.torch:
	@echo "Setting up .venv with PyTorch. This happens once, and takes a minute or two."
	@$(PYTHON) -m venv --upgrade-deps .venv >/dev/null
	@if [ $(GPUS) -gt 0 ] || [ "$$(uname)" = Darwin ]; then $(PIP) torch; \
	else $(PIP) "$(CPU_TORCH)+cpu" 2>/dev/null || $(PIP) "$(CPU_TORCH)" --index-url $(CPU_INDEX); fi
	@touch $@

.venv/.core: .venv/.torch pyproject.toml
	@$(PIP) --editable .
	@touch $@

.venv/.dev .venv/.libraries .venv/.browser .venv/.bench: .venv/.%: .venv/.torch pyproject.toml
	$(PIP) --editable ".[$*]"
	@touch $@
