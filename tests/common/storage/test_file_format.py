import pytest

from agent.fleet.enrollment import HMAC_KEY_FORMAT, load_or_create_hmac_key
from agent.store.status_file import STATUS_FORMAT, ServiceStatus
from common.detection.aggregate import classifier
from common.errors import InvalidDataError, UnsupportedVersionError
from common.federation import payloads
from common.messaging import credentials
from common.model import artifact
from common.storage.file_format import FileFormat
from server.pki.certificate_authority import CertificateAuthority


@pytest.mark.parametrize(
    ("name", "create_file", "read_file"),
    [
        ("secret", load_or_create_hmac_key, load_or_create_hmac_key),
        ("authority.pem", CertificateAuthority.create, CertificateAuthority),
        ("health.json", ServiceStatus(source="lo", epsilon_limit=1, delta=1e-5).write, ServiceStatus.read),
    ],
)
def test_reader_rejects_newer_format_version(tmp_path, name, create_file, read_file):
    create_file(tmp_path)
    assert read_file(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"1", b"2", 1))
    with pytest.raises(UnsupportedVersionError, match=f"{name}: format 2 is newer"):
        read_file(tmp_path)


def test_file_format_upgrades_from_each_earlier_version():
    file_format = FileFormat(lambda text: text + "2", lambda text: text + "3")
    assert [file_format.upgrade_content("file", version, "") for version in (1, 2, 3)] == ["23", "3", ""]
    with pytest.raises(UnsupportedVersionError, match="file: format 4 is newer than this program's 3"):
        file_format.upgrade_content("file", 4, "")
    for version in 0, "1", None, True:
        with pytest.raises(InvalidDataError, match="corrupt"):
            file_format.upgrade_content("file", version, "")


def test_every_reader_upgrades_previous_format_version(tmp_path, monkeypatch):
    default_model = artifact.Model.load()
    hmac_key = load_or_create_hmac_key(tmp_path)
    payload = payloads.pack_arrays({"size": 7})
    ServiceStatus(source="lo", epsilon_limit=1, delta=1e-5).write(tmp_path)
    credentials.Identity.generate_for_soc(credentials.BrokerAddress(host="localhost", port=1)).write(
        tmp_path / "identity.json"
    )
    formats = (
        artifact.MODEL_FORMAT,
        classifier.CLASSIFIER_FORMAT,
        HMAC_KEY_FORMAT,
        STATUS_FORMAT,
        credentials.IDENTITY_FORMAT,
        payloads.PAYLOAD_FORMAT,
    )
    upgraded = []
    for file_format in formats:

        def upgrade(content, file_format=file_format):
            upgraded.append(file_format)
            return content

        monkeypatch.setattr(file_format, "upgrades", (*file_format.upgrades, upgrade))
    assert artifact.Model.load().id == default_model.id
    assert (
        classifier.deserialize_classifier(default_model.aggregate_detector, default_model.classes).threshold
        == default_model.aggregate_detector["threshold"]
    )
    assert load_or_create_hmac_key(tmp_path) == hmac_key
    assert ServiceStatus.read(tmp_path).source == "lo"
    assert credentials.Identity.read(tmp_path / "identity.json").broker.port == 1
    assert payloads.unpack_arrays(payload, "update")["size"] == 7
    assert tuple(upgraded) == formats
