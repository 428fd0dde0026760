"""One module per system and per physical limit. The harness runs them as programs."""
