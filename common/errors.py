"""The errors that are shown to users. Each message says what is wrong, where, and what to do.

Programming errors use the built-in exceptions instead, and end in a traceback.
"""


class FedidsError(Exception):
    """Base class, for `except` clauses. Raise one of its subclasses."""


class ConfigError(FedidsError):
    """A setting, a command-line option or a request parameter is invalid."""


class InvalidDataError(FedidsError):
    """A file or a message is malformed, corrupt or unsuitable for the operation."""


class UnsupportedVersionError(FedidsError):
    """A later release wrote the file."""


class NotFoundError(FedidsError):
    """The named gateway, incident, job, model or other object does not exist."""


class ConflictError(FedidsError):
    """The operation is valid, but the current state does not allow it."""


class LimitExceededError(FedidsError):
    """A documented limit on size, count or rate was exceeded."""


class StorageError(FedidsError):
    """A database cannot be read or written, as on a full disk."""


class OperationFailedError(FedidsError):
    """A job, a subprocess or a system facility failed, or did not finish in time."""


def format_error(error: FedidsError | OSError) -> str:
    """Return the message for users. That of an `OSError` omits the errno."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
