MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.cache/uv/bin/uv)

# An environment made with NPU=1 stays one, so a later `make serve` keeps its CPU build of torch.
NPU ?= $(if $(wildcard .venv/.npu),1)
ifeq ($(NPU),1)
STAMP := .venv/.npu
# torch-npu aborts beside PyPI's CUDA build of torch.
INSTALL := --torch-backend cpu --editable '.[eval,ray,npu]'
else
STAMP := .venv/.host
INSTALL := --editable '.[eval,ray]'
endif

.PHONY: setup serve test test-full test-upstream lint contract

setup: $(STAMP)

serve: setup
	$(BIN)/vllm serve "$(MODEL)" --host 127.0.0.1 $(ARGS)

test: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not full" $(ARGS)

test-full: setup
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-upstream: setup
	$(BIN)/pytest tests/upstream/test_older.py $(ARGS)

contract: setup
	$(BIN)/python tools/upstream record

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two kinds of environment hold different builds of torch, so a change of kind starts afresh.
$(STAMP): pyproject.toml | $(UV)
	test -e $@ || $(UV) venv --clear --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --group dev $(INSTALL)
	touch $@

.cache/uv/bin/uv:
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install --quiet uv
