"""Conversion of users' columns to the int64 ids of sparse tables.

`containers` and `arrow` take any container apart without changing a value or losing a null. An
`IdEncoder` maps the parts to ids: `integers` keeps integers as they are, and `hashing` hashes.
"""

from psstrategy.ids.encoder import RaggedIds
from psstrategy.ids.hashing import hash_ids
from psstrategy.ids.integers import as_ids

__all__ = ["RaggedIds", "as_ids", "hash_ids"]
