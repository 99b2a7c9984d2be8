import csv
import gzip
import io
from datetime import datetime

import pytest

from common.errors import FedidsError
from common.tables.csv_writer import write_csv
from common.tables.output_schemas import CORRECTED_SCHEMA
from tests.support.capture_builders import MeteredCapture

REFERENCE_CAPTURES = [
    "benign/nfstream/alexa-app.pcapng",
    "benign/nfstream/pps.pcap",
    "benign/lemay_modbus/send_a_fake_command_modbus_6RTU_with_operate.pcap",
    "attack/zeek/ftp_bruteforce.pcap",
    "attack/titaniumorca/nmap_OS_scan_succesful.pcap",
    "attack/joamontesgi/slowhttptest.pcap",
    "reference/pauguz/test.pcap",
]
FLOW_KEY_COLUMNS = ("Src IP", "Src Port", "Dst IP", "Dst Port", "Protocol")


def count_conversations(flows, protocol):
    return len(
        {
            frozenset([(flow["src_ip"], flow["src_port"]), (flow["dst_ip"], flow["dst_port"])])
            for flow in flows
            if flow["protocol"] == protocol and (flow["src_port"] or flow["dst_port"])
        }
    )


def test_counts_match_tshark_for_each_capture_format(data):
    with (data / "captures/formats/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows
    for row in rows:
        path = data / "captures" / row["path"]
        if row["link_type"] == "netlink":
            with pytest.raises(FedidsError, match="link type 253"):
                MeteredCapture(path)
            continue
        result = MeteredCapture(path)
        actual = {
            "packets": sum(result.capture.counters.values()),
            "ip_packets": result.flow_records["tot_fwd_pkts"].sum() + result.flow_records["tot_bwd_pkts"].sum(),
            "tcp_conversations": count_conversations(result.flows, 6),
            "udp_conversations": count_conversations(result.flows, 17),
        }
        assert actual == {name: int(row[name]) for name in actual}, path.name


def index_by_flow_id(rows):
    return {(*(row[name] for name in FLOW_KEY_COLUMNS), datetime.fromisoformat(row["Timestamp"])): row for row in rows}


def normalize_reference_row(reference_row):
    """Convert a corrected CICFlowMeter row to the fedids definitions, omitting columns that are not comparable."""
    values = {name: float(reference_row[name]) for name in list(reference_row)[7:-1] if "Retrans" not in name}
    if not values["Flow Duration"]:
        values["Flow Bytes/s"] = values["Flow Packets/s"] = 0
    packet_count = values["Total Fwd Packet"] + values["Total Bwd packets"]
    packets_per_subflow = values["Subflow Fwd Packets"] + values["Subflow Bwd Packets"]
    subflow_count = round(packet_count / packets_per_subflow) + 1 if packets_per_subflow else 1
    for direction, count_column in (("Fwd", "Total Fwd Packet"), ("Bwd", "Total Bwd packets")):
        values[f"Subflow {direction} Packets"] = values[count_column] / subflow_count
        values[f"Subflow {direction} Bytes"] = values[f"Total Length of {direction} Packet"] / subflow_count
    if reference_row["Protocol"] == "1":  # CICFlowMeter reports no payload for ICMP
        payload_keywords = ("Length", "Bytes", "Size", "Bulk", "Act Data")
        return {
            name: value for name, value in values.items() if not any(keyword in name for keyword in payload_keywords)
        }
    return values


@pytest.mark.parametrize("name", REFERENCE_CAPTURES)
def test_features_match_corrected_cicflowmeter(data, name):
    capture, output = data / "captures" / name, io.BytesIO()
    write_csv([MeteredCapture(capture).flow_records], output, CORRECTED_SCHEMA)
    actual_rows = list(csv.DictReader(output.getvalue().decode().splitlines()))
    with gzip.open(data / "captures/reference/corrected_cicflowmeter" / f"{capture.name}.csv.gz", "rt") as file:
        reference_rows = list(csv.DictReader(file))
    assert list(actual_rows[0]) == [header for header in reference_rows[0] if "Retrans" not in header]

    # CICFlowMeter skips IPv6, and creates flows with protocol 0 from some ARP and IPv6 frames.
    actual_rows = index_by_flow_id(row for row in actual_rows if ":" not in row["Src IP"])
    reference_rows = index_by_flow_id(row for row in reference_rows if row["Protocol"] != "0")
    assert actual_rows.keys() == reference_rows.keys()
    for flow_id, row in reference_rows.items():
        expected = normalize_reference_row(row)
        assert {name: float(actual_rows[flow_id][name]) for name in expected} == pytest.approx(expected, rel=1e-9), (
            flow_id
        )
