"""The short form of `make bench-fleet`: Mosquitto, the SOC and two gateways, each host in a network namespace."""

import dataclasses
import ipaddress
import json
import os
import queue
import shutil
import signal
import socket
import ssl
from collections import Counter
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import pytest
import safetensors.numpy
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.fleet.deployment import BROKER_ADDRESS, BROKER_HOST, SOC_HOST, deploy_fleet
from benchmarks.fleet.faults import Fault, FaultInjector
from common.errors import ConfigError, ConflictError
from common.messaging import tls
from common.messaging.credentials import Identity
from common.messaging.mqtt_client import MqttClient, disconnect_client
from common.model.artifact import Model
from server.operations import enrollment
from server.operations.model_registry import publish_model
from tests.support.requirements import skip_unless

HEADER_FIELDS = {
    "heartbeat": "beat version job cost epsilon delta epsilon_spent trains drops queued disk_full certificate_expires "
    "leaving instance receiving_packets link_up packet_rate",
    "update": "job round",
    "summaries": "batch summaries",
}
INCIDENT_REPORT_FIELDS = (
    "id state kind addresses sources targets port protocol first_seen last_seen flows packets confidence evidence "
    "model example"
)


@pytest.fixture(scope="module")
def injector(tmp_path_factory):
    skip_unless(os.geteuid() == 0 and shutil.which("mosquitto"), "needs root and mosquitto")
    with deploy_fleet(tmp_path_factory.mktemp("deployment"), isolate_hosts=True) as deployment:
        injector = FaultInjector(deployment, seed=1, round_count=5)
        injector.inject_faults(
            [
                Fault.KILL_TRAINER,
                Fault.FULL_DISK,
                Fault.KILL_AGENT,
                Fault.CLOCK_JUMP,
                Fault.KILL_BROKER,
                Fault.PARTITION,
                Fault.KILL_SOC,
            ]
        )
        injector.wait_for_recovery()
        yield injector


@pytest.fixture
def deployment(injector):
    return injector.deployment


@contextmanager
def expect_broker_reload(deployment):
    """Mosquitto handles SIGHUP asynchronously. It logs the reload, and serves no client until that is complete."""
    reload_count = deployment.processes.read_log(BROKER_HOST).count("Reloading config")
    yield
    deployment.processes.wait_until(
        lambda: deployment.processes.read_log(BROKER_HOST).count("Reloading config") > reload_count, "the reload"
    )


def enroll_gateway(deployment, name):
    with (
        deployment.open_store() as store,
        expect_broker_reload(deployment) if store.get_gateway(name) else nullcontext(),
    ):
        enrollment.register_gateway(store, name, deployment.directory / f"{name}.bundle", replace=True)
    return Identity.read(deployment.directory / f"{name}.bundle")


@contextmanager
def connect_raw_client(deployment, identity, *topic_filters):
    """Yield a paho client, and a function that returns the topics and payloads that it has received."""
    client, messages, subscription_acks = Client(CallbackAPIVersion.VERSION2), [], queue.Queue()
    client.tls_set_context(tls.create_client_context(identity))
    client.connect_timeout = 60
    client.on_message = lambda _, __, message: messages.append((message.topic, message.payload))
    client.on_subscribe = lambda *_: subscription_acks.put(True)

    def subscribe(*new_filters):
        client.subscribe([(topic_filter, 1) for topic_filter in new_filters])
        subscription_acks.get(timeout=60)

    def read_messages():
        subscribe("unused")  # the SUBACK follows all earlier messages
        return [*messages]

    with deployment.networks[SOC_HOST].enter_namespace():
        client.connect(BROKER_ADDRESS, 8883)
        client.loop_start()
    try:
        subscribe(*topic_filters)
        yield client, read_messages
    finally:
        disconnect_client(client)


def wait_for_connection_result(deployment, identity, expected_error):
    """Wait until a connection as `identity` fails with `expected_error`, or succeeds if that is None."""
    with deployment.networks[SOC_HOST].enter_namespace(), MqttClient(identity) as client:
        deployment.processes.wait_until(
            lambda: (
                expected_error in (client.connection_error or "") if expected_error else client.connection_error is None
            ),
            expected_error or "a connection",
        )


