"""Scoring with a model while it trains. See docs/serving.md."""

import lazy_loader

# A scorer that reads checkpoints needs no gRPC, and one that calls servers needs no fsspec.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
