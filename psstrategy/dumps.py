"""The JSON Lines files that a strategy's debug options request."""

import difflib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from psstrategy.strategy import Strategy

GRADIENT_SUFFIX = "@GRAD"


class DumpValue(NamedTuple):
    """`ids` identifies the rows in `values`, if they come from a sparse table."""

    values: np.ndarray
    ids: np.ndarray | None = None


class DumpWriter:
    """Appends one worker's steps round-robin to its `dump_file_num` files."""

    def __init__(self, options: dict[str, Any], rank: int) -> None:
        self._parameter_names, self._field_names = options["dump_param"], options["dump_fields"]
        self.names = list(dict.fromkeys(self._parameter_names + self._field_names))
        self._output_directory = Path(options["dump_fields_path"])
        self._file_count = options["dump_file_num"]
        self._rank, self._written_step_count = rank, 0

    @classmethod
    def from_strategies(cls, strategies: Sequence[Strategy], rank: int) -> Self | None:
        """Return a writer for the first of `strategies` that requests a dump, if any does."""
        writers = (cls(strategy.get_debug_opt(), rank) for strategy in strategies)
        return next((writer for writer in writers if writer.names), None)

    def write_step(
        self, step: int, valid_names: Sequence[str], get_values: Callable[[str], list[DumpValue]]
    ) -> None:
        """`get_values` returns the values, possibly none, of one of `valid_names` in `step`."""
        if not self._written_step_count:
            self._validate_names(valid_names)
            self._output_directory.mkdir(parents=True, exist_ok=True)
        lines = []
        for name in self.names:
            values = get_values(name) if name in valid_names else []
            records = [_make_record(*value) for value in values if name in self._parameter_names]
            if name in self._field_names:
                samples = enumerate(_iter_sample_records(values))
                records += [{"sample": index} | record for index, record in samples]
            header = {"step": step, "name": name}
            lines += [json.dumps(header | record) + "\n" for record in records]
        file_index = self._written_step_count % self._file_count
        path = self._output_directory / f"part-{self._rank:03}-{file_index:05}.jsonl"
        with path.open("a", encoding="utf-8") as file:
            file.writelines(lines)
        self._written_step_count += 1

    def _validate_names(self, valid_names: Sequence[str]) -> None:
        for name in self.names:
            if name not in valid_names:
                closest_names = difflib.get_close_matches(name, valid_names, n=5, cutoff=0)
                raise ValueError(
                    f"set_debug_opt names {name!r}, which this model does not have; "
                    f"the closest names are {', '.join(map(repr, closest_names))}"
                )


def _make_record(values: np.ndarray, ids: np.ndarray | None) -> dict[str, Any]:
    return ({} if ids is None else {"ids": ids.tolist()}) | {"values": values.tolist()}


def _iter_sample_records(values: list[DumpValue]) -> Iterator[dict[str, Any]]:
    for array, ids in values:
        if not array.ndim or (ids is not None and not ids.ndim):
            yield _make_record(array, ids)
        else:
            for index, row in enumerate(array):
                yield _make_record(row, None if ids is None else ids[index])