def test_fleet_invariants_hold_after_faults(injector):
    assert not +Counter(injector.outcome.violations)
    assert injector.outcome.incident_count >= 4
    assert injector.outcome.update_count >= 3


def test_gateway_sends_only_documented_fields_and_no_addresses(injector, deployment):
    with deployment.open_store() as store:
        payloads = [
            record.payload
            for record in injector.recorder.decode_messages(store.get_public_key)
            if record.sender != "soc"
        ]
    message_types, summaries = set(), []
    for payload in payloads:
        header_end = 69 + int.from_bytes(payload[65:69])
        header, body = json.loads(payload[69:header_end]), payload[header_end:]
        message_types.add(message_type := header.pop("kind"))
        summaries += header.get("summaries", [])
        assert set(header) == set(HEADER_FIELDS[message_type].split())
        arrays = set(safetensors.numpy.load(body)) if body else set()
        assert arrays == (
            {"format", "round", "step", "rows", "sketch", "class_rows", "votes"} if message_type == "update" else set()
        )
    assert message_types == set(HEADER_FIELDS)
    assert {frozenset(summary) for summary in summaries} == {frozenset(INCIDENT_REPORT_FIELDS.split())}
    logged = [incident for name in deployment.gateways for incident in deployment.read_logged_incidents(name)]
    assert not [
        host
        for incident in logged
        for host in incident["sources"] + incident["targets"]
        if host.encode() in b"".join(payloads)
    ]
    targets = {ipaddress.ip_address(host) for summary in summaries for host in summary["targets"]}
    assert len(targets) == 2  # all scans have the same target, and each gateway has its own pseudonym for it
    assert all(target in ipaddress.ip_network("100::/64") for target in targets)


def test_broker_acl_isolates_gateway_topics(injector, deployment):
    def get_recorded_topics():
        return {topic for topic, payload in [*injector.recorder.raw_messages] if payload == b"from two"}

    with (
        connect_raw_client(deployment, enroll_gateway(deployment, "one"), "#") as (_, read_messages),
        connect_raw_client(deployment, enroll_gateway(deployment, "two"), "#") as (two, _),
    ):

        def publish_and_get_recorded_topics():
            for topic in "fleet/job", "to/one/receipt", "from/one/update", "from/two/update":
                two.publish(f"fedids/{topic}", b"from two", qos=1).wait_for_publish(60)
            return get_recorded_topics()

        deployment.processes.wait_until(publish_and_get_recorded_topics, "the message")
        assert get_recorded_topics() == {"fedids/from/two/update"}
        deployment.processes.wait_until(lambda: len(dict(read_messages())) >= 2, "the retained messages")
        assert set(dict(read_messages())) == {"fedids/fleet/model", "fedids/fleet/job"}
        assert b"from two" not in {payload for _, payload in read_messages()}


def test_tls_rejects_foreign_anonymous_and_mismatched_peers(deployment, tmp_path):
    enrolled = enroll_gateway(deployment, "one")
    enrollment.initialize_soc(tmp_path, BROKER_ADDRESS, 8883)
    foreign = Identity.read(tmp_path / "identity.json")
    wait_for_connection_result(deployment, enrolled, None)
    wait_for_connection_result(
        deployment, foreign.model_copy(update={"ca_certificate": enrolled.ca_certificate}), "closed the connection"
    )
    wait_for_connection_result(
        deployment, enrolled.model_copy(update={"ca_certificate": foreign.ca_certificate}), "certificate"
    )
    other_name = enrolled.broker.model_copy(update={"host": "127.0.0.1"})
    wait_for_connection_result(deployment, enrolled.model_copy(update={"broker": other_name}), "mismatch")
    anonymous_context = ssl.create_default_context(cadata=enrolled.ca_certificate)
    with (
        deployment.networks[SOC_HOST].enter_namespace(),
        socket.create_connection((BROKER_ADDRESS, 8883), 60) as tcp_socket,
    ):
        tls_socket = anonymous_context.wrap_socket(tcp_socket, server_hostname=BROKER_ADDRESS)
    with tls_socket, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        tls_socket.recv(1)


