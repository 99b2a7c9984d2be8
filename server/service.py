"""The composition root of `ids-server serve`: stores, broker, coordinator, sinks, metrics and console."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.mqtt_client import MqttClient
from common.model.artifact import Model
from common.runtime.metrics import parse_listen_address, serve_metrics
from common.runtime.process import ShutdownFlag
from common.runtime.systemd import SystemdNotifier
from common.storage.lock import lock_state_directory
from common.storage.state_directory import get_default_eve_path
from server.auth.principal import get_local_principal
from server.broker.embedded import LOOPBACK_HOST, find_free_port, run_embedded_broker
from server.console.supervisor import ListenConfig, run_console
from server.fleet.coordinator import Coordinator
from server.metrics import collect_soc_metrics
from server.operations.context import SocStores
from server.operations.enrollment import is_initialized
from server.operations.model_registry import ModelOperations
from server.sinks.dispatcher import SinkDispatcher, run_dispatcher_thread
from server.sinks.eve_log import EveLogSink
from server.sinks.webhook import WebhookSink
from server.store.accounts import AccountStore
from server.store.cursors import CursorKey
from server.store.incidents import IncidentStore
from server.store.soc import IDENTITY_FILE, SocStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SocOutputs:
    """The configuration of the console, the metrics endpoint and the event sinks."""

    listen_config: ListenConfig
    metrics_address: str
    webhook: WebhookSink | None
    eve_path: Path | None = None

    def __post_init__(self) -> None:
        """Validate now, so that an error is reported before the SOC creates or changes any state."""
        self.listen_config.create_tls_context()
        parse_listen_address(self.metrics_address)

    @contextmanager
    def open_outputs(self, state_directory: Path, store: IncidentStore) -> Iterator[SinkDispatcher]:
        """Start every output, and yield the EVE log's dispatcher.

        The caller runs that dispatcher in the loop that stores incidents, so that a flood cannot outpace the log.
        """
        with ExitStack() as stack:
            eve_sink = EveLogSink(self.eve_path or get_default_eve_path(state_directory), store)
            eve_dispatcher = SinkDispatcher(store, eve_sink)
            stack.callback(eve_dispatcher.dispatch_pending)
            self._update_webhook_cursor(store)
            if self.webhook:
                stack.enter_context(run_dispatcher_thread(state_directory, self.webhook))
            serve_metrics(self.metrics_address, lambda: collect_soc_metrics(state_directory))
            # This connection keeps the WAL files in existence, so the console can open the store on a full disk.
            stack.enter_context(AccountStore(state_directory))
            stack.enter_context(run_console(state_directory, self.listen_config))
            yield eve_dispatcher

    def _update_webhook_cursor(self, store: IncidentStore) -> None:
        """A newly configured webhook starts after the latest event, and a removed one loses its cursor."""
        has_cursor = store.get_cursor(CursorKey.WEBHOOK) is not None
        if has_cursor != (self.webhook is not None):
            store.set_cursor(CursorKey.WEBHOOK, store.get_last_event_sequence() if self.webhook else None)


def run_soc(state_directory: Path, model_path: Path | None, outputs: SocOutputs, shutdown_flag: ShutdownFlag) -> None:
    """Run the SOC until `shutdown_flag` is set. An empty `state_directory` is initialized for the embedded broker."""
    supplied_model = Model.load(model_path) if model_path else None
    with lock_state_directory(state_directory), SocStores(state_directory) as stores:
        if not is_initialized(state_directory):
            _initialize_local_soc(state_directory)
        store, incident_store = stores.soc, stores.incidents
        models = ModelOperations(stores, get_local_principal())
        models.publish_model(supplied_model, str(model_path or "the default model"))
        with (
            outputs.open_outputs(state_directory, incident_store) as eve_dispatcher,
            _run_broker_if_embedded(store),
            MqttClient(store.identity, store.get_public_key) as mqtt_client,
            SystemdNotifier() as notifier,
        ):
            log.info("serving model version %d", store.get_active_version())
            coordinator = Coordinator(store, incident_store, mqtt_client)
            while not shutdown_flag:
                coordinator.run_iteration()
                eve_dispatcher.dispatch_if_scheduled()
                notifier.ping_watchdog()
    log.info("stopped")


def _initialize_local_soc(state_directory: Path) -> None:
    broker = BrokerAddress(host=LOOPBACK_HOST, port=find_free_port())
    Identity.generate_for_soc(broker).write(state_directory / IDENTITY_FILE)
    log.info("made a SOC for this machine alone in %s; add a gateway with `ids-server enroll NAME`", state_directory)


def _run_broker_if_embedded(store: SocStore) -> AbstractContextManager[None]:
    """A SOC with a certificate authority uses Mosquitto, which runs as a separate service."""
    if store.identity.ca_certificate:
        return nullcontext()

    @lru_cache(4096)
    def verify_client(name: str, password: str, current_second: int) -> bool:
        """`current_second` is only part of the cache key, so that a result expires within a second."""
        with SocStore(store.state_directory) as thread_store:  # the broker's thread cannot share a connection
            public_key = thread_store.get_public_key(name)
        return public_key is not None and store.identity.verify_password(name, public_key, password)

    return run_embedded_broker(
        store.identity.broker.port, lambda name, password: verify_client(name, password, int(time.monotonic()))
    )
