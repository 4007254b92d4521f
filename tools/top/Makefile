# The commands that work from an unpacked bundle, with no network.
VENV ?= .venv

.PHONY: demo bench

demo: $(VENV)/bin/pyharness
	$(VENV)/bin/pyharness demo

bench: $(VENV)/bin/pyharness
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/pyharness:
	./install.sh $(VENV)
