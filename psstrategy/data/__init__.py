"""Data sources for `job.read_batches`. They need the extra `data`. See docs/data.md."""

import lazy_loader

# A loader process imports this package, and needs none of the file formats.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
