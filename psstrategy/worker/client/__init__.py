"""Pulls and two-phase pushes to all shards, independent of the mode."""
