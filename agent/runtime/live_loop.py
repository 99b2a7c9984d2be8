"""The main loop of a gateway that captures from a network interface."""

import logging
import time
from pathlib import Path

from agent.capture.af_packet import LiveCapture
from agent.capture.sensor import SensorMonitor, SensorStatus
from agent.capture.warm_up import warm_up_jit
from agent.config import GatewayConfig
from agent.runtime.packet_processor import POLL_TIMEOUT_SECONDS, PacketProcessor
from agent.runtime.status_writer import StatusWriter
from agent.store.status_file import ServiceStatus
from common.errors import ConfigError
from common.flows.capture_stats import format_capture_stats
from common.runtime.process import ShutdownFlag
from common.text import format_count

log = logging.getLogger(__name__)

SENSOR_SAMPLE_INTERVAL_SECONDS = 1


def get_default_interface(route_table_path: Path = Path("/proc/net/route")) -> str:
    """Return the interface of the default route with the lowest metric."""
    routes = [line.split() for line in route_table_path.read_text().splitlines()[1:]]
    default_routes = [(int(metric), name) for name, _, _, _, _, _, metric, mask, *_ in routes if not int(mask, 16)]
    if not default_routes:
        raise ConfigError("there is no default route to take the interface from; name one with -i")
    return min(default_routes)[1]


def run_live_capture(
    processor: PacketProcessor, config: GatewayConfig, interface: str, shutdown_flag: ShutdownFlag
) -> None:
    processor.incident_recorder.close_orphans()
    with LiveCapture(interface, config.filter):  # an invalid interface or filter fails before the slow warm-up
        log.info("loading the packet path; the first start compiles it")
    warm_up_jit(processor.gateway_pipeline.model, config.flow_log is not None)
    with LiveCapture(interface, config.filter) as capture, processor.systemd_notifier:
        log.info("watching %s; incidents go to %s", interface, processor.incident_recorder.eve_log.path)
        _process_until_shutdown(processor, capture, shutdown_flag)
        for packets in capture.drain():
            processor.process_packets(packets)
        processor.finish_detection()
        _record_drops(processor.status_writer.status, capture.dropped_packet_count)
        stats = format_capture_stats(capture.counters, processor.gateway_pipeline.pipeline.meter.counters)
        log.info("%s: %s; %d dropped by the kernel", interface, stats, capture.dropped_packet_count)


def _process_until_shutdown(processor: PacketProcessor, capture: LiveCapture, shutdown_flag: ShutdownFlag) -> None:
    status_writer = processor.status_writer
    sensor_monitor, next_sample_at = SensorMonitor(time.monotonic()), 0.0
    while not shutdown_flag:
        if len(packets := capture.read(POLL_TIMEOUT_SECONDS)):
            processor.process_packets(packets)
        elif watermark := capture.watermark:
            processor.gateway_pipeline.pipeline.advance_time(watermark)
        if status_writer.is_write_due:
            _record_drops(status_writer.status, capture.dropped_packet_count)
        if (now := time.monotonic()) >= next_sample_at:
            next_sample_at = now + SENSOR_SAMPLE_INTERVAL_SECONDS
            sensor = sensor_monitor.add_sample(now, processor.analyzed_packet_count, capture.is_link_up())
            _record_sensor_status(status_writer, sensor, capture.interface)
        processor.run_periodic_tasks()


def _record_drops(status: ServiceStatus, dropped_packet_count: int) -> None:
    if (increase := dropped_packet_count - status.dropped_packet_count) > 0:
        log.warning("the kernel dropped %s: the detector fell behind", format_count(increase, "packet"))
    status.dropped_packet_count = dropped_packet_count


def _record_sensor_status(status_writer: StatusWriter, sensor: SensorStatus, interface: str) -> None:
    previous, status_writer.status.sensor = status_writer.status.sensor, sensor
    if (warning := sensor.format_warning(interface)) != previous.format_warning(interface):
        log.warning("%s", warning or f"{interface} is up, and capture continues")
    if (sensor.link_up, sensor.receiving_packets) != (previous.link_up, previous.receiving_packets):
        status_writer.write_status()
