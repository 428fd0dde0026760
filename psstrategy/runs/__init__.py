"""Run records: writing, comparing and reporting them. See docs/runs.md."""

import lazy_loader

# The launcher imports the recorder at every start, which must not import pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
