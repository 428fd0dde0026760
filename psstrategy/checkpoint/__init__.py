"""Writing, publishing, restoring and exporting checkpoints. See docs/checkpoint-format.md."""

import lazy_loader

# `validate_export_name` and `redact_url` are used by processes that never import fsspec.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
