"""Correlation of alerts into incidents, with their statistics and descriptions."""
