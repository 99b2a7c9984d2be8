"""The summary of packet and flow counters that is reported when a capture ends."""

import sys
from collections.abc import Mapping

from common.capture.reader import CaptureReader
from common.text import format_count


def format_capture_stats(packet_counters: Mapping[str, int], flow_counters: Mapping[str, int]) -> str:
    """Format the decoder's and the meter's counters as one line, omitting the optional ones that are 0."""
    line = f"{format_count(sum(packet_counters.values()), 'packet')}: {packet_counters['metered']:,} metered"
    for reason, count in packet_counters.items():
        if count and reason != "metered":
            line += f", {count:,} skipped ({reason})"
    line += f"; {format_count(flow_counters['flows'], 'flow')}"
    return line + "".join(f"; {count:,} {name}" for name, count in flow_counters.items() if count and name != "flows")


def print_capture_stats(capture: CaptureReader, flow_counters: Mapping[str, int]) -> None:
    """Print the warnings and counters of `capture`, and `flow_counters`, to standard error."""
    for warning in capture.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{capture.name}: {format_capture_stats(capture.counters, flow_counters)}", file=sys.stderr)
