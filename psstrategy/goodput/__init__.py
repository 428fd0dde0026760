"""Step-time models, gradient noise, goodput and speed-up. See docs/goodput.md."""

import lazy_loader

# Every worker and server imports `noise` at start-up, which must not import the models.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
