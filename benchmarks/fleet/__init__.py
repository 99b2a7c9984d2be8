"""`make bench-fleet`: a deployed fleet under faults, at scale and under load."""
