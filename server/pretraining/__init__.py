"""Training of an initial model from labeled tables and captures."""
