"""Long runs with injected faults."""
