# Each target does its own set-up: a fresh machine needs only Python, Rust and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOOLS := .venv-bundle

.PHONY: bench bench-peers build bundle demo lint pytest sdist test vendor

# $(call environment,FOLDER,GROUP) makes a virtual environment with one of pyproject.toml's groups.
define environment
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to Python 3.11 or newer.")'
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet 'pip>=25.1'
	$(1)/bin/python -m pip install --quiet --group $(2)
	@touch $@
endef

$(VENV)/.ready: pyproject.toml
	$(call environment,$(VENV),dev)

$(TOOLS)/.ready: pyproject.toml
	$(call environment,$(TOOLS),bundle)

$(VENV)/.built: $(VENV)/.ready Cargo.toml Cargo.lock $(shell find rust_core -name '*.rs' -o -name '*.sql')
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --quiet >/dev/null
	@touch $@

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

# For another Python: make pytest PYTHON=python3.13 VENV=.venv-3.13
pytest: build
	$(BIN)/pytest -q $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: build
	$(BIN)/python -m benchmarks --contenders all $(ARGS)

vendor: $(TOOLS)/.ready
	$(TOOLS)/bin/python -m tools.wheels

bundle: $(TOOLS)/.ready
	$(TOOLS)/bin/python -m tools.bundle $(ARGS)

sdist: $(TOOLS)/.ready
	$(TOOLS)/bin/maturin sdist --out dist

LIVE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pyharness/live

.PHONY: test-live
test-live: build
	PYTHON=$(abspath $(BIN)/python) tests/live/setup.sh "$(LIVE)"
	PYHARNESS_LIVE="$(LIVE)" $(BIN)/pytest -q -rs tests/live

# Every extra, against the real package. For one: make test-services EXTRAS=livekit TESTS=tests/services/test_livekit.py
SERVICES ?= .venv-services
EXTRAS ?=
TESTS ?= tests/services
# These run again with PostgreSQL as their store, unless TESTS names others.
ON_POSTGRESQL ?= $(if $(filter tests/services,$(TESTS)),tests/safety/test_decisions.py tests/safety/test_resume.py \
	$(patsubst %,tests/test_%.py,store audit sessions speculation heard following fork))

$(SERVICES)/.ready: pyproject.toml
	$(call environment,$(SERVICES),services)

.PHONY: chromium test-services
chromium:
	@command -v chromium >/dev/null || (apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium) \
		|| (echo "Install Chromium, as the command chromium, and try again." && false)

test-services: build chromium $(SERVICES)/.ready
	$(SERVICES)/bin/python -m tools.extras $(EXTRAS)
	$(SERVICES)/bin/mypy --cache-dir $(SERVICES)/mypy
	$(SERVICES)/bin/pytest -q $(TESTS) $(ARGS)
	$(if $(ON_POSTGRESQL),$(SERVICES)/bin/pytest -q --postgresql $(ON_POSTGRESQL) $(ARGS))

.PHONY: bench-postgresql
bench-postgresql: build $(SERVICES)/.ready
	$(SERVICES)/bin/python -m tools.extras postgres
	$(SERVICES)/bin/python -m benchmarks --only postgresql --contenders pyharness,langgraph --seconds 5 $(ARGS)
