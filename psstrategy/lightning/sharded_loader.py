"""A training `DataLoader`, divided among the workers without repeating or dropping a sample."""

import copy
import hashlib
import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import manual_seed
from torch.utils.data import DataLoader

from psstrategy.errors import MismatchError


class _BatchList:
    """Replaces a loader's batch sampler. Persistent loader processes iterate it in each epoch."""

    def __init__(self) -> None:
        self.batches: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class ShardedLoader:
    """A round is one consecutive batch of `loader` for each worker.

    In an epoch's last round, a worker without a batch gets one of another's, with a `loss_scale` of
    0, so that all workers take the same steps. Other attributes are those of `loader`.
    """

    def __init__(
        self, loader: DataLoader, trainer: Trainer, gather_values: Callable[[Any], list[Any]]
    ) -> None:
        self.loss_scale = 1.0
        """The latest batch's size, relative to the mean in its round."""
        self._unreported_sample_count = 0.0
        self._source, self._trainer, self._gather_values = loader, trainer, gather_values
        self._has_batches = loader.batch_sampler is not None
        self._index_sampler: Any = loader.batch_sampler if self._has_batches else loader.sampler
        self._batch_list, self._loader = _BatchList(), copy.copy(loader)
        # `DataLoader.__setattr__` refuses this, and a subclass may have any constructor.
        vars(self._loader)["batch_sampler" if self._has_batches else "sampler"] = self._batch_list
        sampler = getattr(self._index_sampler, "sampler", self._index_sampler)
        self._generator = getattr(sampler, "generator", None)
        global_seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._seed = self._generator.initial_seed() if self._generator else global_seed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return math.ceil(len(self._index_sampler) / self._trainer.world_size)

    def __iter__(self) -> Iterator[Any]:
        """A generator, because Lightning calls this before it restores the epoch's progress."""
        rank, worker_count = self._trainer.global_rank, self._trainer.world_size
        batches = self._list_batches()
        self._require_same_order(batches)
        completed_round_count = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._batch_list.batches, size_pairs = [], []
        for start in range(completed_round_count * worker_count, len(batches), worker_count):
            round_batches = batches[start : start + worker_count]
            sizes = [len(batch) if self._has_batches else 1 for batch in round_batches]
            has_batch = rank < len(round_batches)
            self._batch_list.batches.append(round_batches[rank if has_batch else 0])
            size_pairs.append((sizes[rank] if has_batch else 0, sum(sizes) / worker_count))
        del batches
        self._loader.worker_init_fn = self.worker_init_fn  # `seed_everything` has it assigned here.
        for (size, mean_size), batch in zip(size_pairs, self._loader, strict=True):
            self.loss_scale = size / mean_size
            self._unreported_sample_count += mean_size
            yield batch

    def pop_sample_count(self) -> float:
        """Return the mean over the workers of the samples yielded since the last call."""
        sample_count, self._unreported_sample_count = self._unreported_sample_count, 0.0
        return sample_count

    def state_dict(self) -> dict[str, int]:
        """The position is in Lightning's own progress counters."""
        return {"worker_count": self._trainer.world_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Lightning calls this only for a checkpoint from inside an epoch."""
        if (worker_count := state["worker_count"]) != self._trainer.world_size:
            raise MismatchError(
                f"ckpt_path was saved inside an epoch by {worker_count} workers: resume it with "
                f"--workers {worker_count}, or resume a checkpoint from the end of an epoch"
            )

    def _list_batches(self) -> list[Any]:
        """Return all workers' batches, in an order that depends only on the seed and the epoch."""
        seed = (self._seed + self._trainer.current_epoch) % 2**32
        with isolate_rng():
            manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            if self._generator:
                self._generator.manual_seed(seed)
            return list(self._index_sampler)

    def _require_same_order(self, batches: list[Any]) -> None:
        if self._trainer.world_size == 1:
            return
        digest = hashlib.blake2b(repr((len(batches), batches[:4], batches[-4:])).encode())
        if len(set(self._gather_values(digest.hexdigest()))) > 1:
            raise MismatchError(
                "the training DataLoader's sampler gives each worker other batches: use the same "
                "dataset and seed on all workers, or pass Trainer(use_distributed_sampler=False) "
                "if the script divides the data itself"
            )
