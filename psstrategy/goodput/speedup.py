"""The speed-up from more replicas, with each placement at its best batch size."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.goodput.function import BatchRange, GoodputFunction, validate_placements
from psstrategy.goodput.timings import validate_integer_array


class SpeedupFunction:
    """The best goodput of (nodes, replicas) over that of one replica; 0 for (0, 0).

    Results for fewer than `mem_size` replicas are cached.
    """

    def __init__(
        self,
        goodput_fn: GoodputFunction,
        max_batch_size: int | None = None,
        atomic_bsz_range: BatchRange | None = None,
        accumulation: bool = False,
        mem_size: int = 32,
    ) -> None:
        self._mem_size = int(validate_integer_array("mem_size", mem_size, minimum=0))
        self._cache = {(0, 0): 0.0}
        self._optimize = partial(
            goodput_fn.optimize,
            max_batch_size=max_batch_size,
            atomic_bsz_range=atomic_bsz_range,
            accumulation=accumulation,
        )
        self._base_goodput = self._optimize(num_nodes=1, num_replicas=1)[0]
        if not self._base_goodput > 0:
            raise ValueError(
                f"one replica cannot run the initial batch within atomic_bsz_range "
                f"{atomic_bsz_range}: widen the range or allow accumulation"
            )

    def __call__(self, num_nodes: ArrayLike, num_replicas: ArrayLike) -> Any:
        """A float for scalars, else an array of the broadcast shape."""
        nodes, replicas = validate_placements(num_nodes, num_replicas, minimum=0)
        requested = list(zip(nodes.ravel().tolist(), replicas.ravel().tolist(), strict=True))
        uncached = sorted(set(requested) - self._cache.keys())
        computed = {}
        if uncached:
            goodput = self._optimize(*np.transpose(uncached))[0]
            computed = dict(zip(uncached, goodput / self._base_goodput, strict=True))
            self._cache |= {key: computed[key] for key in uncached if key[1] < self._mem_size}
        speedup = np.array(
            [computed[key] if key in computed else self._cache[key] for key in requested]
        )
        return speedup.reshape(nodes.shape) if nodes.ndim else speedup.item()
