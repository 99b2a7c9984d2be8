"""The gateway's Prometheus metrics. The endpoint is unauthenticated, so they contain no address and no class label."""

from collections.abc import Iterator

from prometheus_client import Metric

from agent.store.status_file import ServiceStatus
from common.runtime.metrics import build_counter, build_gauge


def collect_metrics(status: ServiceStatus, is_enrolled: bool) -> Iterator[Metric]:
    yield build_counter("agent_packets", "Packets read", status.packets)
    yield build_counter("agent_dropped_packets", "Packets that the kernel dropped", status.dropped_packet_count)
    yield build_counter("agent_incidents", "Incidents opened", status.incidents)
    yield build_gauge("agent_model_version", "The SOC's version of the model, or 0", status.model_version)
    if (sensor := status.sensor).link_up is not None:
        yield build_gauge("agent_link_up", "1 while the capture interface is up", sensor.link_up)
        yield build_gauge("agent_packet_rate", "IP packets per second", sensor.packet_rate or 0)
    if sensor.receiving_packets is not None:
        yield build_gauge("agent_receiving_packets", "0 while no packets arrive", sensor.receiving_packets)
    if is_enrolled:
        yield build_gauge("agent_connected", "1 while connected to the broker", status.connection_error is None)
        yield build_gauge("agent_training", "1 while the trainer runs", status.is_training)
        yield build_counter("agent_refused_messages", "Messages rejected", status.rejection_counts, "reason")
