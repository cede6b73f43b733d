"""Veil beside its peers, on the same work. Run `python -m benchmarks`; docs/performance.md has the method."""
