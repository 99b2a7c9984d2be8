"""The operations layer: commands, pages, the API and the metrics reach the SOC's stores only through it.

Each module has one `Operations` subclass for its subject, which binds the stores to the `Principal` who is calling.
Module-level functions that take a store are the implementation, for callers that already hold one.
"""
