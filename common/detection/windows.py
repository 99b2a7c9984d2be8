"""The time scales over which traffic is aggregated."""

from common.packets.records import SECOND_US

BURST_WINDOW_US = 3 * SECOND_US  # floods
WINDOW_US = 60 * SECOND_US  # most statistics
LONG_WINDOW_US = 900 * SECOND_US  # slow scans
