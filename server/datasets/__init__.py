"""Loading and splitting labeled data."""
