from scapy.layers.inet import IP, TCP
from scapy.utils import rdpcap

from server.demo import device_models


def test_traffic_is_deterministic_and_attack_is_complete_connections_to_external_hosts(tmp_path):
    for name, seed in ("a", 1), ("again", 1), ("other", 2):
        traffic = device_models.generate_traffic(
            "building", seed, start_seconds=1e9, duration_seconds=20, compromised_host_count=1
        )
        traffic.pcap_generator.write(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "again").read_bytes() != (tmp_path / "other").read_bytes()
    attack_packets = [
        packet for packet in rdpcap(str(tmp_path / "other")) if packet[IP].src in traffic.compromised_addresses
    ]
    syn_packets, fin_packets = ([packet for packet in attack_packets if flag in packet[TCP].flags] for flag in "SF")
    assert 20 < len(syn_packets) <= len(fin_packets) + 2
    assert {packet[IP].dst.rpartition(".")[0] for packet in syn_packets} <= {*device_models.EXTERNAL_PREFIXES}
