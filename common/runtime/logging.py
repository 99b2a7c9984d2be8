"""Logging configuration of the services."""

import logging
import os


def configure_logging() -> None:
    """Log to standard error: INFO and above from fedids, WARNING and above from libraries."""
    time_prefix = "" if os.environ.get("NOTIFY_SOCKET") else "%(asctime)s "  # journald adds its own timestamp
    logging.basicConfig(format=f"{time_prefix}%(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    for package in ("agent", "common", "server"):
        logging.getLogger(package).setLevel(logging.INFO)
