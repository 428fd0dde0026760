"""Code that the tests and the benchmarks share. It contains no tests."""
