"""A simple, unoptimized flow meter based on scapy. It follows docs/flows.md and shares no code with `common`."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean, stdev, variance

from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6

SECOND_US = 10**6
FLOW_ACTIVE_TIMEOUT_US = 120 * SECOND_US


@dataclass
class Packet:
    time: int
    src: tuple
    dst: tuple
    protocol: int
    payload: int = 0
    header: int = 0
    flags: str = ""
    window: int = 0
    icmp: tuple = (-1, -1)


@dataclass
class Flow:
    client: tuple
    server: tuple
    connection_start: int
    packets: list = field(default_factory=list)

    def is_closed(self):
        fin_senders = set()
        for packet in self.packets:
            if "R" in packet.flags or (len(fin_senders) == 2 and "A" in packet.flags and "F" not in packet.flags):
                return True
            if "F" in packet.flags:
                fin_senders.add(packet.src)
        return False


def parse_packet(time, frame):
    """Extract the metered fields of a scapy `frame` that is neither truncated nor a fragment."""
    if IP in frame:
        ip = frame[IP]
        protocol, size = ip.proto, ip.len - 4 * ip.ihl
    else:
        ip = frame[IPv6]
        protocol, size = ip.nh, ip.plen
    layer = ip.payload
    ports = (layer.sport, layer.dport) if isinstance(layer, TCP | UDP) else (0, 0)
    packet = Packet(time, (ip.src, ports[0]), (ip.dst, ports[1]), protocol)
    if isinstance(layer, TCP):
        packet.header, packet.flags, packet.window = 4 * layer.dataofs, str(layer.flags), layer.window
        packet.payload = size - packet.header
    elif isinstance(layer, UDP):
        packet.header, packet.payload = 8, size - 8
    elif isinstance(layer, ICMP) or protocol == 58:
        packet.icmp, packet.payload = (layer.type, layer.code), size - 8
    return packet


def start_flow(packet):
    if "S" in packet.flags and "A" in packet.flags:
        return Flow(packet.dst, packet.src, packet.time)
    return Flow(packet.src, packet.dst, packet.time)


def select_flow(packet, flow):
    """Return the flow that `packet` belongs to. `flow` is the latest one with the same key, or None."""
    if flow is None or ("S" in packet.flags and flow.is_closed()):
        return start_flow(packet)
    first, last = flow.packets[0], flow.packets[-1]
    if packet.time - first.time > FLOW_ACTIVE_TIMEOUT_US:
        if packet.protocol == 6 or (packet.protocol == 17 and packet.time - last.time <= FLOW_ACTIVE_TIMEOUT_US):
            return Flow(flow.client, flow.server, flow.connection_start)
        return start_flow(packet)
    if packet.icmp[0] != first.icmp[0] and packet.icmp[1] != first.icmp[1]:
        return start_flow(packet)
    return flow


def compute_flows(timed_frames):
    """Return one feature dict per flow. `timed_frames` holds (timestamp in microseconds, scapy packet) pairs."""
    flows, latest_flows = [], {}
    for time, frame in timed_frames:
        packet = parse_packet(time, frame)
        key = frozenset((packet.src, packet.dst)), packet.protocol
        flow = latest_flows[key] = select_flow(packet, latest_flows.get(key))
        if flow.packets:
            packet.time = max(packet.time, flow.packets[-1].time)
        else:
            flows.append(flow)
        flow.packets.append(packet)
    return [compute_flow_features(flow) for flow in flows]


def compute_statistics(name, values):
    return {
        f"{name}_max": max(values, default=0),
        f"{name}_min": min(values, default=0),
        f"{name}_mean": mean(values) if values else 0,
        f"{name}_std": stdev(values) if len(values) > 1 else 0,
    }


def compute_iats(packets):
    return [later.time - earlier.time for earlier, later in pairwise(packets)]


def split_runs(packets, is_boundary):
    runs = []
    for packet in packets:
        if not runs or is_boundary(runs[-1][-1], packet):
            runs.append([])
        runs[-1].append(packet)
    return runs


def compute_duration(packets):
    return packets[-1].time - packets[0].time


def compute_ratio(numerator, denominator):
    return numerator / denominator if denominator else 0


def count_flag(flag, packets):
    return sum(flag in packet.flags for packet in packets)


def compute_direction_features(direction, sender, packets):
    sent_packets = [packet for packet in packets if packet.src == sender]
    size = sum(packet.payload for packet in sent_packets)
    subflow_count = len(split_runs(packets, lambda a, b: b.time - a.time > SECOND_US))
    payload_packets = [packet for packet in packets if packet.payload]
    bulks = split_runs(payload_packets, lambda a, b: a.src != b.src or b.time - a.time > SECOND_US)
    bulks = [bulk for bulk in bulks if len(bulk) >= 4 and bulk[0].src == sender]
    bulk_size = sum(packet.payload for bulk in bulks for packet in bulk)
    return {
        f"tot_{direction}_pkts": len(sent_packets),
        f"totlen_{direction}_pkts": size,
        **compute_statistics(f"{direction}_pkt_len", [packet.payload for packet in sent_packets]),
        **compute_statistics(f"{direction}_iat", compute_iats(sent_packets)),
        f"{direction}_iat_tot": sum(compute_iats(sent_packets)),
        f"{direction}_psh_flags": count_flag("P", sent_packets),
        f"{direction}_urg_flags": count_flag("U", sent_packets),
        f"{direction}_rst_flags": count_flag("R", sent_packets),
        f"{direction}_header_len": sum(packet.header for packet in sent_packets),
        f"{direction}_pkts_s": compute_ratio(len(sent_packets) * SECOND_US, compute_duration(packets)),
        f"{direction}_seg_size_avg": compute_ratio(size, len(sent_packets)),
        f"{direction}_byts_b_avg": compute_ratio(bulk_size, len(bulks)),
        f"{direction}_pkts_b_avg": compute_ratio(sum(map(len, bulks)), len(bulks)),
        f"{direction}_blk_rate_avg": compute_ratio(bulk_size * SECOND_US, sum(map(compute_duration, bulks))),
        f"subflow_{direction}_pkts": len(sent_packets) / subflow_count,
        f"subflow_{direction}_byts": size / subflow_count,
        f"{direction}_act_data_pkts": sum(packet.payload > 0 for packet in sent_packets),
        f"{direction}_seg_size_min": min(packet.header for packet in sent_packets) if packets[0].src == sender else 0,
    }


def compute_flow_features(flow):
    packets, first = flow.packets, flow.packets[0]
    sizes = [packet.payload for packet in packets]
    active_periods = split_runs(packets, lambda a, b: b.time - a.time > 5 * SECOND_US)
    responder = flow.server if flow.server != flow.client else None
    features = compute_direction_features("fwd", flow.client, packets) | compute_direction_features(
        "bwd", responder, packets
    )
    return features | {
        "src_ip": flow.client[0],
        "src_port": flow.client[1],
        "dst_ip": flow.server[0],
        "dst_port": flow.server[1],
        "protocol": first.protocol,
        "timestamp": first.time,
        "flow_duration": compute_duration(packets),
        "flow_byts_s": compute_ratio(sum(sizes) * SECOND_US, compute_duration(packets)),
        "flow_pkts_s": compute_ratio(len(packets) * SECOND_US, compute_duration(packets)),
        **compute_statistics("flow_iat", compute_iats(packets)),
        **compute_statistics("pkt_len", sizes),
        "pkt_len_var": variance(sizes) if len(sizes) > 1 else 0,
        "pkt_size_avg": mean(sizes),
        **{
            f"{flag}_flag_cnt": count_flag(flag[0].upper(), packets)
            for flag in ["fin", "syn", "rst", "psh", "ack", "urg", "ece"]
        },
        "cwr_flag_count": count_flag("C", packets),
        "down_up_ratio": compute_ratio(features["tot_bwd_pkts"], features["tot_fwd_pkts"]),
        "init_fwd_win_byts": first.window if first.src == flow.client else 0,
        "init_bwd_win_byts": next(
            (packet.window for packet in packets if packet.src == responder and packet.window), 0
        ),
        **compute_statistics(
            "active", [compute_duration(period) for period in active_periods[:-1] if compute_duration(period)]
        ),
        **compute_statistics("idle", [iat for iat in compute_iats(packets) if iat > 5 * SECOND_US]),
        "icmp_type": first.icmp[0],
        "icmp_code": first.icmp[1],
        "total_tcp_flow_time": packets[-1].time - flow.connection_start if first.protocol == 6 else 0,
    }
