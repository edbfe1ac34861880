"""What the tests and the benchmarks share: real processes, and small models and datasets."""
