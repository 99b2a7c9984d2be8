"""Defaults that `ids-server serve --help` shows. This module has no imports, so that the help starts quickly."""

DEFAULT_CONSOLE_PORT = 8470
