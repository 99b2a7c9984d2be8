"""Command discovery and progress output."""
