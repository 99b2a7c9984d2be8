"""Differential privacy: clipping, the Gaussian mechanism and accounting."""
