"""Logs what the job did not load from the source of `--init-from`."""

import logging
from collections.abc import Container, Iterable, Sequence

from psstrategy.transport.generated import psstrategy_pb2 as pb

_logger = logging.getLogger("psstrategy")


class WarmStartLog:
    """Uses the warning level, which is printed without any logging configuration."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._expected_names: Sequence[str] = ()

    def report_source(self, response: pb.JoinResponse) -> None:
        self._expected_names = list(response.pending_warm_start_table_names)
        self._log_lines(response.warm_start_summary.splitlines())

    def report_table(self, table_name: str, notes: Iterable[str]) -> None:
        self._log_lines(f"table {table_name!r} {note}" for note in notes)

    def report_unused_tables(self, declared_names: Container[str]) -> None:
        self._log_lines(
            f"table {name!r} of --init-from is not declared, and is dropped unless it is later"
            for name in self._expected_names
            if name not in declared_names
        )

    def _log_lines(self, lines: Iterable[str]) -> None:
        for line in lines if self._is_enabled else ():
            _logger.warning("%s", line)
