"""The status report and Prometheus metrics."""
