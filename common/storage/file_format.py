"""Versioned file formats. Every reader accepts each earlier version and rejects later ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from common.errors import InvalidDataError, UnsupportedVersionError

Content = TypeVar("Content")


def check_format_version(source: Path | str, version: int, supported_version: int) -> None:
    """Raise `UnsupportedVersionError`, naming `source`, if `version` exceeds `supported_version`."""
    if version > supported_version:
        raise UnsupportedVersionError(
            f"{source}: format {version} is newer than this program's {supported_version}; upgrade fedids"
        )


class FileFormat(Generic[Content]):
    """The history of one format. To change the format, append the function that converts its previous version.

    `upgrades[0]` converts the decoded content of version 1 to version 2, and so on. Conversion is in memory: reading
    never rewrites a file.
    """

    def __init__(self, *upgrades: Callable[[Content], Content]) -> None:
        self.upgrades = upgrades

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.upgrades) + 1

    def check_version(self, source: Path | str, version: object) -> int:
        """Return `version` if this release can read it. `source` names the file in the error."""
        if type(version) is not int or version < 1:
            raise InvalidDataError(f"{source}: corrupt: its format version is not a positive integer")
        check_format_version(source, version, self.version)
        return version

    def upgrade_content(self, source: Path | str, version: object, content: Content) -> Content:
        """Convert `content` from `version` to the current version."""
        for upgrade in self.upgrades[self.check_version(source, version) - 1 :]:
            content = upgrade(content)
        return content
