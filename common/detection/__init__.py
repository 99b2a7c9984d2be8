"""The detection pipeline, its detectors and the incident correlator. Nothing here imports torch."""
