"""Writes Mosquitto's files to `broker` in the SOC's state directory. They contain none of the SOC's private keys."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from common.messaging.credentials import BrokerAddress
from common.messaging.envelope import MAX_PACKET_BYTES
from common.messaging.tls import encode_private_key_pem
from common.storage.atomic_write import write_atomically
from common.storage.state_directory import create_state_directory
from server.pki.certificate_authority import CertificateAuthority
from server.store.soc import SocStore

BROKER_DIRECTORY = "broker"
CONFIG_FILE = "mosquitto.conf"
CERTIFICATE_FILE = "broker.pem"

_CONFIG_TEMPLATE = """\
# Written once, by `ids-server init`. You may edit it.
user {user}
pid_file {directory}/mosquitto.pid
log_dest stderr
max_packet_size {max_packet}
set_tcp_nodelay true

# The SOC receives from all gateways at once. Beyond these limits, messages are dropped and their senders retry.
max_queued_messages 100000
max_queued_bytes 500000000

allow_anonymous false
acl_file {directory}/acl

listener {port}
tls_version tlsv1.3
cafile {directory}/authority.pem
crlfile {directory}/revoked.pem
certfile {directory}/broker.pem
keyfile {directory}/broker.pem
require_certificate true
use_identity_as_username true
use_username_as_clientid true
"""

_BASE_ACL = """\
# Written again by `ids-server revoke` and `enroll`. Edits are lost.
pattern read fedids/fleet/+
pattern read fedids/to/%u/+
pattern write fedids/from/%u/heartbeat
pattern write fedids/from/%u/receipt
pattern write fedids/from/%u/summaries
pattern write fedids/from/%u/update

user soc
topic readwrite fedids/#
"""


def write_config(state_directory: Path, broker: BrokerAddress, authority: CertificateAuthority) -> Path:
    """Write mosquitto.conf and the CA certificate, and return the path of the former."""
    directory = state_directory.resolve() / BROKER_DIRECTORY
    create_state_directory(directory)
    user = "mosquitto"  # the account that Mosquitto switches to if root starts it
    with suppress(KeyError):  # the owner's uid has no name, as in some containers
        user = directory.owner()
    config = _CONFIG_TEMPLATE.format(directory=directory, user=user, port=broker.port, max_packet=MAX_PACKET_BYTES)
    write_atomically(directory / CONFIG_FILE, config.encode())
    write_atomically(directory / "authority.pem", authority.certificate_pem.encode())
    return directory / CONFIG_FILE


def write_certificate(state_directory: Path, broker: BrokerAddress, authority: CertificateAuthority) -> None:
    """Issue a new key and certificate for the broker. They share a file, so that both are replaced atomically."""
    key = Ed25519PrivateKey.generate()
    certificate = authority.issue_broker_certificate(broker.host, key.public_key())
    pem = encode_private_key_pem(key) + certificate.pem.encode()
    write_atomically(state_directory / BROKER_DIRECTORY / CERTIFICATE_FILE, pem)


def write_access_control(store: SocStore, authority: CertificateAuthority) -> None:
    """Write the revocation list, which blocks new connections, and the ACL, which also blocks established ones."""
    directory = store.state_directory / BROKER_DIRECTORY
    revoked_names = [gateway.name for gateway in store.list_gateways() if gateway.is_revoked]
    deny_rules = "".join(f"\nuser {name}\ntopic deny #\n" for name in revoked_names)
    write_atomically(directory / "acl", (_BASE_ACL + deny_rules).encode())
    write_atomically(directory / "revoked.pem", authority.build_revocation_list(store.list_revoked_serials()))


def reload_config(state_directory: Path) -> bool:
    """Send SIGHUP to Mosquitto, which reloads its files. Return False if none is running with this configuration."""
    directory = state_directory / BROKER_DIRECTORY
    try:
        pid = int((directory / "mosquitto.pid").read_text())
        arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        config_path = Path(f"/proc/{pid}/cwd", arguments[arguments.index("-c") + 1])
        if not config_path.samefile(directory / CONFIG_FILE):  # the pid file is stale, and the pid was reused
            return False
        os.kill(pid, signal.SIGHUP)
    except (OSError, ValueError, IndexError):
        return False
    return True
