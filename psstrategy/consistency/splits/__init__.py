"""Which rows of a data source are trained, and which worker trains the rest.

An *entry* is a file, or a split of a user's source. The coordinator knows only its hashed id, its
size and its fingerprint. The rows of each entry are mapped onto the offsets `[0, ENTRY_END)` by the
workers that read it, so no row count is needed: an entry is trained when all offsets are covered.

`spec` has the shared types, `position` the durable state, `assignment` the division among workers,
`ledger` the leases of one loop, and `loops` the start and end of loops.
"""
