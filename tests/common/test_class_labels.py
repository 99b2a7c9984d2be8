import pytest

from common.class_labels import normalize_label, sanitize_label


@pytest.mark.parametrize("dash", [b"\x96", b"\xef\xbf\xbd", "ï¿½".encode(), "–".encode(), b"-", b"?"])
def test_corrupt_dash_variants_give_one_label(dash):
    label = (b"Web Attack %s Brute Force" % dash).decode(errors="replace")
    assert (sanitize_label(label), normalize_label(label)) == ("Web Attack - Brute Force", "webattack")


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("Port Scan", "portscan"),
        ("DoS Hulk - Attempted", None),
        ("NeedManualLabel", None),
        ("", None),
        ("DNS-Tunnel", "dns-tunnel"),
        ("Modbus  Scan", "modbus_scan"),
        ("dos_bacnet", "dos_bacnet"),
    ],
)
def test_normalize_label_maps_known_labels_and_slugifies_others(label, name):
    assert normalize_label(label) == name
