"""The dialects of flow tables: each tool's column definitions, and their conversion to those of fedids.

The same header means different things in different tools, and a model that receives the wrong definition fails
silently. So a table reaches a model only through `Dialect.get_input_columns`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from common.class_labels import normalize_label
from common.flows.feature_schema import FEATURE_NAMES, FEATURES
from common.packets.records import SECOND_US
from common.tables import nsl_kdd

_DIRECTIONS = ("fwd", "bwd")
_PACKET_COUNT_FEATURES = ("tot_fwd_pkts", "tot_bwd_pkts")
_DURATION_FEATURES = tuple(name for name in FEATURE_NAMES if name == "flow_duration" or "_iat_" in name)
_ACTIVE_IDLE_FEATURES = tuple(name for name in FEATURE_NAMES if name.startswith(("active_", "idle_")))
_PAYLOAD_FEATURES = {
    "fwd": ("totlen_fwd_pkts", "fwd_pkt_len_max", "fwd_pkt_len_mean", "fwd_pkt_len_std"),
    "bwd": ("totlen_bwd_pkts", "bwd_pkt_len_max", "bwd_pkt_len_mean", "bwd_pkt_len_std"),
}
_HEADER_FEATURES = ("fwd_header_len", "bwd_header_len", "fwd_seg_size_min")
_COUNTS_BY_RATE_FEATURE = {
    "flow_pkts_s": _PACKET_COUNT_FEATURES,
    "fwd_pkts_s": _PACKET_COUNT_FEATURES[:1],
    "bwd_pkts_s": _PACKET_COUNT_FEATURES[1:],
}
TIMING_FEATURES = (*_DURATION_FEATURES, *_COUNTS_BY_RATE_FEATURE)

# The columns that every Java CICFlowMeter's output can be converted to, and so the inputs of a pre-trained model.
COMMON_FEATURES = tuple(
    name
    for name in FEATURE_NAMES
    if name in {*_PACKET_COUNT_FEATURES, *TIMING_FEATURES, *_HEADER_FEATURES}.union(*_PAYLOAD_FEATURES.values())
)

_MAX_PADDING_BYTES = 6  # the minimum Ethernet frame size, minus the Ethernet, IPv4 and TCP headers
_UDP_HEADER_BYTES, _MAX_TCP_HEADER_BYTES = 8, 60

ColumnExpressions = Mapping[str, pl.Expr]


@dataclass(frozen=True, eq=False)
class Dialect:
    """The meaning of one tool's columns, as polars expressions over a table with canonical column names."""

    name: str
    title: str
    native_columns: ColumnExpressions  # in the tool's own definitions
    canonical_columns: ColumnExpressions  # those that can be converted to the fedids definitions
    incompatibility_reason: str = ""  # why the other columns cannot be converted
    ends_at_first_fin: bool = False  # changes a connection's timing, and puts its last packets in a second flow
    normalize_label: Callable[[str], str | None] = normalize_label

    def get_input_columns(self, dialect: str) -> ColumnExpressions:
        """Return the columns that a table in this dialect can supply to a model trained on `dialect`."""
        if dialect == self.name:
            return self.native_columns
        return self.canonical_columns if dialect == FEDIDS_DIALECT.name else {}


def _compute_rate(total_columns: Sequence[str]) -> pl.Expr:
    """Recompute a rate per second, because other tools write Infinity, NaN, -1 or nothing for a zero duration."""
    duration = pl.col("flow_duration")
    return pl.when(duration > 0).then(pl.sum_horizontal(total_columns) * SECOND_US / duration).otherwise(0)


def _repair_header_length(direction: str) -> pl.Expr:
    """The 16-bit sum overflows in long flows. If that is detectable, assume that every header has the minimum size."""
    total_bytes, packet_count = pl.col(f"{direction}_header_len"), pl.col(f"tot_{direction}_pkts")
    # Non-first fragments have no transport header, so a small sum implies overflow only if the flow can reach 2**15.
    overflowed = (total_bytes < 0) | (
        (total_bytes < packet_count * _UDP_HEADER_BYTES) & (packet_count * _MAX_TCP_HEADER_BYTES >= 1 << 15)
    )
    return pl.when(overflowed).then(packet_count * pl.col("fwd_seg_size_min")).otherwise(total_bytes)


