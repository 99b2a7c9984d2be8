"""What every operation runs with: the SOC's stores and the calling principal."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from server.auth.principal import Principal, get_local_principal
from server.store.accounts import AccountStore
from server.store.incidents import IncidentStore
from server.store.soc import SocStore, resolve_soc_directory

MAX_SQLITE_INTEGER = (1 << 63) - 1


class SocStores(ExitStack):
    """The stores in `state_directory`. Each is opened on first use, for the current thread, and closed on exit."""

    def __init__(self, state_directory: Path) -> None:
        super().__init__()
        self.state_directory = state_directory

    @cached_property
    def soc(self) -> SocStore:
        return self.enter_context(SocStore(self.state_directory))

    @cached_property
    def incidents(self) -> IncidentStore:
        return self.enter_context(IncidentStore(self.state_directory))

    @cached_property
    def accounts(self) -> AccountStore:
        return self.enter_context(AccountStore(self.state_directory))

    def require_soc(self) -> None:
        """Raise if `state_directory` holds no SOC, before another store creates a file in it."""
        _ = self.soc

    def open_all(self) -> None:
        """Open every store now, so that a long-running process does not have to open one on a full disk."""
        _ = self.soc, self.incidents, self.accounts


class Operations:
    """Base class of the operations on one subject, performed on behalf of `principal`."""

    def __init__(self, stores: SocStores, principal: Principal) -> None:
        self._stores = stores
        self.principal = principal

    @classmethod
    @contextmanager
    def open_as_local_user(cls, state_directory: Path | None) -> Iterator[Self]:
        """Open the SOC in `state_directory`, or in the default directory, for the user who runs this process."""
        with SocStores(resolve_soc_directory(state_directory)) as stores:
            stores.require_soc()
            yield cls(stores, get_local_principal())
