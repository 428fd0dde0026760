"""One case of `benchmarks.sweep`: rounds of pull and push, timed through the public API."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import psstrategy as ps

FIELD_COUNT, FILL_BATCH_SIZE = 26, 65_536


def make_id_batches(case: dict, rank: int) -> np.ndarray:
    """Return ids of shape (batches, fields, samples)."""
    shape = (max(4, min(64, 2**15 // case["batch_size"])), FIELD_COUNT, case["batch_size"])
    rng = np.random.default_rng(rank + 100)
    if case["row_count"]:  # Enough batches that no cache can contain their rows.
        return rng.integers(case["row_count"], size=(512, *shape[1:]))
    if case["id_distribution"] == "uniform":
        return rng.integers(2**62, size=shape)
    if case["id_distribution"] == "sequential":
        return np.arange(np.prod(shape)).reshape(shape)
    return rng.zipf(1.1, shape) % 10**6 + np.arange(FIELD_COUNT)[:, None] * 10**6


def set_up_numpy_round(job: ps.Job, case: dict, result: dict):
    optimizer, width = (
        getattr(ps.optim, case["optimizer"])(**case["optimizer_options"]),
        case["width"],
    )
    tables = [
        job.sparse(f"table{index}", width, optimizer, **case["table_options"])
        for index in range(case["table_count"])
    ]
    ones = np.ones((FILL_BATCH_SIZE, width), np.float32)
    for first_id in range(0, case["row_count"], FILL_BATCH_SIZE):
        start_time = time.perf_counter()
        job.push({tables[0]: ps.Rows(np.arange(first_id, first_id + FILL_BATCH_SIZE), ones)})
        push_seconds = time.perf_counter() - start_time
        result["max_push_seconds"] = max(result.get("max_push_seconds", 0), push_seconds)
    ones = np.ones((FIELD_COUNT * case["batch_size"] // len(tables), width), np.float32)

    def run_round(ids: np.ndarray) -> None:
        ids_per_table = dict(zip(tables, ids.reshape(len(tables), -1), strict=True))
        job.pull(ids_per_table)
        job.push({table: ps.Rows(table_ids, ones) for table, table_ids in ids_per_table.items()})

    return run_round


def set_up_torch_round(job: ps.Job, case: dict):
    import torch

    # isort: split
    from psstrategy.torch import DistributedOptimizer, Embedding, EmbeddingBag

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            module_class = EmbeddingBag if case["torch_module"] == "EmbeddingBag" else Embedding
            self.embeddings = torch.nn.ModuleList(
                module_class(case["width"]) for _ in range(case["table_count"])
            )

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            columns = [ids] if len(self.embeddings) == 1 else ids.unbind(1)
            return torch.cat(
                [
                    embedding(column)
                    for embedding, column in zip(self.embeddings, columns, strict=True)
                ],
                1,
            )

    model = Model()
    optimizer = DistributedOptimizer(torch.optim.Adagrad(model.parameters()), model, job)

    def run_round(ids: np.ndarray) -> None:
        optimizer.zero_grad()
        model(torch.from_numpy(ids.T)).sum().backward()
        optimizer.step()

    return run_round


def main(directory: Path) -> None:
    case, result = json.loads((directory / "case.json").read_text()), {}
    with ps.connect(ps.StrategyFactory.create_half_async_strategy(None)) as job:
        run_round = (
            set_up_torch_round(job, case)
            if case["torch_module"]
            else set_up_numpy_round(job, case, result)
        )
        batches = make_id_batches(case, job.rank)
        for ids in batches[:64]:
            run_round(ids)
        round_count = max(3, 2_000_000 // max(batches[0].size, 5000) // job.num_workers)
        round_seconds = []
        for window in range(5):
            job.barrier()
            start_time = time.perf_counter()
            for round_index in range(window * round_count, (window + 1) * round_count):
                run_round(batches[round_index % len(batches)])
            job.barrier()
            round_seconds.append((time.perf_counter() - start_time) / round_count / job.num_workers)
        if job.rank == 0:
            result |= {
                "round_seconds": float(np.median(round_seconds)),
                "id_count": batches[0].size,
            }
            (directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
