"""All communication between processes: gRPC, data sockets, shared memory, tokens and TLS.

A push or pull goes from a `shard_stream` through one of the `client_connections` to its
counterpart in `server_connections`. A connection uses either gRPC (`rpc`) or a data socket
(`sockets`), and large arrays may stay in the worker's `arena`.
"""

import os

# gRPC reads these once, on import. Its fork handlers stall a DataLoader's fork while streams are
# open, and a forked child may not use a job anyway. Its log would duplicate raised errors.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
