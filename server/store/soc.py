"""Opens the SOC's identity and soc.db, which holds gateways, certificates, model versions and jobs.

The service and the commands communicate through this database: `ids-server train` inserts a job, and the service
polls for it.
"""

from pathlib import Path

from common.errors import ConfigError, NotFoundError
from common.messaging import topics
from common.messaging.credentials import Identity
from common.storage.state_directory import get_default_state_directory
from server.store.broker_status import BrokerStatusStore
from server.store.gateways import GatewayStore
from server.store.jobs import JobStore
from server.store.models import ModelStore
from server.store.soc_migrations import MIGRATIONS

IDENTITY_FILE = "identity.json"
SOC_DB_FILE = "soc.db"


def resolve_soc_directory(override: Path | None) -> Path:
    return override or get_default_state_directory("server")


def read_soc_identity(state_directory: Path) -> Identity:
    if not (state_directory / IDENTITY_FILE).exists():
        raise NotFoundError(
            f"{state_directory}: there is no SOC here; "
            "run `ids-server init` or `ids-server serve` first, or pass --state-dir"
        )
    identity = Identity.read(state_directory / IDENTITY_FILE)
    if identity.name != topics.SOC_NAME:
        raise ConfigError(f"{state_directory} is a gateway's state directory; give the SOC its own with --state-dir")
    return identity


class SocStore(JobStore, ModelStore, GatewayStore, BrokerStatusStore):
    """All tables of soc.db on one connection, so that a transaction can span them."""

    def __init__(self, state_directory: Path) -> None:
        self.state_directory, self.identity = state_directory, read_soc_identity(state_directory)
        super().__init__(state_directory / SOC_DB_FILE, MIGRATIONS)

    def get_public_key(self, name: str) -> str | None:
        """Return the key of the SOC or of a gateway, or None if `name` is not enrolled or is revoked."""
        return self.identity.public_key if name == self.identity.name else super().get_public_key(name)
