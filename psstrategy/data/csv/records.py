"""Finds record boundaries in CSV bytes without parsing from the start of the file.

Only runs of an odd number of quotes change whether the following text is quoted. At the start of
a field, such a run toggles that state. Anywhere else it either closes a field or is a literal
character of an unquoted one, so the following text is unquoted whatever came before.
"""

import re
from collections.abc import Callable

import numpy as np

MAX_QUOTED_FIELD_BYTES = 1 << 20

_QUOTE = ord('"')
_NEWLINE_PATTERN = re.compile(rb"[\r\n]")
_FIRST_WINDOW_BYTES = 4 << 10


def is_quoted_at_end(data: bytes, delimiter: bytes, is_quoted_at_start: bool = False) -> bool:
    """`data` starts after a line end, and does not end inside a run of quotes."""
    toggle_count, is_anchored = _count_final_toggles(data, delimiter)
    return bool((toggle_count + (is_quoted_at_start and not is_anchored)) % 2)


def _count_final_toggles(data: bytes, delimiter: bytes) -> tuple[int, bool]:
    """Count the toggles after the last anchor, a run after which text is always unquoted."""
    stop, window_bytes = data.rfind(b'"') + 1, _FIRST_WINDOW_BYTES
    while stop:
        start = max(0, stop - window_bytes)
        text = np.frombuffer(data, np.uint8)
        edges = np.flatnonzero(np.diff(text[start:stop] == _QUOTE, prepend=False, append=False))
        run_starts, run_stops = edges[::2] + start, edges[1::2] + start
        run_starts = run_starts[(run_stops - run_starts) % 2 == 1]
        is_toggle = np.isin(text[run_starts - 1], list(delimiter + b"\r\n")) | (run_starts == 0)
        # A run at the start of the window may be the end of a longer one.
        anchors = np.flatnonzero(~is_toggle & (run_starts > start))
        if len(anchors):
            return len(run_starts) - 1 - int(anchors[-1]), True
        if not start:
            return len(run_starts), False
        window_bytes *= 8
    return 0, False


def find_record_start(
    read_range: Callable[[int, int], bytes],
    offset: int,
    data_start: int,
    data_stop: int,
    delimiter: bytes,
) -> int:
    """Return the end of the first unquoted line end at or after `offset`.

    `data_start` is the start of a record. A CRLF may be divided, which leaves an empty line.
    """
    if offset <= data_start or offset >= data_stop:
        return min(max(offset, data_start), data_stop)
    lookahead_bytes = _FIRST_WINDOW_BYTES
    while True:
        stop = min(data_stop, offset + lookahead_bytes)
        data, line_start, is_quoted = read_range(offset, stop), 0, None
        for match in _NEWLINE_PATTERN.finditer(data):
            if is_quoted is None:
                is_quoted = _is_quoted_at(read_range, offset + match.end(), data_start, delimiter)
            else:
                is_quoted = is_quoted_at_end(data[line_start : match.end()], delimiter, is_quoted)
            line_start = match.end()
            if not is_quoted:
                return offset + line_start
        if stop == data_stop:
            return data_stop
        lookahead_bytes *= 16


def _is_quoted_at(
    read_range: Callable[[int, int], bytes], offset: int, data_start: int, delimiter: bytes
) -> bool:
    window_bytes = _FIRST_WINDOW_BYTES
    while True:
        start = max(data_start, offset - window_bytes)
        data = read_range(start, offset)
        if start > data_start:
            data = data.lstrip(b'"')
        toggle_count, is_anchored = _count_final_toggles(data, delimiter)
        is_beyond_limit = not toggle_count and window_bytes >= MAX_QUOTED_FIELD_BYTES
        if is_anchored or start == data_start or is_beyond_limit:
            return bool(toggle_count % 2)
        window_bytes *= 16


def find_last_record_end(data: bytes, delimiter: bytes) -> int:
    """Return the length of the complete records in `data`, which starts with a record."""
    stop = len(data)
    while stop := max(data.rfind(b"\n", 0, stop), data.rfind(b"\r", 0, stop)) + 1:
        if not is_quoted_at_end(data[:stop], delimiter):
            return stop
        stop = data.rfind(b'"', 0, stop)
    return 0
