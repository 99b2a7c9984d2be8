"""Populates a SOC's state directory with a large fleet's synthetic history, through the stores' public methods."""

import random
import sys
import time
from pathlib import Path

from common.events.incident_report import IncidentReport
from common.federation.job_config import JobConfig
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.messages import Heartbeat
from common.model.artifact import Model
from server.broker.embedded import LOOPBACK_HOST, find_free_port
from server.operations.model_registry import compute_validation_report
from server.store.cursors import CursorKey
from server.store.incidents import IncidentStore
from server.store.jobs import JobState, RoundRecord
from server.store.soc import IDENTITY_FILE, SocStore
from server.store.verdicts import VerdictAction

HISTORY_SECONDS = 30 * 86_400
JOB_COUNT = 60
INSERT_BATCH_SIZE = 20_000
VERDICT_ACTIONS = (VerdictAction.CONFIRM, VerdictAction.DISMISS, VerdictAction.RECLASSIFY)
SITES = ("terminal", "baggage", "apron", "cargo", "building")
# For each attack class: its sampling weight, its port and its evidence template.
ATTACK_CLASSES = {
    "portscan": (50, 445, "{flows:,} ports on 1 host in {seconds} s, 99% unanswered"),
    "bruteforce": (25, 22, "{flows:,} connections from 1 source to 1 host in {seconds} s (TCP port 22)"),
    "dos": (12, 80, "{flows:,} connections from 2 sources to 1 host in {seconds} s (TCP port 80), 97% held open"),
    "ddos": (8, 443, "{flows:,} packets from 310 sources in {seconds} s (TCP port 443), 100% unanswered"),
    "exfiltration": (5, 8443, "{flows:,} flows that the model recognizes, from 1 source to 6 hosts in {seconds} s"),
}


def populate_state_directory(state_directory: Path, incident_count: int, gateway_count: int) -> None:
    gateway_names = [f"{SITES[index % len(SITES)]}-{index:03}" for index in range(gateway_count)]
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    broker = BrokerAddress(host=LOOPBACK_HOST, port=find_free_port())
    Identity.generate_for_soc(broker).write(state_directory / IDENTITY_FILE)
    with SocStore(state_directory) as store, store.transaction():
        for name in gateway_names:
            store.add_gateway(name, store.identity.generate_for_gateway(name).public_key)
        _add_jobs(store, gateway_names)
    with IncidentStore(state_directory) as incident_store:
        _add_incidents(incident_store, gateway_names, incident_count)


def record_heartbeats(state_directory: Path) -> None:
    """Record a current heartbeat for every gateway, so that nearly all are online."""
    with SocStore(state_directory) as store, store.transaction():
        for index, gateway in enumerate(store.list_gateways()):
            heartbeat = Heartbeat(
                sequence=1,
                version=JOB_COUNT + 1,
                epsilon=1,
                delta=1e-5,
                dropped_packet_count=1730 * (index % 50 == 7),
                is_stopping=index % 100 == 3,
                epsilon_spent=index % 9 / 10,
            )
            store.record_heartbeat(gateway.name, heartbeat)


def _add_jobs(store: SocStore, gateway_names: list[str]) -> None:
    model, config = Model.load(), JobConfig()
    validation_report = compute_validation_report(model)
    version = store.add_model(model, validation_report, "admin")
    for _ in range(JOB_COUNT):
        job_id = store.add_job(config, "admin")
        store.start_job(job_id, version, gateway_names)
        for round_number in range(1, config.rounds + 1):
            attack_accuracy = 0.98 - 0.05 / round_number
            store.add_round(job_id, RoundRecord(round_number, time.time(), 0.99, attack_accuracy, gateway_names))
        version = store.add_model(model, validation_report, "admin", job_id)
        store.end_job(job_id, JobState.DONE, f"released model version {version}", validation_report)


def _add_incidents(store: IncidentStore, gateway_names: list[str], incident_count: int) -> None:
    rng = random.Random(0)
    start_time, interval_seconds = time.time() - HISTORY_SECONDS, HISTORY_SECONDS / max(1, incident_count)
    for batch_start in range(0, incident_count, INSERT_BATCH_SIZE):
        print(f"  {batch_start:,} incidents", file=sys.stderr)
        with store.transaction():
            for index in range(batch_start, min(incident_count, batch_start + INSERT_BATCH_SIZE)):
                now = start_time + (index + rng.random()) * interval_seconds
                gateway = gateway_names[int(len(gateway_names) * rng.random() ** 3)]  # skewed toward a few gateways
                report = _generate_report(rng, now)
                store.add_report(gateway, report, now)
                if rng.random() < 0.05:
                    store.record_verdict(gateway, report.id, rng.choice(VERDICT_ACTIONS), "worm", "admin")
            while pending_verdicts := store.list_pending_verdicts():
                for gateway, verdict in pending_verdicts:
                    store.acknowledge_verdict(gateway, verdict.id, "applied")
    store.set_cursor(CursorKey.EVE_LOG, store.get_last_event_sequence())


def _generate_report(rng: random.Random, now: float) -> IncidentReport:
    (attack_class,) = rng.choices(list(ATTACK_CLASSES), [weight for weight, _, _ in ATTACK_CLASSES.values()])
    _, port, evidence = ATTACK_CLASSES[attack_class]
    flow_count, duration_seconds = rng.randrange(20, 60_000), rng.randrange(1, 180)
    return IncidentReport(
        id=f"{rng.getrandbits(64):016x}",
        state="open" if rng.random() < 0.01 else "closed",
        kind=attack_class,
        addresses="plain",
        sources=[10 << 24 | rng.getrandbits(20) for _ in range(5 if attack_class == "ddos" else 1)],
        targets=[0xC0A8_0000 | rng.getrandbits(12)],
        port=port,
        protocol=6,
        first_seen=int((now - duration_seconds) * 1e6),
        last_seen=int(now * 1e6),
        flows=flow_count,
        packets=3 * flow_count,
        confidence=rng.uniform(0.8, 1),
        evidence=evidence.format(flows=flow_count, seconds=duration_seconds),
        model="0123456789ab",
    )
