"""Direct access to a sparse table's rows: writing them, and iterating over them."""
