"""The composition root of `ids-agent start`.

The main thread captures and detects (agent/runtime/). The flow recorder, the fleet client and the capture queue each
have one thread, and training runs in a child process.
"""

import hmac
from contextlib import ExitStack, suppress
from pathlib import Path

from agent.capture.file_queue import SinglePathQueue, SpoolQueue
from agent.config import GatewayConfig
from agent.fleet.client import FleetClient
from agent.fleet.enrollment import load_or_create_hmac_key, read_identity
from agent.labeling.verdict_handler import VerdictHandler
from agent.runtime.file_loop import FileLoop
from agent.runtime.gateway_pipeline import GatewayPipeline
from agent.runtime.live_loop import get_default_interface, run_live_capture
from agent.runtime.packet_processor import ModelQueue, PacketProcessor
from agent.runtime.status_writer import StatusWriter
from agent.sinks.flow_log import FlowLog
from agent.sinks.incident_recorder import IncidentRecorder
from agent.status.metrics import collect_metrics
from agent.store.flow_buffer import FlowBuffer
from agent.store.labeled_flows import FlowStore
from agent.store.model_store import ModelStore
from agent.store.spool_index import SpoolIndex
from common.errors import ConfigError, StorageError
from common.model.artifact import Model
from common.runtime.metrics import serve_metrics
from common.runtime.process import ShutdownFlag
from common.storage.lock import lock_state_directory
from common.storage.state_directory import get_default_eve_path


def run_gateway(config: GatewayConfig, shutdown_flag: ShutdownFlag) -> None:
    _check_capture_setting(config)
    source = str(config.capture or config.interface or get_default_interface())
    with lock_state_directory(config.state_dir), ExitStack() as stack:
        _check_store_versions(config.state_dir)
        processor, fleet_client = _build_components(config, source)
        status_writer = processor.status_writer
        serve_metrics(config.metrics, lambda: collect_metrics(status_writer.status, fleet_client is not None))
        status_writer.write_status()
        stack.callback(status_writer.write_status)
        if config.capture:
            file_loop = FileLoop(processor, config.capture, shutdown_flag)
            stack.callback(file_loop.mark_files_read)  # runs after the flow recorder's last write
        stack.enter_context(processor.gateway_pipeline)
        if fleet_client:
            stack.enter_context(fleet_client)

        if not config.capture:
            run_live_capture(processor, config, source, shutdown_flag)
        elif config.capture.is_dir():
            file_loop.read_queue(SpoolQueue(config.capture, lambda: SpoolIndex(config.state_dir)))
        elif fleet_client:
            file_loop.read_queue(SinglePathQueue(config.capture))
        else:
            file_loop.read_once()


def _build_components(config: GatewayConfig, source: str) -> tuple[PacketProcessor, FleetClient | None]:
    identity = read_identity(config.state_dir)
    model_store = ModelStore(config.state_dir, identity) if identity else None
    fleet_model = (model_store.load_personalized_model() or model_store.model) if model_store else None
    gateway_pipeline = GatewayPipeline(
        config,
        fleet_model or Model.load(config.model),
        seed=_derive_seed(config, is_enrolled=identity is not None),
        on_flows=FlowLog(config.flow_log).write_flows if config.flow_log else None,
    )

    model_queue, fleet_client = ModelQueue(), None
    if identity and model_store:
        fleet_client = FleetClient(
            config,
            identity,
            model_store,
            on_model=lambda model, version: model_queue.put((model, version)),
            on_verdict=VerdictHandler(config, gateway_pipeline.flow_recorder.write_pending).handle_verdict,
        )
    publisher = fleet_client.incident_publisher if fleet_client else None
    self_traffic_filter = fleet_client.self_traffic_filter if fleet_client else None

    eve_path = config.eve_log or get_default_eve_path(config.state_dir)
    incident_recorder = IncidentRecorder(config.state_dir, eve_path, publisher.notify_pending if publisher else None)
    status_writer = StatusWriter(config, source, incident_recorder, fleet_client)
    processor = PacketProcessor(gateway_pipeline, incident_recorder, status_writer, model_queue, self_traffic_filter)
    processor.report_active_model(model_store.version if model_store else 0)
    return processor, fleet_client


def _check_capture_setting(config: GatewayConfig) -> None:
    if not config.capture:
        return
    if config.filter:
        raise ConfigError("filter applies to an interface, and this gateway reads a capture file")
    config.capture.stat()  # raises an OSError that names a missing path
    if not (config.capture.is_file() or config.capture.is_dir()):
        raise ConfigError(f"{config.capture}: capture must be a file or a directory; `ids-agent replay` reads pipes")


def _check_store_versions(state_directory: Path) -> None:
    """Raise if a later release wrote a store. No other storage error, such as a full disk, may prevent detection."""
    for open_store in (FlowStore, FlowBuffer):
        with suppress(StorageError, OSError), open_store(state_directory):
            pass


def _derive_seed(config: GatewayConfig, is_enrolled: bool) -> int | None:
    """The seed keys incident ids. With a persistent seed, a file that is read again yields the same ids."""
    if not (is_enrolled or (config.capture and config.capture.is_dir())):
        return None
    return int.from_bytes(hmac.digest(load_or_create_hmac_key(config.state_dir), b"detector", "sha256")[:8])
