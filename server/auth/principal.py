"""The identity on whose behalf an operation runs."""

from dataclasses import dataclass
from enum import StrEnum

from common.runtime.process import get_username


class PrincipalType(StrEnum):
    SYSTEM_USER = "system user"  # authenticated by the permissions of the state directory
    CONSOLE_USER = "console user"
    TOKEN = "token"


@dataclass(frozen=True)
class Principal:
    type: PrincipalType
    name: str

    @property
    def actor(self) -> str:
        """The name that is recorded as `by` in jobs, model versions and verdicts."""
        return f"token:{self.name}" if self.type is PrincipalType.TOKEN else self.name


def get_local_principal() -> Principal:
    """Return the system user who runs this process."""
    return Principal(PrincipalType.SYSTEM_USER, get_username())
