"""The SOC's resource usage with many gateways, which are simulated in one process.

Each has its own certificate, connection and signing key. Messages are prepared before a measurement starts.
"""

import resource
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.fleet.deployment import SOC_HOST, Deployment
from benchmarks.processes import get_cpu_seconds
from common.errors import OperationFailedError
from common.events.incident_report import IncidentReport
from common.federation.job_config import JobConfig
from common.federation.payloads import TrainInstruction
from common.learning.adapter import Adapter
from common.learning.client_update import train_round
from common.messaging import tls, topics
from common.messaging.credentials import Identity
from common.messaging.envelope import encode_signed_message
from common.messaging.messages import MAX_INCIDENT_BATCH_SIZE, Heartbeat, IncidentBatch, TrainResponse
from common.model.artifact import Model
from common.privacy.gaussian_mechanism import SecureRandom
from common.runtime.polling import wait_until
from server.broker.embedded import LOOPBACK_HOST
from server.console.defaults import DEFAULT_CONSOLE_PORT
from server.operations.enrollment import register_gateway
from server.operations.jobs import submit_job
from server.store.cursors import CursorKey
from server.store.incidents import IncidentStore

TIMEOUT_SECONDS = 600
TRAINING_ROW_COUNT = 500  # for each gateway


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float  # of the SOC and its console
    peak_memory_mb: float  # since the SOC started


class ScaleResult(NamedTuple):
    round_usage: ResourceUsage
    rollout_seconds: float
    ingestion_usage: ResourceUsage


