"""Classification metrics and incident-level metrics."""
