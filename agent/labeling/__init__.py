"""Turns an analyst's verdicts into flow labels and suppression rules. Predictions never become labels."""
