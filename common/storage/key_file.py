"""Files of key material, with a header line that gives their format version."""

import re
from pathlib import Path

from common.errors import InvalidDataError
from common.storage.atomic_write import write_atomically
from common.storage.file_format import FileFormat


def write_key_file(path: Path, file_format: FileFormat[bytes], content: bytes) -> None:
    """Write `content` below a header line with the version of `file_format`. PEM allows such a line."""
    write_atomically(path, b"fedids format %d\n%b" % (file_format.version, content))


def read_key_file(path: Path, file_format: FileFormat[bytes]) -> bytes:
    """Return the content below the header line, upgraded to the current version of `file_format`."""
    header, _, content = path.read_bytes().partition(b"\n")
    if not (match := re.fullmatch(rb"fedids format (\d{1,9})", header)):
        raise InvalidDataError(f"{path}: corrupt; restore it from a backup")
    return file_format.upgrade_content(path, int(match[1]), content)
