"""Makes one job of the workers that torchrun has started. Rank 0 starts its server."""
