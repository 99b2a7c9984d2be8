"""Progress output on standard error while a file is read."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_CLEAR_LINE = "\r\x1b[K"
_TERMINAL_DELAY_SECONDS = 1
_TERMINAL_INTERVAL_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(path: Path | str, clock: Callable[[], float] = time.monotonic) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the current byte offset in `path`, which is "-" for standard input.

    On a terminal one line is updated in place. Otherwise a line is printed every 10 s. A short run prints nothing.
    """
    size_bytes = Path(path).stat().st_size if str(path) != "-" and Path(path).is_file() else 0
    name, is_terminal = "standard input" if str(path) == "-" else path, sys.stderr.isatty()
    started_at = clock()
    next_report_at = started_at + (_TERMINAL_DELAY_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS)
    has_reported = False

    def report_progress(offset: int) -> None:
        nonlocal next_report_at, has_reported
        if (now := clock()) < next_report_at:
            return
        next_report_at = now + (_TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS)
        has_reported = True
        progress = f"{offset / size_bytes:.0%} of {size_bytes / 1e6:,.0f} MB" if size_bytes else "reading"
        line = f"{progress}, {now - started_at:.0f} s"
        print(_CLEAR_LINE + line if is_terminal else f"{name}: {line}\n", end="", file=sys.stderr, flush=True)

    try:
        yield report_progress
    finally:
        if has_reported and is_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
