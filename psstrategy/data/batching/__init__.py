"""Turns leased work items into shuffled batches that name the offsets of their rows."""
