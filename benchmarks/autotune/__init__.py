"""Search quality of the autotuner, on recorded runs of every configuration."""
