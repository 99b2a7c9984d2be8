"""Loads or compiles the packet path's JIT functions before capture starts, so that the ring does not overflow."""

import numpy as np

from common.detection.pipeline import DetectionPipeline
from common.model.artifact import Model
from common.packets.addresses import IPV4_MAPPED_PREFIX
from common.packets.records import PACKET_RECORD, SECOND_US, SYN, TCP, RecordArray
from common.tables.csv_writer import CsvFormatter
from common.tables.output_schemas import FEDIDS_SCHEMA

_SCAN_PORT_COUNT = 2000


def warm_up_jit(model: Model, has_flow_log: bool) -> None:
    """Run a synthetic port scan through a temporary pipeline, which also exercises the incident reporting code."""
    scan = np.zeros(_SCAN_PORT_COUNT, PACKET_RECORD)
    scan["src_lo"], scan["dst_lo"], scan["ip_version"] = IPV4_MAPPED_PREFIX + 1, IPV4_MAPPED_PREFIX + 2, 4
    scan["protocol"], scan["flags"], scan["header"], scan["icmp_type"], scan["icmp_code"] = TCP, SYN, 20, -1, -1
    scan["dst_port"], scan["time"] = np.arange(_SCAN_PORT_COUNT), SECOND_US + np.arange(_SCAN_PORT_COUNT)
    pipeline = DetectionPipeline(model, on_flows=_format_flows if has_flow_log else None)
    pipeline.process_packets(scan)
    pipeline.advance_time(10 * SECOND_US)
    pipeline.flush()


def _format_flows(flow_records: RecordArray) -> None:
    list(CsvFormatter(FEDIDS_SCHEMA).format_lines(flow_records))
