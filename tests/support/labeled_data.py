"""Synthetic labeled tables and captures."""

import csv

import numpy as np
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from common.flows.feature_schema import FEATURES

TOOL_COLUMN_ATTRIBUTES = {"fedids": "name", "2017": "cicids2017", "v4": "cicflowmeter_v4", "corrected": "corrected"}


def make_labeled_flow(label="BENIGN", **values):
    return {
        "flow_duration": 1000,
        "tot_fwd_pkts": 1,
        "fwd_header_len": 20,
        "fwd_seg_size_min": 20,
        **values,
        "label": label,
    }


def build_table_rows(flows, tool="2017"):
    """Return a header and one row per flow, in the column names of `tool`. Omitted features are 0."""
    features = [feature for feature in FEATURES if getattr(feature, TOOL_COLUMN_ATTRIBUTES[tool])]
    header = [getattr(feature, TOOL_COLUMN_ATTRIBUTES[tool]) for feature in features]
    rows = [[str(flow.get(feature.name, 0)) for feature in features] + [flow["label"]] for flow in flows]
    return [[*header, "Label"], *rows]


def write_csv(path, rows, encoding="utf-8", **writer_options):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **writer_options).writerows(rows)
    return path


def generate_sized_flows(seed, **sizes):
    """Return 150 flows for each label in `sizes`, with a payload of about that many bytes."""
    rng = np.random.default_rng(seed)
    return [
        make_labeled_flow(label, flow_duration=rng.integers(1, 10**6), totlen_fwd_pkts=payload, fwd_pkt_len_max=payload)
        for label, size in sizes.items()
        for payload in rng.integers(size, size * 1.2, 150)
    ]


def write_capture(path, *, scanner=None, start=1_700_000_000):
    """Write 20 DNS lookups by 10.0.0.2 and, if `scanner` is given, 30 SYNs from it to 10.0.0.9."""
    frames = []
    for index in range(20):
        frames.append(IP(src="10.0.0.2", dst="10.0.0.53") / UDP(sport=4000 + index, dport=53) / bytes(30 + index))
        frames.append(IP(src="10.0.0.53", dst="10.0.0.2") / UDP(sport=53, dport=4000 + index) / bytes(90 + index))
    if scanner:
        frames += [IP(src=scanner, dst="10.0.0.9") / TCP(sport=5000, dport=port) for port in range(1, 31)]
    frames = [Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / frame for frame in frames]
    for index, frame in enumerate(frames):
        frame.time = start + index / 10
    path.parent.mkdir(parents=True, exist_ok=True)
    wrpcap(str(path), frames)
    return path
