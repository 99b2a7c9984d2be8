"""The columns that `ids-agent flows` writes in each dialect: their order, headers and units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from common.flows.community_id import COMMUNITY_ID_LENGTH, compute_community_ids
from common.flows.feature_schema import FEATURES
from common.packets.records import SECOND_US, RecordArray
from common.tables.ascii_format import AsciiArray, format_address_column, format_timestamp_column


@dataclass(frozen=True)
class NumberColumn:
    header: str
    field: str  # of FLOW_RECORD
    is_integer: bool = True
    divisor: int = 1  # converts the unit of `field` to that of the column


@dataclass(frozen=True)
class TextColumn:
    header: str
    formatter: Callable[[RecordArray], AsciiArray]


@dataclass(frozen=True)
class TimestampColumn(TextColumn):
    """The flow's timestamp. Typed formats such as Parquet store it as a datetime and ignore `formatter`."""


OutputSchema = tuple[NumberColumn | TextColumn, ...]


@dataclass(frozen=True)
class Predictor:
    """Computes the `prediction` and `confidence` columns."""

    classes: tuple[str, ...]
    predict_probabilities: Callable[[RecordArray], NDArray[np.float32]]

    def predict(self, rows: RecordArray) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the index of each row's most probable class, and its probability."""
        probabilities = self.predict_probabilities(rows)
        class_indices = probabilities.argmax(axis=1)
        return class_indices, probabilities[np.arange(len(class_indices)), class_indices].astype(np.float64).round(6)


_format_source_addresses = partial(format_address_column, endpoint="src")
_format_destination_addresses = partial(format_address_column, endpoint="dst")


def _format_community_ids(rows: RecordArray) -> AsciiArray:
    return compute_community_ids(rows).view(f"S{COMMUNITY_ID_LENGTH}").reshape(-1)


def _format_flow_ids(rows: RecordArray) -> AsciiArray:
    numbers = (rows[field].astype("S5") for field in ("src_port", "dst_port", "protocol"))
    return reduce(
        lambda joined, part: np.strings.add(np.strings.add(joined, b"-"), part),
        (_format_destination_addresses(rows), *numbers),
        _format_source_addresses(rows),
    )


_FEATURE_COLUMNS = {feature.name: NumberColumn(feature.name, feature.name, feature.is_integer) for feature in FEATURES}

FEDIDS_SCHEMA: OutputSchema = (
    TextColumn("src_ip", _format_source_addresses),
    NumberColumn("src_port", "src_port"),
    TextColumn("dst_ip", _format_destination_addresses),
    NumberColumn("dst_port", "dst_port"),
    NumberColumn("protocol", "protocol"),
    TimestampColumn("timestamp", format_timestamp_column),
    TextColumn("community_id", _format_community_ids),
    *_FEATURE_COLUMNS.values(),
)

# GintsEngelen/CICFlowMeter at 4dd5319, without its three counts of retransmissions.
CORRECTED_SCHEMA: OutputSchema = (
    TextColumn("Flow ID", _format_flow_ids),
    TextColumn("Src IP", _format_source_addresses),
    NumberColumn("Src Port", "src_port"),
    TextColumn("Dst IP", _format_destination_addresses),
    NumberColumn("Dst Port", "dst_port"),
    NumberColumn("Protocol", "protocol"),
    TimestampColumn("Timestamp", partial(format_timestamp_column, separator=b" ", width=26)),
    *(replace(_FEATURE_COLUMNS[feature.name], header=feature.corrected or "") for feature in FEATURES[:-1]),
    NumberColumn("Total Connection Flow Time", "connection_time"),
    TextColumn("Label", lambda rows: np.full(len(rows), b"NeedManualLabel")),
)

_PYPI_COLUMN_ORDER = """
    flow_duration flow_byts_s flow_pkts_s fwd_pkts_s bwd_pkts_s tot_fwd_pkts tot_bwd_pkts totlen_fwd_pkts
    totlen_bwd_pkts fwd_pkt_len_max fwd_pkt_len_min fwd_pkt_len_mean fwd_pkt_len_std bwd_pkt_len_max bwd_pkt_len_min
    bwd_pkt_len_mean bwd_pkt_len_std pkt_len_max pkt_len_min pkt_len_mean pkt_len_std pkt_len_var fwd_header_len
    bwd_header_len fwd_seg_size_min fwd_act_data_pkts flow_iat_mean flow_iat_max flow_iat_min flow_iat_std fwd_iat_tot
    fwd_iat_max fwd_iat_min fwd_iat_mean fwd_iat_std bwd_iat_tot bwd_iat_max bwd_iat_min bwd_iat_mean bwd_iat_std
    fwd_psh_flags bwd_psh_flags fwd_urg_flags bwd_urg_flags fin_flag_cnt syn_flag_cnt rst_flag_cnt psh_flag_cnt
    ack_flag_cnt urg_flag_cnt ece_flag_cnt down_up_ratio pkt_size_avg init_fwd_win_byts init_bwd_win_byts active_max
    active_min active_mean active_std idle_max idle_min idle_mean idle_std fwd_byts_b_avg fwd_pkts_b_avg
    bwd_byts_b_avg bwd_pkts_b_avg fwd_blk_rate_avg bwd_blk_rate_avg fwd_seg_size_avg bwd_seg_size_avg cwr_flag_count
    subflow_fwd_pkts subflow_bwd_pkts subflow_fwd_byts subflow_bwd_byts
"""
_COLUMNS_IN_SECONDS = {
    feature.name: NumberColumn(feature.name, feature.name, False, SECOND_US)
    for feature in FEATURES
    if feature.unit == "µs"
}

# PyPI's cicflowmeter 0.5.0.
PYPI_SCHEMA: OutputSchema = (
    TextColumn("src_ip", _format_source_addresses),
    TextColumn("dst_ip", _format_destination_addresses),
    NumberColumn("src_port", "src_port"),
    NumberColumn("dst_port", "dst_port"),
    NumberColumn("protocol", "protocol"),
    TimestampColumn("timestamp", partial(format_timestamp_column, separator=b" ", width=19)),
    *(_COLUMNS_IN_SECONDS.get(name, _FEATURE_COLUMNS[name]) for name in _PYPI_COLUMN_ORDER.split()),
)

OUTPUT_SCHEMAS = {"fedids": FEDIDS_SCHEMA, "corrected": CORRECTED_SCHEMA, "pypi": PYPI_SCHEMA}


def add_label_column(schema: OutputSchema, format_labels: Callable[[RecordArray], AsciiArray]) -> OutputSchema:
    """Return `schema` with a label column, which replaces the placeholder of `CORRECTED_SCHEMA`."""
    if schema is CORRECTED_SCHEMA:
        return (*schema[:-1], TextColumn("Label", format_labels))
    return (*schema, TextColumn("label", format_labels))
