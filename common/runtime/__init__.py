"""Process support: signals, logging, systemd, the metrics endpoint and subprocesses."""
