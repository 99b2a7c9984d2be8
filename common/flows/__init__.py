"""Flow metering: groups packets into bidirectional flows and computes their features. Start at `meter`."""
