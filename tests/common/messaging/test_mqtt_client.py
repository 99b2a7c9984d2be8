"""The MQTT client against real brokers, over stall_event, throttled and displaced connections."""

import logging
import select
import shutil
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.messages import ModelRelease
from common.messaging.mqtt_client import ConnectionState, ConnectionStatus, MqttClient
from common.runtime.polling import wait_until
from common.runtime.process_group import ProcessGroup
from server.broker.embedded import LOOPBACK_HOST, find_free_port, run_embedded_broker
from server.operations import enrollment
from server.store.soc import SocStore
from tests.support.requirements import skip_unless


def poll_until(condition, *clients):
    """Poll `clients` until `condition` is true of the list of messages that they have received, and return it."""
    messages = []

    def poll_clients():
        for client in clients:
            client.poll(0, lambda: None, lambda _, message: messages.append(message))
        return condition(messages)

    wait_until(poll_clients)
    return messages


def wait_for_connection(*clients):
    poll_until(lambda _: all(client.connection_status.is_connected for client in clients), *clients)


@pytest.fixture
def mosquitto(tmp_path):
    """Start Mosquitto, and yield the identities of the SOC and of gateway a."""
    skip_unless(shutil.which("mosquitto"), "needs mosquitto")
    config = enrollment.initialize_soc(tmp_path / "soc", LOOPBACK_HOST, find_free_port())
    with SocStore(tmp_path / "soc") as store, ProcessGroup(tmp_path) as processes:
        enrollment.register_gateway(store, "a", tmp_path / "a.bundle", replace=False)
        processes.start_service("broker", f"mosquitto -c {config}")
        processes.wait_until(lambda: "running" in processes.read_log("broker"), "the broker")
        yield store.identity, Identity.read(tmp_path / "a.bundle")


@contextmanager
def throttle_connection(identity, stall_event):
    """Yield `identity` behind a relay that passes 20 kB/s for one connection, and nothing once `stall_event` is set."""

    def relay_bytes():
        with suppress(OSError), listener.accept()[0] as client, socket.create_connection(broker_address) as broker:
            while not stop_event.wait(0.05):
                for source in [] if stall_event.is_set() else select.select([client, broker], [], [], 0)[0]:
                    (broker if source is client else client).sendall(source.recv(1000))

    stop_event, broker_address = threading.Event(), (LOOPBACK_HOST, identity.broker.port)
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        threading.Thread(target=relay_bytes, daemon=True).start()
        try:
            yield identity.model_copy(
                update={"broker": BrokerAddress(host=LOOPBACK_HOST, port=listener.getsockname()[1])}
            )
        finally:
            stop_event.set()


def test_keepalive_timeout_is_not_reported_as_certificate_error(mosquitto, monkeypatch, caplog):
    monkeypatch.setattr("common.messaging.mqtt_client.KEEPALIVE_SECONDS", 1)
    monkeypatch.setattr("common.messaging.mqtt_client.RECONNECT_DELAY_RANGE_SECONDS", (60, 60))
    caplog.set_level(logging.INFO)
    with (
        throttle_connection(mosquitto[1], stall_event := threading.Event()) as identity,
        MqttClient(identity) as client,
    ):
        wait_for_connection(client)
        stall_event.set()
        poll_until(lambda _: client.connection_status.state is ConnectionState.DISCONNECTED, client)
    assert "keepalive timeout" in client.connection_error
    assert "certificate" not in caplog.text


def test_client_receives_message_slower_than_keepalive_period(mosquitto, monkeypatch):
    release = ModelRelease(version=1, body=bytes(100_000))
    with MqttClient(mosquitto[0]) as soc:
        wait_for_connection(soc)
        soc.send(release)
    monkeypatch.setattr("common.messaging.mqtt_client.KEEPALIVE_SECONDS", 2)
    with throttle_connection(mosquitto[1], threading.Event()) as identity, MqttClient(identity) as client:
        received = poll_until(bool, client)
    assert received == [release]


@pytest.mark.parametrize("has_duplicate", [False, True])
def test_clients_with_same_identity_back_off(mosquitto, monkeypatch, has_duplicate):
    monkeypatch.setattr("common.messaging.mqtt_client.MAX_BACKOFF_SECONDS", 7)
    clients = MqttClient(mosquitto[1]), MqttClient(mosquitto[1])
    for client in clients:
        client.has_duplicate = has_duplicate
    with clients[0], clients[1]:
        poll_until(lambda _: any("another process" in (client.connection_error or "") for client in clients), *clients)
        assert (
            f"reconnecting in {7 if has_duplicate else 4} s"
            in f"{clients[0].connection_error} {clients[1].connection_error}"
        )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_client_restarts_dead_network_thread(caplog):
    caplog.set_level(logging.INFO)
    identity = Identity.generate_for_soc(BrokerAddress(host=LOOPBACK_HOST, port=find_free_port()))
    with (
        run_embedded_broker(identity.broker.port, lambda *_: True),
        MqttClient(identity) as soc,
        MqttClient(identity.generate_for_gateway("a")) as gateway,
    ):
        wait_for_connection(soc, gateway)
        gateway._client.on_message = lambda *_: 1 / 0
        soc.send(ModelRelease(version=1))
        received = poll_until(bool, gateway)
    assert received == [ModelRelease(version=1)]
    assert "network thread died" in caplog.text


def test_connection_status_follows_the_broker():
    identity = Identity.generate_for_soc(BrokerAddress(host=LOOPBACK_HOST, port=find_free_port()))
    client = MqttClient(identity)
    assert client.connection_status == ConnectionStatus(ConnectionState.STARTING, None)
    assert client.connection_error == "not connected yet"
    with client:
        wait_until(lambda: client.connection_status.state is ConnectionState.DISCONNECTED)
        assert "cannot reach the broker" in client.connection_status.error
        assert not client.send(ModelRelease(version=1))
        with run_embedded_broker(identity.broker.port, lambda *_: True):
            wait_for_connection(client)
            assert client.connection_status == ConnectionStatus(ConnectionState.CONNECTED, None)
            assert client.connection_error is None
