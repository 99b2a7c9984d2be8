"""The SOC's Prometheus metrics. The endpoint is unauthenticated, so they hold no addresses, evidence or usernames."""

from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Metric

from common.runtime.metrics import build_counter, build_gauge
from server.operations.status import SocStatus, StatusOperations
from server.store.cursors import CursorKey

_SINK_LABELS = {CursorKey.EVE_LOG: "eve_log", CursorKey.WEBHOOK: "webhook"}
_SENSOR_DESCRIPTIONS = {
    "receiving_packets": "0 if its sensor sees no packets",
    "link_up": "1 if the link of its capture interface is up",
    "packet_rate": "Packets per second at its sensor",
}


def collect_soc_metrics(state_directory: Path) -> Iterator[Metric]:
    with StatusOperations.open_as_local_user(state_directory) as operations:
        status = operations.get_status()
        yield from _build_incident_metrics(status)
        yield from _build_gateway_metrics(status)
        yield build_gauge("soc_model_version", "The live version", status.active_version)
        yield build_gauge("soc_job_running", "1 while a job is queued or runs", status.has_open_job)
        yield build_counter("soc_refused_messages", "Messages rejected", status.rejection_counts, "reason")


def _build_incident_metrics(status: SocStatus) -> Iterator[Metric]:
    yield build_counter("soc_summaries", "Openings and closings of incidents received", status.incident_event_count)
    yield build_gauge("soc_incidents", "Incidents stored", status.incident_count)
    yield build_gauge("soc_incidents_waiting", "Incidents with no verdict", status.untriaged_count)
    yield build_gauge("soc_incidents_ongoing", "Open incidents with no verdict", status.open_untriaged_count)
    yield build_gauge("soc_verdicts_pending", "Verdicts that a gateway has yet to answer", status.pending_verdict_count)
    # The EVE log is always enabled, but has no cursor until its first delivery.
    backlogs = {CursorKey.EVE_LOG: status.incident_event_count} | status.sink_backlogs
    labeled_backlogs = {_SINK_LABELS[sink]: backlog for sink, backlog in backlogs.items()}
    yield build_gauge("soc_outlet_backlog", "Lines yet to be delivered", labeled_backlogs, "outlet")


def _build_gateway_metrics(status: SocStatus) -> Iterator[Metric]:
    records = {gateway.record.name: gateway.record for gateway in status.enrolled_gateways}
    heartbeats = {name: record.last_heartbeat for name, record in records.items() if record.last_heartbeat}

    online = {gateway.record.name: gateway.is_online for gateway in status.enrolled_gateways}
    yield build_gauge("soc_gateway_online", "1 if its heartbeat is recent", online, "gateway")
    versions = {name: heartbeat.version for name, heartbeat in heartbeats.items()}
    yield build_gauge("soc_gateway_model_version", "The version that it runs", versions, "gateway")
    epsilons = {name: records[name].epsilon_spent for name in heartbeats}
    yield build_gauge("soc_gateway_epsilon_spent", "The most that a flow may have spent", epsilons, "gateway")
    duplicates = {name: record.has_duplicate for name, record in records.items()}
    yield build_gauge("soc_gateway_duplicate", "1 while two gateways run with its bundle", duplicates, "gateway")
    sensors = {name: record.get_sensor_status() for name, record in records.items()}
    for field, description in _SENSOR_DESCRIPTIONS.items():
        values = {name: sensor[field] for name, sensor in sensors.items() if sensor[field] is not None}
        yield build_gauge(f"soc_gateway_{field}", description, values, "gateway")
    drop_counts = {name: heartbeat.dropped_packet_count for name, heartbeat in heartbeats.items()}
    yield build_counter("soc_gateway_dropped_packets", "Packets that its kernel dropped", drop_counts, "gateway")
