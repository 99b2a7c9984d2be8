"""The state directory, atomic writes, rotating files, versioned formats and SQLite with migrations."""
