PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench bench-peers build demo lint test

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(VENV)/.built: $(VENV)/.ready Cargo.toml Cargo.lock $(shell find rust_core -name '*.rs' -o -name '*.sql')
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --quiet
	touch $@

build: $(VENV)/.built

demo: build
	$(BIN)/pyharness demo

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --quiet --all-targets --features python -- -D warnings

test: lint
	cargo test --quiet
	$(BIN)/pytest -q

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: build
	$(BIN)/python -m benchmarks --contenders all $(ARGS)