def read_peak_memory_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class SimulatedGateways:
    def __init__(self, deployment: Deployment, gateway_count: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._deployment, self._selector = deployment, selectors.DefaultSelector()
        self._message_counts: Counter[str] = Counter()  # by the last topic level
        self._clients: list[tuple[Identity, Client]] = []
        deployment.start_all()
        with deployment.open_store() as store, deployment.networks[SOC_HOST].enter_namespace():
            for index in range(gateway_count):
                register_gateway(store, f"gateway-{index}", deployment.directory / f"{index}.bundle", replace=False)
                self._connect(Identity.read(deployment.directory / f"{index}.bundle"))
            with socket.create_connection((LOOPBACK_HOST, DEFAULT_CONSOLE_PORT), TIMEOUT_SECONDS) as console:
                console.sendall(b"GET /login HTTP/1.0\r\n\r\n")
                console.recv(1)  # excludes the console's startup from the measurements
        self._run_network_loop(
            lambda: self._message_counts["model"] >= gateway_count and self._message_counts["job"] >= gateway_count
        )

    def close(self) -> None:
        for _, client in self._clients:
            client.disconnect()

    def _connect(self, identity: Identity) -> None:
        client = Client(CallbackAPIVersion.VERSION2, client_id=identity.name)
        client.tls_set_context(tls.create_client_context(identity))

        def subscribe_to_topics(*_: object) -> None:
            client.subscribe([(topic_filter, 1) for topic_filter in topics.get_subscription_filters(identity.name)])

        client.on_connect = subscribe_to_topics
        client.on_message = self._count_message
        client.connect(identity.broker.host, identity.broker.port, keepalive=3600)
        self._selector.register(cast(socket.socket, client.socket()), selectors.EVENT_READ, client)
        self._clients.append((identity, client))

    def _count_message(self, _: Client, __: None, message: MQTTMessage) -> None:
        self._message_counts[message.topic.rpartition("/")[2]] += 1

    def _run_network_loop(self, is_done: Callable[[], object], interval_seconds: float = 0) -> None:
        """Replace paho's loop, whose select() cannot handle a thousand sockets."""

        def poll_sockets() -> object:
            for key, _ in self._selector.select(0.05):
                client = key.data
                client.loop_read()
                while client.socket() and client.socket().pending():  # decrypted bytes do not wake the selector
                    client.loop_read()
                if is_done():
                    return True
            for _, client in self._clients:
                if client.want_write():
                    client.loop_write()
            return is_done()

        try:
            if not is_done():
                wait_until(poll_sockets, "the SOC", TIMEOUT_SECONDS, interval_seconds)
        except OperationFailedError as error:
            raise OperationFailedError(f"{error}; messages received: {dict(self._message_counts)}") from None

    def _measure_publishing(
        self, messages_by_client: list[list[tuple[str, bytes]]], is_done: Callable[[], object]
    ) -> ResourceUsage:
        pids = [self._deployment.processes.services[SOC_HOST].pid, *self._deployment.get_child_pids(SOC_HOST)]
        started_at, cpu_seconds_before = time.monotonic(), sum(map(get_cpu_seconds, pids))
        for (_, client), messages in zip(self._clients, messages_by_client, strict=True):
            for topic, payload in messages:
                client.publish(topic, payload, qos=1)
        self._run_network_loop(is_done)
        return ResourceUsage(
            time.monotonic() - started_at,
            sum(map(get_cpu_seconds, pids)) - cpu_seconds_before,
            sum(map(read_peak_memory_mb, pids)),
        )

    def measure_round(self) -> tuple[ResourceUsage, float]:
        """Return the usage from the first update until one gateway has the new model, and the seconds until all do."""
        job = JobConfig(rounds=1, quorum=1, round_timeout_seconds=TIMEOUT_SECONDS)
        model, gateway_count = Model.load(), len(self._clients)
        adapter, rng = Adapter.from_model(model, job), np.random.default_rng(0)
        instruction = TrainInstruction(1, np.zeros(adapter.parameter_count, np.float32), job.initial_clipping_norm)
        responses = []
        for identity, _ in self._clients:
            indices = rng.choice(len(model.public_rows), TRAINING_ROW_COUNT)
            examples = adapter.encode_rows(model.public_rows[indices], model.public_labels[indices])
            update, _ = train_round(adapter, job, instruction, examples, None, SecureRandom())
            responses.append([encode_signed_message(identity, TrainResponse(job=1, round=1, body=update.to_bytes()))])
        heartbeats = [
            [encode_signed_message(identity, Heartbeat(sequence=1, version=1, epsilon=1, delta=1e-5))]
            for identity, _ in self._clients
        ]
        with self._deployment.open_store() as store:
            last_name = self._clients[-1][0].name
            self._measure_publishing(
                heartbeats, lambda: (gateway := store.get_gateway(last_name)) and gateway.is_online
            )
            self._run_network_loop(
                lambda: all(gateway.is_online for gateway in store.list_gateways()), interval_seconds=0.2
            )
            submit_job(store, job, "bench")
            self._run_network_loop(lambda: self._message_counts["job"] >= 2 * gateway_count)
            started_at = time.monotonic()
            usage = self._measure_publishing(
                responses,
                lambda: (
                    self._message_counts["model"] > gateway_count or self._message_counts["job"] > 2 * gateway_count
                ),
            )
            if store.get_job(1).state != "done" or len(store.list_rounds(1)[0].gateway_names) != gateway_count:
                raise OperationFailedError(
                    f"the round of {gateway_count} gateways released no model: {store.get_job(1).outcome}"
                )
        self._run_network_loop(
            lambda: (
                self._message_counts["model"] == 2 * gateway_count and self._message_counts["receipt"] == gateway_count
            )
        )
        return usage, time.monotonic() - started_at

    def measure_ingestion(self, incident_count: int) -> ResourceUsage:
        """Return the usage from the first report until all are acknowledged and written to the SOC's EVE log."""
        batches: list[list[tuple[str, bytes]]] = [[] for _ in self._clients]
        for batch_id in range(incident_count // MAX_INCIDENT_BATCH_SIZE):
            indices = range(batch_id * MAX_INCIDENT_BATCH_SIZE, (batch_id + 1) * MAX_INCIDENT_BATCH_SIZE)
            message = IncidentBatch(batch=batch_id, summaries=tuple(map(_build_incident_report, indices)))
            client_index = batch_id % len(batches)
            batches[client_index].append(encode_signed_message(self._clients[client_index][0], message))
        expected_ack_count = self._message_counts["receipt"] + incident_count // MAX_INCIDENT_BATCH_SIZE
        with IncidentStore(self._deployment.directory / SOC_HOST) as incident_store:
            # The log lags behind the acknowledgments. Stopping at those would understate the small load only.
            usage = self._measure_publishing(
                batches,
                lambda: (
                    self._message_counts["receipt"] == expected_ack_count
                    and incident_store.get_cursor(CursorKey.EVE_LOG) == incident_store.get_last_event_sequence()
                ),
            )
            if (stored_count := incident_store.count_incidents()) != incident_count:
                raise OperationFailedError(f"the SOC acknowledged {incident_count} reports but stored {stored_count}")
        return usage


def _build_incident_report(index: int) -> IncidentReport:
    start_us = 1_700_000_000_000_000 + index * 1000
    return IncidentReport(
        id=f"{index * 0x9E3779B97F4A7C15 % (1 << 64):016x}",
        state="closed",
        kind=("portscan", "ddos", "dos", "bruteforce")[index % 4],
        addresses="pseudonyms",
        sources=(IPv6Address("100::") + index,),
        targets=(IPv6Address("100::1:0:0") + index % 1000,),
        port=index % 1024,
        protocol=6,
        first_seen=start_us,
        last_seen=start_us + 2_000_000,
        flows=index,
        packets=2 * index,
        confidence=0.99,
        evidence=f"{index:,} ports on 1 host in 2 s, 99% unanswered",
        model="0123456789ab",
    )
