"""The commands that work on files without the service: replay and flow export."""
