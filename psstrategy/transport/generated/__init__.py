"""Message classes made from `protos/` by `protos/generate`."""
