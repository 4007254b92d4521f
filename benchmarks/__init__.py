"""The benchmarks. `python -m benchmarks --help` lists the options; docs/benchmarks.md has the method."""
