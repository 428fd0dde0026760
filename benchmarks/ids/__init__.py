"""Speed of `hash_ids` per container: `python -m benchmarks.ids`."""
