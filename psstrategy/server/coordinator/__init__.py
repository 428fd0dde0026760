"""Membership, tables, leases, checkpoints and telemetry: the `Coordinator` service of the .proto.

It reaches every shard, including shard 0, only through the RPCs of the `Shard` service.
`lifecycle` starts and ends generations, and `generation` lists the components of one.
"""
