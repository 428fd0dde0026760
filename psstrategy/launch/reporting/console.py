"""The launcher's stdout and stderr: process output, messages and the progress line."""

import contextlib
import sys
import threading
import time
from typing import TYPE_CHECKING

from psstrategy.launch.reporting.formatting import format_progress
from psstrategy.launch.spec import JobStatus

if TYPE_CHECKING:
    from rich.live import Live

_PLAIN_PROGRESS_INTERVAL_SECONDS = 5.0
_LAUNCHER_ID = -1


class JobConsole:
    """Thread-safe. `echo` enables process output, and `quiet` disables messages and progress."""

    def __init__(self, *, echo: bool, quiet: bool) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._echo, self._quiet = echo, quiet
        self._terminal_lock = threading.Lock()  # For stderr, and for stdout if it is a terminal.
        self._pipe_lock = threading.Lock()  # A slow reader of stdout must not block messages.
        self._partial_line_writers: dict[str, int] = {}  # By stream name.
        self._live_display: Live | None = None
        self._last_progress_time: float | None = None

    def write_output(self, writer_id: int, stream_name: str, data: bytes) -> None:
        if self._echo:
            self._write(writer_id, stream_name, data)

    def print_message(self, message: str) -> None:
        if not self._quiet:
            self._write(_LAUNCHER_ID, "stderr", f"psstrategy: {message}\n".encode(errors="replace"))

    def show_progress(self, status: JobStatus) -> None:
        if self._quiet or not status["step"]:
            return
        now, last_time = time.monotonic(), self._last_progress_time
        if sys.stderr.isatty():
            with self._terminal_lock, contextlib.suppress(OSError):
                if not self._partial_line_writers:  # Such as a script's own progress bar.
                    self._draw_progress(status)
        elif last_time is None or now - last_time >= _PLAIN_PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = now
            self.print_message(format_progress(status))

    def clear_progress(self) -> None:
        with self._terminal_lock:
            self._erase_progress()

    def _write(self, writer_id: int, stream_name: str, data: bytes) -> None:
        stream = self._streams[stream_name]
        is_piped = stream_name == "stdout" and not stream.isatty()
        # A closed pipe, as after `| head`, must not fail the job.
        with self._pipe_lock if is_piped else self._terminal_lock, contextlib.suppress(OSError):
            if not is_piped:
                self._erase_progress()
            if self._partial_line_writers.pop(stream_name, writer_id) != writer_id:
                data = b"\n" + data
            if not data.endswith(b"\n"):
                self._partial_line_writers[stream_name] = writer_id
            if hasattr(stream, "buffer"):
                stream.flush()
                stream.buffer.write(data)
            else:  # A notebook's stream accepts only text.
                stream.write(data.decode(errors="replace"))
            stream.flush()

    def _draw_progress(self, status: JobStatus) -> None:
        from rich.console import Console, RenderableType
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 1))
        cells: list[RenderableType] = [Text(format_progress(status), no_wrap=True)]
        if (fraction := status["fraction_done"]) is not None:
            cells.insert(0, ProgressBar(1.0, fraction, width=16))
        grid.add_row(*cells)
        if self._live_display is None:
            self._live_display = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live_display.start()
            self._live_display.console.show_cursor()  # A killed launcher could not restore it.
        self._live_display.update(grid, refresh=True)

    def _erase_progress(self) -> None:
        if self._live_display is not None:
            live_display, self._live_display = self._live_display, None
            with contextlib.suppress(OSError):
                live_display.stop()
