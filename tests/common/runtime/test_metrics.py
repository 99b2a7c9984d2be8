import socket

import pytest

from agent.config import load_config
from common.errors import ConfigError
from common.runtime.metrics import parse_listen_address, serve_metrics


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ("127.0.0.1", 9471)),
        ("metrics: off", None),
        ("metrics: 9000", ("127.0.0.1", 9000)),
        ("metrics: 192.0.2.1:9000", ("192.0.2.1", 9000)),
        ("metrics: '[::1]:9000'", ("::1", 9000)),
    ],
)
def test_listen_address_accepts_documented_forms(tmp_path, line, expected):
    (tmp_path / "agent.yaml").write_text(line)
    assert parse_listen_address(load_config(tmp_path / "agent.yaml").metrics) == expected


@pytest.mark.parametrize("address", ["localhost", "70000", "http://localhost:9000"])
def test_listen_address_rejects_invalid_value(address):
    with pytest.raises(ConfigError, match="must be a port, HOST:PORT or off"):
        parse_listen_address(address)


def test_serve_metrics_logs_port_in_use_without_raising(caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve_metrics(str(listener.getsockname()[1]), list)
    assert "Address already in use" in caplog.text
