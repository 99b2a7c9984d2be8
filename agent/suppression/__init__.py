"""Incident signatures and alert suppression. No I/O."""
