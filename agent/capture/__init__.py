"""Packet sources of the running gateway: live capture, capture filters and queued capture files."""
