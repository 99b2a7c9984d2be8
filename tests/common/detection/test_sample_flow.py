"""An incident's sample flow is a flow of the traffic, and the SOC's EVE event shows the same one."""

import dataclasses
from ipaddress import ip_address

import pytest

from agent.fleet.redaction import build_incident_report, pseudonymize_address
from common.detection.pipeline import DetectionPipeline
from common.events.incident_report import IncidentReport
from common.flows.community_id import compute_community_ids
from common.model.artifact import Model
from common.packets.addresses import join_address
from common.packets.records import ICMP, ICMP6, SYN
from tests.support import packet_scenarios

ATTACKER, VICTIM = "10.0.0.5", "10.0.0.9"
FLOW_FIELDS = ("src_ip", "src_port", "dest_ip", "dest_port", "proto", "community_id")


def make_icmp_flood(types, hosts=(ATTACKER, VICTIM), code=0):
    """Packets take `types` in turn, and with two types they alternate in direction."""
    endpoints = [(host, 0) for host in hosts]
    directions = endpoints, endpoints[::-1]
    packets = packet_scenarios.merge_packets(
        packet_scenarios.make_packet(index / 5000, *directions[index % len(types)]) for index in range(20_000)
    )
    packets["protocol"], packets["icmp_code"] = ICMP6 if ":" in hosts[0] else ICMP, code
    packets["icmp_type"] = types * (len(packets) // len(types))
    return packets


def make_uneven_scan():
    """The busiest target is never probed on port 23, which is the most frequent port."""
    sweep = (
        packet_scenarios.make_packet(1 + host / 100, (ATTACKER, 50123), (f"10.0.1.{host}", 23), SYN)
        for host in range(1, 255)
    )
    ports = (
        packet_scenarios.make_packet(port / 200, (ATTACKER, 50123), (VICTIM, 1000 + port), SYN) for port in range(100)
    )
    return packet_scenarios.merge_packets(ports, sweep)


TRAFFIC = {
    "uneven scan": make_uneven_scan,
    "reply-only scan": lambda: packet_scenarios.merge_packets(
        packet_scenarios.generate_port_scan(ATTACKER, VICTIM, 500, probes=False, replies=True)
    ),
    "spoofed flood": lambda: packet_scenarios.merge_packets(
        packet_scenarios.generate_spoofed_flood(VICTIM, 5000, replies=True)
    ),
    "reflection": lambda: packet_scenarios.merge_packets(packet_scenarios.generate_amplification(VICTIM, 5000)),
    "echo requests": lambda: make_icmp_flood([8]),
    "echo replies": lambda: make_icmp_flood([0]),
    "echoes from a request": lambda: make_icmp_flood([8, 0]),
    "echoes from a reply": lambda: make_icmp_flood([0, 8]),
    "IPv6 echoes from a reply": lambda: make_icmp_flood([129, 128], ("2001:db8::5", "2001:db8::9")),
    "ICMP errors": lambda: make_icmp_flood([3], code=3),
    "ICMP errors in both directions": lambda: make_icmp_flood([3, 3], code=3),
}


@pytest.fixture(scope="module", params=TRAFFIC)
def detection(request):
    """The incidents, and the endpoints and protocol of each metered flow by its Community ID."""
    flows = {}

    def record_flows(records):
        for record, community_id in zip(records, compute_community_ids(records), strict=True):
            endpoints = {
                (join_address(record[f"{end}_hi"], record[f"{end}_lo"]), record[f"{end}_port"])
                for end in ("src", "dst")
            }
            flows[community_id.tobytes().decode()] = endpoints, record["protocol"]

    pipeline = DetectionPipeline(Model.load(), on_flows=record_flows, seed=1)
    incidents = pipeline.process_packets(TRAFFIC[request.param]()) + pipeline.flush()
    assert incidents
    return incidents, flows


def get_soc_flow_fields(incident, address_mode):
    payload = build_incident_report(dataclasses.asdict(incident), address_mode, b"secret").model_dump_json()
    return {
        name: value
        for name, value in IncidentReport.model_validate_json(payload).to_eve().items()
        if name in FLOW_FIELDS
    }


def test_sample_flow_is_a_metered_flow(detection):
    incidents, flows = detection
    for example in (incident.example for incident in incidents):
        endpoints = {(ip_address(example.src_ip), example.src_port), (ip_address(example.dest_ip), example.dest_port)}
        assert flows.get(example.community_id) == (endpoints, example.protocol)


def test_soc_event_has_the_same_flow_subject_to_the_address_mode(detection):
    for incident in detection[0]:
        event = incident.to_eve()
        service = {name: event[name] for name in ("dest_port", "proto")}
        pseudonyms = {name: str(pseudonymize_address(event[name], b"secret")) for name in ("src_ip", "dest_ip")}
        assert get_soc_flow_fields(incident, "plain") == {name: event[name] for name in FLOW_FIELDS}
        assert get_soc_flow_fields(incident, "pseudonyms") == service | pseudonyms
        assert get_soc_flow_fields(incident, "hidden") == service
