"""Scripts that the benchmarks start as processes of their own. None imports the benchmarks."""