def test_revocation_stops_open_connection_and_rollback_reaches_offline_gateway(deployment):
    revoked, run_command = enroll_gateway(deployment, "gone"), deployment.processes.run_command
    with (
        deployment.open_store() as store,
        connect_raw_client(deployment, revoked, "fedids/fleet/model") as (_, read_messages),
    ):
        deployment.processes.wait_until(read_messages, "the model")
        with expect_broker_reload(deployment):
            assert run_command(f"ids-server revoke gone --state-dir {SOC_HOST}") == "Revoked gone.\n"
        assert store.get_public_key("gone") is None
        wait_for_connection_result(deployment, revoked, "closed the connection")
        before = read_messages()
        previous_version = store.list_model_versions()[-1]
        publish_model(
            store,
            dataclasses.replace(Model.load(), aggregate_detector={}),
            "a model without an aggregate detector",
            "test",
        )
        deployment.processes.wait_until(deployment.is_model_converged, "the published model")
        assert read_messages() == before
    wait_for_connection_result(deployment, enroll_gateway(deployment, "gone"), None)
    wait_for_connection_result(deployment, revoked, "closed the connection")

    deployment.processes.stop_service("south", signal.SIGTERM)
    assert run_command(f"ids-server rollback --state-dir {SOC_HOST}").startswith(
        f"Version {previous_version.version} is the fleet's model again"
    )
    deployment.start_service("south")
    deployment.processes.wait_until(deployment.is_model_converged, "the rollback")
    assert {deployment.read_status(name)["model"] for name in deployment.gateways} == {previous_version.id}
    assert (
        json.loads(run_command(f"ids-server models --state-dir {SOC_HOST} --json"))[-1]["restores"]
        == previous_version.version
    )


def test_status_warns_of_certificate_expiry_and_renewal_reaches_running_gateways(deployment, monkeypatch):
    def read_certificates():
        return {
            Identity.read(deployment.directory / name / "identity.json").certificate
            for name in (SOC_HOST, *deployment.gateways)
        }

    monkeypatch.setattr("server.pki.certificate_authority.CERTIFICATE_LIFETIME", timedelta(days=10))
    enroll_gateway(deployment, "old")
    deployment.processes.run_command("ids-agent enroll old.bundle --state-dir old")
    assert "certificate expires in 10 days" in deployment.processes.run_command("ids-agent status --state-dir old")
    assert "of old expires in 10 days" in deployment.processes.run_command(f"ids-server status --state-dir {SOC_HOST}")
    before = read_certificates()
    assert "Mosquitto" not in deployment.processes.run_command(f"ids-server renew --state-dir {SOC_HOST}")
    # The gateways' next heartbeat is then sent on reconnection.
    deployment.processes.stop_service(BROKER_HOST, signal.SIGTERM)
    deployment.processes.wait_until(
        lambda: "reach the broker" in deployment.processes.run_command(f"ids-server status --state-dir {SOC_HOST}"),
        "the connection error",
    )
    deployment.start_service(BROKER_HOST)
    deployment.processes.wait_until(lambda: not read_certificates() & before, "the new certificates")
    deployment.processes.stop_service("south", signal.SIGTERM)
    wait_for_connection_result(deployment, Identity.read(deployment.directory / "south/identity.json"), None)


def test_init_rejects_existing_soc_and_invalid_host(deployment, tmp_path):
    with pytest.raises(ConflictError, match="holds a SOC already"):
        enrollment.initialize_soc(deployment.directory / SOC_HOST, BROKER_ADDRESS, 8883)
    for host in "0.0.0.0", "soc:8883", "a\nlistener 1883":
        with pytest.raises(ConfigError, match="--host must be"):
            enrollment.initialize_soc(tmp_path, host, 8883)
