"""The rules of a job, with no socket, thread, file or clock.

`commit_scheduler` decides when a shard applies a push, `membership` which workers wait for which,
`leases` which worker trains which samples, and `mode_policy` how the modes differ.
"""
