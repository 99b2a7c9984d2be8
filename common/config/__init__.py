"""YAML settings: loading and validation messages."""
