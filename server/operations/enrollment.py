"""Fleet membership: initializing the SOC, enrolling and revoking gateways, and renewing certificates."""

import ipaddress
import re
from pathlib import Path
from typing import NamedTuple

from common.errors import ConfigError, ConflictError, NotFoundError
from common.messaging import topics
from common.messaging.credentials import BrokerAddress, Identity
from common.storage.lock import lock_state_directory
from server.broker import mosquitto
from server.operations.context import Operations
from server.pki.certificate_authority import CertificateAuthority
from server.store.soc import IDENTITY_FILE, SOC_DB_FILE, SocStore

_DNS_LABEL_PATTERN = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


class RenewalResult(NamedTuple):
    gateway_count: int
    is_broker_reloaded: bool


class EnrollmentOperations(Operations):
    def register_gateway(self, name: str, bundle_path: Path, replace: bool) -> None:
        register_gateway(self._stores.soc, name, bundle_path, replace)

    def revoke_gateway(self, name: str) -> bool:
        return revoke_gateway(self._stores.soc, name)

    def renew_certificates(self) -> RenewalResult:
        return renew_certificates(self._stores.soc)


def is_initialized(state_directory: Path) -> bool:
    return (state_directory / IDENTITY_FILE).exists() or (state_directory / SOC_DB_FILE).exists()


def initialize_soc(state_directory: Path, host: str, port: int) -> Path:
    """Create a SOC whose gateways connect to Mosquitto at `host`:`port`. Return Mosquitto's configuration file."""
    broker = BrokerAddress(host=_normalize_host(host), port=port)
    if is_initialized(state_directory):
        raise ConflictError(
            f"{state_directory} holds a SOC already, and its keys are not replaced; pass another --state-dir"
        )
    with lock_state_directory(state_directory):
        authority = CertificateAuthority.create(state_directory)
        identity = Identity.generate_for_soc(broker)
        config_path = mosquitto.write_config(state_directory, broker, authority)
        mosquitto.write_certificate(state_directory, broker, authority)
        certificate = authority.issue_client_certificate(identity.name, identity.public_key)
        certificates = {"ca_certificate": authority.certificate_pem, "certificate": certificate.pem}
        identity.model_copy(update=certificates).write(state_directory / IDENTITY_FILE)
        with SocStore(state_directory) as store:
            mosquitto.write_access_control(store, authority)
    return config_path


def register_gateway(store: SocStore, name: str, bundle_path: Path, replace: bool) -> None:
    """Generate a key pair for gateway `name`. The SOC stores the public key; only the bundle holds the private key."""
    if not re.fullmatch(topics.MEMBER_NAME_PATTERN, name) or name == topics.SOC_NAME:
        raise ConfigError(
            f"{name!r} cannot name a gateway: use up to 63 lower-case letters, digits, dots, dashes and underscores, "
            f"starting with a letter or digit, and not {topics.SOC_NAME!r}"
        )
    with store.transaction():
        if (existing := store.get_gateway(name)) and not replace:
            state = "was revoked" if existing.is_revoked else "is enrolled already"
            raise ConflictError(f"{name} {state}; --replace makes a new bundle, and the old one never works again")
        if bundle_path.exists() and not (replace and bundle_path.is_file()):
            raise ConflictError(f"{bundle_path} exists; choose another file with --output")
        identity = store.identity.generate_for_gateway(name)
        store.add_gateway(name, identity.public_key)
        if identity.ca_certificate:
            authority = CertificateAuthority(store.state_directory)
            certificate = authority.issue_client_certificate(name, identity.public_key)
            store.add_certificate(certificate)
            identity = identity.model_copy(update={"certificate": certificate.pem})
        identity.write(bundle_path)
    if existing:
        _update_broker_access(store)


def revoke_gateway(store: SocStore, name: str) -> bool:
    """Reject gateway `name` from now on. Return whether the broker enforces the revocation too."""
    with store.transaction():
        if not store.get_gateway(name):
            raise NotFoundError(f"there is no gateway {name!r}; `ids-server status` lists them")
        store.mark_revoked(name)
    return _update_broker_access(store)


def renew_certificates(store: SocStore) -> RenewalResult:
    """Reissue the certificates of the broker, the SOC and every gateway. The running SOC delivers the gateways'."""
    identity = store.identity
    if not identity.ca_certificate:
        raise ConflictError(f"{store.state_directory}: this SOC uses the embedded broker, which has no certificates")
    authority = CertificateAuthority(store.state_directory)
    with store.transaction():
        public_keys = {
            gateway.name: public_key
            for gateway in store.list_gateways()
            if (public_key := store.get_public_key(gateway.name))
        }
        for name, public_key in public_keys.items():
            store.add_certificate(authority.issue_client_certificate(name, public_key))
    soc_certificate = authority.issue_client_certificate(identity.name, identity.public_key)
    identity.model_copy(update={"certificate": soc_certificate.pem}).write(store.state_directory / IDENTITY_FILE)
    mosquitto.write_certificate(store.state_directory, identity.broker, authority)
    return RenewalResult(len(public_keys), mosquitto.reload_config(store.state_directory))


def _normalize_host(host: str) -> str:
    try:
        if not ipaddress.ip_address(host).is_unspecified:
            return str(ipaddress.ip_address(host))
    except ValueError:
        if re.fullmatch(rf"{_DNS_LABEL_PATTERN}(\.{_DNS_LABEL_PATTERN})*", host.lower()):
            return host.lower()
    raise ConfigError(f"--host must be the name or address by which gateways reach this machine, not {host!r}")


def _update_broker_access(store: SocStore) -> bool:
    """Return whether the broker now enforces the membership in `store`."""
    if not store.identity.ca_certificate:
        return True  # the embedded broker queries the store
    with store.transaction():  # serializes concurrent commands, so that the last write reflects the last change
        mosquitto.write_access_control(store, CertificateAuthority(store.state_directory))
    return mosquitto.reload_config(store.state_directory)