_UNCHANGED_COLUMNS = {name: pl.col(name) for name in FEATURE_NAMES}
_PACKET_RATE_COLUMNS = {name: _compute_rate(counts) for name, counts in _COUNTS_BY_RATE_FEATURE.items()}
_BYTE_RATE_COLUMNS = {"flow_byts_s": _compute_rate(("totlen_fwd_pkts", "totlen_bwd_pkts"))}
_CLIPPED_DURATION_COLUMNS = {name: pl.col(name).clip(0) for name in _DURATION_FEATURES}
_JAVA_COLUMNS = (
    _UNCHANGED_COLUMNS
    | _PACKET_RATE_COLUMNS
    | _BYTE_RATE_COLUMNS
    | _CLIPPED_DURATION_COLUMNS
    | {f"{direction}_header_len": _repair_header_length(direction) for direction in _DIRECTIONS}
)


def _select_java_columns(*names: str) -> dict[str, pl.Expr]:
    return {name: _JAVA_COLUMNS[name] for name in names}


def _remove_ethernet_padding() -> dict[str, pl.Expr]:
    """Treat a direction as having no payload if its longest payload could be Ethernet padding."""
    return {
        name: pl.when(pl.col(f"{direction}_pkt_len_max") <= _MAX_PADDING_BYTES).then(0).otherwise(pl.col(name))
        for direction in _DIRECTIONS
        for name in _PAYLOAD_FEATURES[direction]
    }


def _repair_udp_header_lengths() -> dict[str, pl.Expr]:
    """Set 8 bytes per UDP header. Some editions lack a protocol column, so infer UDP from a missing TCP window."""
    has_transport_data = (
        (pl.col("totlen_fwd_pkts") > 0) | (pl.col("totlen_bwd_pkts") > 0) | (pl.col("fwd_seg_size_min") != 0)
    )
    is_udp = (pl.col("init_fwd_win_byts") < 0) & has_transport_data
    header_counts = (pl.col("tot_fwd_pkts"), pl.col("tot_bwd_pkts"), pl.lit(1))
    return {
        name: pl.when(is_udp).then(_UDP_HEADER_BYTES * count).when(~is_udp).then(_JAVA_COLUMNS[name])
        for name, count in zip(_HEADER_FEATURES, header_counts, strict=True)
    }


_PREFIXES_REDEFINED_SINCE_2022 = ("subflow_", "init_bwd_win_byts", "fwd_act_data_pkts")
_DEFINITION_MISMATCH_REASON = "that tool defines them differently"

FEDIDS_DIALECT = Dialect("fedids", "fedids", _UNCHANGED_COLUMNS, _UNCHANGED_COLUMNS)
CORRECTED_DIALECT = Dialect(
    "cicflowmeter-corrected",
    "the corrected CICFlowMeter",
    _JAVA_COLUMNS,
    _select_java_columns(*(name for name in FEATURE_NAMES if not name.startswith(_PREFIXES_REDEFINED_SINCE_2022))),
    _DEFINITION_MISMATCH_REASON,
)
V4_DIALECT = Dialect(
    "cicflowmeter-v4",
    "CICFlowMeter v4",
    _JAVA_COLUMNS,
    _select_java_columns(*COMMON_FEATURES),
    _DEFINITION_MISMATCH_REASON,
    ends_at_first_fin=True,
)
CICIDS2017_DIALECT = Dialect(
    "cicids2017",
    "CICIDS2017",
    _JAVA_COLUMNS | {"dst_port": pl.col("dst_port")},  # an input only when reproducing a paper
    _select_java_columns(*COMMON_FEATURES, *_ACTIVE_IDLE_FEATURES)
    | _remove_ethernet_padding()
    | _repair_udp_header_lengths(),
    _DEFINITION_MISMATCH_REASON,
    ends_at_first_fin=True,
)
PYTHON_DIALECT = Dialect(
    "cicflowmeter-python",
    "the Python cicflowmeter",
    _UNCHANGED_COLUMNS,
    {},
    "that tool measures whole frames and not TCP headers, so payload lengths cannot be recovered",
)
NSL_KDD_DIALECT = Dialect(
    "nsl-kdd",
    "NSL-KDD",
    nsl_kdd.INPUT_COLUMNS,
    {},
    "its records have other columns",
    normalize_label=nsl_kdd.normalize_attack_label,
)
DIALECTS = {
    dialect.name: dialect
    for dialect in (FEDIDS_DIALECT, CORRECTED_DIALECT, V4_DIALECT, CICIDS2017_DIALECT, PYTHON_DIALECT, NSL_KDD_DIALECT)
}


