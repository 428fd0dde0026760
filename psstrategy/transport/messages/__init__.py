"""Conversions between protobuf messages and domain objects, one module per subject.

`encode_x` returns a message and `decode_x` reads one. The keys of status.json, run records and
manifests are literals here, so renaming a protobuf field changes no stored format.
"""
