"""One shard of a sparse table: row storage, admission, eviction and snapshots."""
