"""Seeds the global random generators for each call of a transform.

Its random numbers then depend on the batch, and not on the process that runs it.
"""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def preserve_generators() -> Iterator[None]:
    """Restore the script's own random state afterwards."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        # NumPy reads the key element by element, which is far faster from a list.
        state = numpy_state["state"]
        if "key" in state:
            state["key"] = state["key"].tolist()
        np.random.set_state(numpy_state)
        if torch:
            torch.default_generator.set_state(torch_state)
