"""Attack classes, alerts, incidents and incident reports, and their EVE form. Nothing here imports numba."""