def get_compatibility_warnings(scored: Iterable[Dialect], trained_on: Sequence[str]) -> list[str]:
    """Warn of each `scored` dialect that ends flows unlike all of `trained_on`, which no conversion can correct."""
    trained_fin_policies = {DIALECTS[name].ends_at_first_fin for name in trained_on if name in DIALECTS}
    return sorted(
        f"{dialect.title} cuts connections into flows differently from the tools that this model was trained on, "
        "so expect more errors"
        for dialect in scored
        if trained_fin_policies and dialect.ends_at_first_fin not in trained_fin_policies
    )


def normalize_header(header: str) -> str:
    """Remove letter case, spaces and punctuation, which spreadsheets and scripts often change."""
    return re.sub(r"[^a-z0-9]", "", header.lower())


_NON_FEATURE_ALIASES = {
    "src_ip": ("Source IP",),
    "src_port": ("Source Port",),
    "dst_ip": ("Destination IP",),
    "dst_port": ("Destination Port",),
    "protocol": (),
    "timestamp": (),
    "label": ("Labels", "Class"),
}
_CANONICAL_NAMES = {
    normalize_header(header): name for name, aliases in _NON_FEATURE_ALIASES.items() for header in (name, *aliases)
} | {
    normalize_header(header): feature.name
    for feature in FEATURES
    for header in (feature.name, feature.cicids2017, feature.cicflowmeter_v4, feature.corrected)
    if header
}
_FEATURES_ADDED_AFTER_V4 = {feature.name for feature in FEATURES if not feature.cicflowmeter_v4}
_MIN_FEATURE_COUNT = 8


def get_canonical_name(header: str) -> str | None:
    """Return the fedids name of the column that any known tool calls `header`, or None."""
    return _CANONICAL_NAMES.get(normalize_header(header))


def detect_dialect(header: Sequence[str]) -> Dialect | None:
    """Return the dialect of a table with `header`, or None if it is not a flow table."""
    normalized_cells = set(map(normalize_header, header))
    names = {_CANONICAL_NAMES.get(cell) for cell in normalized_cells}
    if len(names & {*FEATURE_NAMES}) < _MIN_FEATURE_COUNT:
        return None

    def count_matches(naming_scheme: str) -> int:
        return sum(normalize_header(getattr(feature, naming_scheme) or "?") in normalized_cells for feature in FEATURES)

    naming_scheme = max(("cicids2017", "corrected", "name"), key=count_matches)
    if names & _FEATURES_ADDED_AFTER_V4:
        return FEDIDS_DIALECT if naming_scheme == "name" else CORRECTED_DIALECT
    if naming_scheme != "name":
        # Later releases of v4 use the corrected tool's names.
        return CICIDS2017_DIALECT if naming_scheme == "cicids2017" else V4_DIALECT
    # The Python tool's headers are v4's in snake case, except that its recent versions write CWR for CWE.
    # Only v4 has mixed-case headers, and only v4 writes a flow id.
    is_snake_case = (
        any(cell.strip() in ("tot_fwd_pkts", "TOT_FWD_PKTS") for cell in header) and "flowid" not in normalized_cells
    )
    return PYTHON_DIALECT if is_snake_case or "cwrflagcount" in normalized_cells else V4_DIALECT
