"""One server's partition of the tables: the `Shard` service of the .proto.

A request passes through `stream_handler`, `request`, `shard`, `updater` and `table_store`.
Everything runs on the server's event loop, so an optimizer step is atomic without a lock.
"""
