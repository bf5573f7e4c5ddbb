"""Speed and memory. Run `python -m benchmarks --help` in a checkout, on an idle machine."""
