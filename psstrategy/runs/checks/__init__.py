"""The checks of `Comparator`. Each takes a base run and a test run and returns a `Verdict`."""
