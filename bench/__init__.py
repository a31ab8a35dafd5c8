"""Benchmarks against other forest libraries. `python -m bench --help` lists the options."""
