"""The fleet's certificate authority. A member's certificate is for the Ed25519 key that also signs its messages."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from common.errors import InvalidDataError
from common.messaging.tls import encode_private_key_pem
from common.storage.file_format import FileFormat
from common.storage.key_file import read_key_file, write_key_file
from server.store.gateways import CertificateRecord

CA_FILE = "authority.pem"
CA_FILE_FORMAT = FileFormat[bytes]()
CERTIFICATE_LIFETIME = timedelta(days=730)
CA_LIFETIME = timedelta(days=30 * 365)
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class CertificateAuthority:
    def __init__(self, state_directory: Path) -> None:
        pem = read_key_file(state_directory / CA_FILE, CA_FILE_FORMAT)
        try:
            private_key, self._certificate = load_pem_private_key(pem, None), x509.load_pem_x509_certificate(pem)
        except ValueError:
            raise InvalidDataError(f"{state_directory / CA_FILE}: corrupt; restore it from a backup") from None
        assert isinstance(private_key, Ed25519PrivateKey)
        self._private_key = private_key
        self.certificate_pem = self._certificate.public_bytes(Encoding.PEM).decode()

    @classmethod
    def create(cls, state_directory: Path) -> Self:
        """Generate a key and a self-signed certificate, and write them to CA_FILE."""
        private_key, name = Ed25519PrivateKey.generate(), _build_name("fedids authority")
        builder = _create_certificate_builder(name, name, private_key.public_key(), CA_LIFETIME, is_ca=True)
        pem = encode_private_key_pem(private_key) + builder.sign(private_key, None).public_bytes(Encoding.PEM)
        write_key_file(state_directory / CA_FILE, CA_FILE_FORMAT, pem)
        return cls(state_directory)

    def issue_client_certificate(self, name: str, public_key: str) -> CertificateRecord:
        """The certificate is for client authentication only, so its holder cannot impersonate the broker."""
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        return self._issue_certificate(name, key, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))

    def issue_broker_certificate(self, host: str, key: Ed25519PublicKey) -> CertificateRecord:
        """`host` is an IP address or a DNS name."""
        try:
            alternative_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            alternative_name = x509.DNSName(host)
        key_usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue_certificate("fedids broker", key, key_usage, x509.SubjectAlternativeName([alternative_name]))

    def build_revocation_list(self, serials: list[str]) -> bytes:
        """Return a PEM CRL of the hexadecimal `serials`."""
        # OpenSSL prefers the later of two CRLs and rejects one from the future, so the issue time is derived from the
        # number of entries, not from the clock.
        issued_at = _UNIX_EPOCH + timedelta(seconds=len(serials))
        entries = [x509.RevokedCertificateBuilder(int(serial, 16), issued_at, []).build() for serial in serials]
        return (
            x509.CertificateRevocationListBuilder(revoked_certificates=entries)
            .issuer_name(self._certificate.subject)
            .last_update(issued_at)
            .next_update(self._certificate.not_valid_after_utc)
            .sign(self._private_key, None)
            .public_bytes(Encoding.PEM)
        )

    def _issue_certificate(
        self, name: str, public_key: Ed25519PublicKey, *extensions: x509.ExtensionType
    ) -> CertificateRecord:
        subject, issuer = _build_name(name), self._certificate.subject
        builder = _create_certificate_builder(subject, issuer, public_key, CERTIFICATE_LIFETIME, is_ca=False)
        authority_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._private_key.public_key())
        for extension in (*extensions, authority_key_id):
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(self._private_key, None)
        return CertificateRecord(
            serial=f"{certificate.serial_number:x}",
            name=name,
            expires_at=int(certificate.not_valid_after_utc.timestamp()),
            pem=certificate.public_bytes(Encoding.PEM).decode(),
        )


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _create_certificate_builder(
    subject: x509.Name, issuer: x509.Name, public_key: Ed25519PublicKey, lifetime: timedelta, is_ca: bool
) -> x509.CertificateBuilder:
    key_usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(_UNIX_EPOCH)  # a gateway's clock may be far behind at boot
        .not_valid_after(datetime.now(UTC) + lifetime)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )
