"""Labeled flows and the privacy that they have spent. Nothing here leaves the gateway."""
