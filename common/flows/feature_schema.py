"""The feature schema, from which flow records, table readers and writers, and docs/features.md are derived."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    """One fedids column. The last three fields are its header in other tools, or None where a tool lacks it."""

    name: str
    unit: str
    is_integer: bool
    description: str
    cicids2017: str | None
    cicflowmeter_v4: str | None  # also CSE-CIC-IDS2018
    corrected: str | None  # the corrected CICFlowMeter


def _make_feature(name: str, unit: str, is_integer: bool, description: str, headers: str) -> Feature:
    """Parse `headers` as "cicids2017|v4|corrected". A single header applies to all three; "=" repeats the first."""
    cicids2017, *other_headers = headers.split("|")
    v4, corrected = (cicids2017 if header == "=" else header for header in other_headers or "==")
    return Feature(name, unit, is_integer, description, cicids2017 or None, v4 or None, corrected or None)


_DIRECTIONS = (("fwd", "Fwd", "forward"), ("bwd", "Bwd", "backward"))
_STATISTIC_DESCRIPTIONS = {"max": "largest", "min": "smallest", "mean": "mean", "std": "standard deviation of the"}


def _make_direction_features(name: str, unit: str, is_integer: bool, description: str, headers: str) -> Iterator[Feature]:
    """Yield a forward and a backward feature, substituting the direction for each "{}"."""
    for prefix, title, direction in _DIRECTIONS:
        yield _make_feature(name.format(prefix), unit, is_integer, description.format(direction), headers.replace("{}", title))


def _make_statistic_features(name: str, statistics: str, unit: str, quantity: str, headers: str) -> Iterator[Feature]:
    """Yield one feature for each word of `statistics`, substituting it for "*" in `headers`."""
    for statistic in statistics.split():
        description, is_integer = f"{_STATISTIC_DESCRIPTIONS[statistic]} {quantity}", statistic in ("max", "min")
        yield _make_feature(f"{name}_{statistic}", unit, is_integer, description, headers.replace("*", statistic.title()))


def _make_flag_feature(flag: str) -> Feature:
    headers = f"{flag} Flag Count|{flag} Flag Cnt|="
    return _make_feature(f"{flag.lower()}_flag_cnt", "packets", True, f"packets with {flag}", headers)


def _generate_features() -> Iterator[Feature]:
    """Yield all features, in the column order of the corrected CICFlowMeter."""
    yield _make_feature("flow_duration", "µs", True, "last packet's time minus the first's", "Flow Duration")
    yield _make_feature("tot_fwd_pkts", "packets", True, "forward packets", "Total Fwd Packets|Tot Fwd Pkts|Total Fwd Packet")
    yield _make_feature("tot_bwd_pkts", "packets", True, "backward packets", "Total Backward Packets|Tot Bwd Pkts|Total Bwd packets")
    yield from _make_direction_features("totlen_{}_pkts", "bytes", True, "{} payload", "Total Length of {} Packets|TotLen {} Pkts|Total Length of {} Packet")
    for prefix, title, direction in _DIRECTIONS:
        headers = f"{title} Packet Length *|{title} Pkt Len *|="
        yield from _make_statistic_features(f"{prefix}_pkt_len", "max min mean std", "bytes", f"{direction} payload length", headers)
    yield _make_feature("flow_byts_s", "bytes/s", False, "payload over the duration", "Flow Bytes/s|Flow Byts/s|=")
    yield _make_feature("flow_pkts_s", "packets/s", False, "packets over the duration", "Flow Packets/s|Flow Pkts/s|=")
    yield from _make_statistic_features("flow_iat", "mean std max min", "µs", "gap between packets", "Flow IAT *")
    for prefix, title, direction in _DIRECTIONS:
        yield _make_feature(f"{prefix}_iat_tot", "µs", True, f"sum of the gaps between {direction} packets", f"{title} IAT Total|{title} IAT Tot|=")
        yield from _make_statistic_features(f"{prefix}_iat", "mean std max min", "µs", f"gap between {direction} packets", f"{title} IAT *")
    yield from _make_direction_features("{}_psh_flags", "packets", True, "{} packets with PSH", "{} PSH Flags")
    yield from _make_direction_features("{}_urg_flags", "packets", True, "{} packets with URG", "{} URG Flags")
    yield from _make_direction_features("{}_rst_flags", "packets", True, "{} packets with RST", "||{} RST Flags")
    yield from _make_direction_features("{}_header_len", "bytes", True, "sum of the {} TCP or UDP headers", "{} Header Length|{} Header Len|=")
    yield from _make_direction_features("{}_pkts_s", "packets/s", False, "{} packets over the whole duration", "{} Packets/s|{} Pkts/s|=")
    yield from _make_statistic_features("pkt_len", "min max", "bytes", "payload length", "* Packet Length|Pkt Len *|Packet Length *")
    yield from _make_statistic_features("pkt_len", "mean std", "bytes", "payload length", "Packet Length *|Pkt Len *|=")
    yield _make_feature("pkt_len_var", "bytes²", False, "variance of the payload length", "Packet Length Variance|Pkt Len Var|=")
    yield from map(_make_flag_feature, ("FIN", "SYN", "RST", "PSH", "ACK", "URG"))
    yield _make_feature("cwr_flag_count", "packets", True, "packets with CWR", "CWE Flag Count|=|CWR Flag Count")
    yield _make_flag_feature("ECE")
    yield _make_feature("down_up_ratio", "ratio", False, "backward over forward packets; 0 with none forward", "Down/Up Ratio")
    yield _make_feature("pkt_size_avg", "bytes", False, "same as pkt_len_mean", "Average Packet Size|Pkt Size Avg|=")
    yield from _make_direction_features("{}_seg_size_avg", "bytes", False, "same as the mean {} payload length", "Avg {} Segment Size|{} Seg Size Avg|{} Segment Size Avg")
    for prefix, title, direction in _DIRECTIONS:
        yield _make_feature(f"{prefix}_byts_b_avg", "bytes", False, f"payload of a mean {direction} bulk", f"{title} Avg Bytes/Bulk|{title} Byts/b Avg|{title} Bytes/Bulk Avg")
        yield _make_feature(f"{prefix}_pkts_b_avg", "packets", False, f"packets of a mean {direction} bulk", f"{title} Avg Packets/Bulk|{title} Pkts/b Avg|{title} Packet/Bulk Avg")
        yield _make_feature(f"{prefix}_blk_rate_avg", "bytes/s", False, f"payload of {direction} bulks over their summed time", f"{title} Avg Bulk Rate|{title} Blk Rate Avg|{title} Bulk Rate Avg")
    for prefix, title, direction in _DIRECTIONS:
        yield _make_feature(f"subflow_{prefix}_pkts", "packets", False, f"{direction} packets per subflow", f"Subflow {title} Packets|Subflow {title} Pkts|=")
        yield _make_feature(f"subflow_{prefix}_byts", "bytes", False, f"{direction} payload per subflow", f"Subflow {title} Bytes|Subflow {title} Byts|=")
    yield _make_feature("init_fwd_win_byts", "bytes", True, "first packet's unscaled window if it is forward, else 0", "Init_Win_bytes_forward|Init Fwd Win Byts|FWD Init Win Bytes")
    yield _make_feature("init_bwd_win_byts", "bytes", True, "first backward window that is not 0", "Init_Win_bytes_backward|Init Bwd Win Byts|Bwd Init Win Bytes")
    yield _make_feature("fwd_act_data_pkts", "packets", True, "forward packets with payload", "act_data_pkt_fwd|Fwd Act Data Pkts|Fwd Act Data Pkts")
    yield _make_feature("bwd_act_data_pkts", "packets", True, "backward packets with payload", "||Bwd Act Data Pkts")
    yield _make_feature("fwd_seg_size_min", "bytes", True, "smallest forward header; 0 if the first packet is backward", "min_seg_size_forward|Fwd Seg Size Min|Fwd Seg Size Min")
    yield _make_feature("bwd_seg_size_min", "bytes", True, "smallest backward header; 0 if the first packet is forward", "||Bwd Seg Size Min")
    yield from _make_statistic_features("active", "mean std max min", "µs", "stretch of packets before an idle gap", "Active *")
    yield from _make_statistic_features("idle", "mean std max min", "µs", "gap of over 5 s", "Idle *")
    yield _make_feature("icmp_code", "code", True, "first packet's ICMP code; -1 if not ICMP", "||ICMP Code")
    yield _make_feature("icmp_type", "code", True, "first packet's ICMP type; -1 if not ICMP", "||ICMP Type")
    yield _make_feature("total_tcp_flow_time", "µs", True, "connection's start to this flow's end, across timeouts; 0 if not TCP", "||Total TCP Flow Time")


FEATURES = tuple(_generate_features())
FEATURE_NAMES = tuple(feature.name for feature in FEATURES)
