import os
import signal
import ssl
import threading
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from common.errors import ConfigError
from server.console import supervisor
from server.console.supervisor import ListenConfig, run_console
from server.store.accounts import CredentialType
from tests.support.http_client import HttpClient


def test_non_loopback_host_requires_tls():
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "soc.example.test"):
        with pytest.raises(ConfigError, match="needs TLS"):
            ListenConfig(host).create_tls_context()


def test_console_serves_tls_and_sessions_survive_restart(soc, tmp_path):
    key, name, now = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=soc"), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    listen_config = ListenConfig(port=0, certificate_path=tmp_path / "cert", key_path=tmp_path / "key")
    listen_config.certificate_path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    listen_config.key_path.write_text("not a key")
    with pytest.raises(ConfigError, match="not a PEM certificate with its own key"):
        listen_config.create_tls_context()
    listen_config.key_path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    with run_console(soc.state_directory, listen_config) as url:
        client = HttpClient(
            url, ssl.create_default_context(cafile=listen_config.certificate_path), Host="soc.example.test"
        )
        assert (
            "Secure"
            in client.get(f"/login?link={soc.accounts.issue_credential(CredentialType.LOGIN_TOKEN, 'admin')}").headers[
                "set-cookie"
            ]
        )
        (supervisor_thread,) = [thread for thread in threading.enumerate() if thread.name == "console"]
        console_pid = int(Path(f"/proc/self/task/{supervisor_thread.native_id}/children").read_text())
        os.kill(console_pid, signal.SIGKILL)
        assert client.get("/").status == 200


def test_port_in_use_is_an_error_only_if_explicit(monkeypatch):
    with ListenConfig(port=0).create_listener() as listener:
        monkeypatch.setattr(supervisor, "DEFAULT_CONSOLE_PORT", port := listener.getsockname()[1])
        with ListenConfig().create_listener() as fallback_listener:
            assert fallback_listener.getsockname()[1] != port
        with pytest.raises(ConfigError, match="already in use"):
            ListenConfig(port=port).create_listener()
