"""Timings and hit rates, beside the peers. `python -m benchmarks` runs them; docs/benchmarks.md holds the figures."""
