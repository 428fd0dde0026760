"""CSV files: their layout, record boundaries and column types."""
