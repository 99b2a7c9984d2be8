"""SIGINT handling for piped captures: Ctrl-C ends `tcpdump -w - | ids-agent ...` before the results are written."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path


def defer_first_sigint(capture_paths: Sequence[Path]) -> None:
    """Ignore the first SIGINT if the last capture is a pipe. The same signal stops its writer, which causes EOF."""
    if str(capture_paths[-1]) == "-" or capture_paths[-1].is_fifo():
        signal.signal(signal.SIGINT, _handle_first_sigint)


def _handle_first_sigint(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("reading to the end of the input; interrupt again to abort", file=sys.stderr)
