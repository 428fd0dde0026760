"""Symbolic links to examples/, so that `psstrategy demo` works without a checkout."""
