"""The benchmarks behind docs/results/speed.md: `python -m scripts.benchmark --help`."""
