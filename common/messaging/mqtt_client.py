"""The MQTT client, built on paho. It uses only features that MQTT 3.1.1 and 5 share.

A broker's acknowledgment does not imply delivery, so the client guarantees none. Each service persists what matters
and sends it again: the SOC when it connects, and a gateway until the SOC acknowledges it.
"""

import logging
import math
import queue
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from common.messaging import tls, topics
from common.messaging.credentials import Identity
from common.messaging.envelope import (
    MessageRejectedError,
    PublicKeyLookup,
    RejectionReason,
    WireVersionMismatchError,
    decode_signed_message,
    encode_signed_message,
)
from common.messaging.messages import Message

log = logging.getLogger(__name__)

RESEND_INTERVAL_SECONDS = 10  # for a message that its recipient has not acknowledged
MAX_INBOUND_MESSAGES = 64  # a full queue blocks the network thread, which applies backpressure to the broker
ENQUEUE_TIMEOUT_SECONDS = 5
MAX_OUTBOUND_MESSAGES = 10_000
MAX_INFLIGHT_MESSAGES = 100
FLUSH_TIMEOUT_SECONDS = 1
REJECTION_LOG_INTERVAL_SECONDS = 10  # the minimum interval between log lines for one rejection reason
KEEPALIVE_SECONDS = 30
RECONNECT_DELAY_RANGE_SECONDS = 1, 8  # the initial and maximum delay while the broker is unreachable
MAX_BACKOFF_SECONDS = 30  # before reconnecting to a broker that keeps closing the connection
STABLE_CONNECTION_SECONDS = 45  # above MAX_BACKOFF_SECONDS, for which a displaced client leaves the other connected
THREAD_RESTART_SECONDS = 5  # the minimum interval between restarts of paho's network thread


class ConnectionState(Enum):
    STARTING = auto()  # the first connection attempt has no result yet
    CONNECTED = auto()  # and subscribed
    DISCONNECTED = auto()  # an attempt failed, or the connection was lost; the client keeps reconnecting


class ConnectionStatus(NamedTuple):
    """One immutable value, so that another thread never reads a state with the error of a different state."""

    state: ConnectionState
    error: str | None = None  # set in the DISCONNECTED state only

    @property
    def is_connected(self) -> bool:
        return self.state is ConnectionState.CONNECTED


class _HandshakeState(Enum):
    """The progress of the current socket, which determines how a disconnect is reported."""

    CLOSED = auto()
    AWAITING_CONNACK = auto()
    ACCEPTED = auto()


class MqttClient:
    """Connects and reconnects on a background thread. `poll` runs the handlers on the caller's thread."""

    def __init__(self, identity: Identity, get_public_key: PublicKeyLookup = lambda _: None) -> None:
        self.identity = identity
        self.connection_status = ConnectionStatus(ConnectionState.STARTING)
        self.rejection_counts: Counter[str] = Counter()
        self.wire_versions: dict[str, int] = {}  # of each member whose latest message had another wire version
        self.has_duplicate = False  # set by the caller if another process is known to use this identity
        self._get_public_key = get_public_key
        self._inbox: queue.Queue[MQTTMessage | None] = queue.Queue(MAX_INBOUND_MESSAGES)  # None is a connect event
        self._next_rejection_log_at: dict[RejectionReason, float] = {}
        self._last_publish: MQTTMessageInfo | None = None
        self._handshake_state = _HandshakeState.CLOSED
        self._accepted_at = 0.0
        self._short_connection_count = 0  # consecutive connections that the broker closed early
        self._next_restart_at = math.inf  # finite while the network thread should be running
        self._client = self._create_client()

    def __enter__(self) -> Self:
        self._start_client()
        self._next_restart_at = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._next_restart_at = math.inf
        client = self._client
        client.on_disconnect = client.on_message = client.on_subscribe = None
        while not self._inbox.empty():  # the network thread may be blocked on a full queue
            self._inbox.get()
        if self._last_publish and self.connection_status.is_connected:
            with suppress(RuntimeError):  # closing with a PUBACK unread would reset the connection
                self._last_publish.wait_for_publish(FLUSH_TIMEOUT_SECONDS)
        disconnect_client(client)

    @property
    def connection_error(self) -> str | None:
        """Display text for why the client is not connected, or None if it is. Branch on `connection_status`."""
        state, error = self.connection_status
        return "not connected yet" if state is ConnectionState.STARTING else error

    def send(self, message: Message, recipient: str = "") -> bool:
        """Publish `message`. Return False, and send nothing, if disconnected or the outbound queue is full."""
        topic, payload = encode_signed_message(self.identity, message, recipient)
        if not self.connection_status.is_connected:
            return False
        publish_info = self._client.publish(topic, payload, qos=1, retain=message.route is topics.Route.BROADCAST)
        if publish_info.rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:
            return False
        self._last_publish = publish_info
        return True

    def poll(self, timeout: float, on_connect: Callable[[], None], on_message: Callable[[str, Message], None]) -> bool:
        """Handle the next event, or return False if none arrives within `timeout` seconds.

        `on_message` receives the sender's name and the message, and may raise MessageRejectedError.
        """
        self._restart_dead_thread()
        try:
            event = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return False
        try:
            if event is None:
                on_connect()
            else:
                topic, payload = _decode_topic(event), bytes(event.payload)
                sender, message = decode_signed_message(self.identity, self._get_public_key, topic, payload)
                self.wire_versions.pop(sender, None)
                on_message(sender, message)
        except MessageRejectedError as rejection:
            if isinstance(rejection, WireVersionMismatchError):
                self.wire_versions[rejection.sender] = rejection.version
            self.record_rejection(rejection)
        return True

    def record_rejection(self, rejection: MessageRejectedError) -> None:
        """Count the rejection, and log it at a limited rate."""
        self.rejection_counts[str(rejection.reason)] += 1
        if time.monotonic() >= self._next_rejection_log_at.get(rejection.reason, 0):
            self._next_rejection_log_at[rejection.reason] = time.monotonic() + REJECTION_LOG_INTERVAL_SECONDS
            log.warning("rejected a message: %s", ascii(str(rejection))[1:-1][:300])

    def _create_client(self) -> Client:
        # amqtt ends the session that has a client's id before it checks the password, so the id must be unguessable.
        client = Client(CallbackAPIVersion.VERSION2, client_id=secrets.token_hex(11))
        if self.identity.ca_certificate:
            context = tls.create_client_context(self.identity)
            client.tls_set_context(context)
            # Reloaded for each attempt, because the certificate may have been renewed.
            client.on_pre_connect = lambda *_: tls.load_client_certificate(context, self.identity)
        else:
            client.username_pw_set(self.identity.name, self.identity.password)
        client.reconnect_delay_set(*RECONNECT_DELAY_RANGE_SECONDS)
        client.max_queued_messages_set(MAX_OUTBOUND_MESSAGES)
        client.max_inflight_messages_set(MAX_INFLIGHT_MESSAGES)
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = self._on_subscribe
        client.on_message = lambda _, __, mqtt_message: self._enqueue_event(mqtt_message)
        return client

    def _start_client(self) -> None:
        self._client.connect_async(self.identity.broker.host, self.identity.broker.port, KEEPALIVE_SECONDS)
        self._client.loop_start()

    def _restart_dead_thread(self) -> None:
        """An exception ends paho's network thread and may leave the client inconsistent, so the client is replaced."""
        if self._next_restart_at == math.inf or self._client._thread:  # paho has no public accessor
            return
        self._set_disconnected("the MQTT network thread died; restarting it")
        if time.monotonic() >= self._next_restart_at:
            self._next_restart_at = time.monotonic() + THREAD_RESTART_SECONDS
            if connection := self._client.socket():
                connection.close()
            self._client, self._last_publish = self._create_client(), None
            self._handshake_state = _HandshakeState.CLOSED
            self._start_client()

    # The remaining methods run on paho's network thread.

    def _on_socket_open(self, _: Client, __: Any, connection: Any) -> None:
        self._handshake_state = _HandshakeState.AWAITING_CONNACK
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_connect_fail(self, client: Client, _: Any) -> None:
        self._set_disconnected(f"cannot reach the broker at {self.identity.broker}: {_format_active_exception()}")
        if self._short_connection_count:  # the broker went down, so no other client displaced this one
            self._short_connection_count = 0
            client.reconnect_delay_set(*RECONNECT_DELAY_RANGE_SECONDS)

    def _on_connect(self, client: Client, _: Any, __: Any, reason_code: ReasonCode, ___: Any) -> None:
        broker, name = self.identity.broker, self.identity.name
        if reason_code.is_failure:
            self._handshake_state = _HandshakeState.CLOSED
            self._set_disconnected(f"the broker at {broker} refuses {name}: {reason_code}")
        else:
            self._handshake_state, self._accepted_at = _HandshakeState.ACCEPTED, time.monotonic()
            client.subscribe([(topic_filter, 1) for topic_filter in topics.get_subscription_filters(name)])

    def _on_subscribe(self, _: Client, __: Any, ___: int, reason_codes: list[ReasonCode], ____: Any) -> None:
        broker, name = self.identity.broker, self.identity.name
        if any(reason_code.is_failure for reason_code in reason_codes):
            self._set_disconnected(f"the broker at {broker} denies the subscriptions of {name}; check its ACL")
        else:
            self._set_status(ConnectionStatus(ConnectionState.CONNECTED))
            self._enqueue_event(None)

    def _on_disconnect(self, client: Client, _: Any, __: Any, reason_code: ReasonCode, ___: Any) -> None:
        handshake_state, self._handshake_state = self._handshake_state, _HandshakeState.CLOSED
        if handshake_state is _HandshakeState.CLOSED:
            return  # already reported: paho calls this twice on a keepalive timeout, and after a failed CONNACK
        broker, name = self.identity.broker, self.identity.name
        if reason_code == "Keep alive timeout":
            error = f"lost the broker at {broker}: keepalive timeout, no response for {KEEPALIVE_SECONDS} s"
        elif handshake_state is _HandshakeState.ACCEPTED:
            error = f"lost the broker at {broker}: the connection was closed"
            if (delay_seconds := self._update_backoff(client)) > 2:
                error += f"; reconnecting in {delay_seconds} s, as another process may be connected as {name}"
        elif self.identity.ca_certificate:  # TLS 1.3 rejects a client certificate only after the handshake
            error = f"the broker at {broker} closed the connection; is the certificate of {name} revoked or expired?"
        else:
            error = f"the broker at {broker} closed the connection before accepting {name}"
        self._set_disconnected(error)

    def _update_backoff(self, client: Client) -> int:
        """Set and return the reconnect delay in seconds, after the broker closed an accepted connection.

        Mosquitto closes a connection when another has its name, and paho resets its own delay on every CONNACK.
        """
        min_delay, max_delay = RECONNECT_DELAY_RANGE_SECONDS
        is_short = time.monotonic() - self._accepted_at < STABLE_CONNECTION_SECONDS
        self._short_connection_count = self._short_connection_count + 1 if is_short else 0
        delay = min(min_delay << max(self._short_connection_count - 1, 0), MAX_BACKOFF_SECONDS)
        if self.has_duplicate and is_short:
            delay = MAX_BACKOFF_SECONDS
        client.reconnect_delay_set(delay, max(delay, max_delay))
        return delay

    def _set_disconnected(self, error: str) -> None:
        self._set_status(ConnectionStatus(ConnectionState.DISCONNECTED, error))

    def _set_status(self, status: ConnectionStatus) -> None:
        if status != self.connection_status:
            log.info("%s", status.error or f"connected to the broker at {self.identity.broker}")
        self.connection_status = status

    def _enqueue_event(self, event: MQTTMessage | None) -> None:
        """Drop a message after ENQUEUE_TIMEOUT_SECONDS on a full queue. A connect event is never dropped."""
        try:
            self._inbox.put(event, timeout=ENQUEUE_TIMEOUT_SECONDS if event else None)
        except queue.Full:
            self.record_rejection(MessageRejectedError(RejectionReason.QUEUE_FULL))


def disconnect_client(client: Client) -> None:
    """Disconnect a paho client, and join its network thread."""
    client.disconnect()
    with suppress(AttributeError):  # the thread sets `client._thread` to None as it exits, which races with the join
        client.loop_stop()


def _format_active_exception() -> str:
    """paho calls `on_connect_fail` from within its `except` clause, and does not pass the exception."""
    error = sys.exception()
    return getattr(error, "verify_message", None) or getattr(error, "strerror", None) or str(error)


def _decode_topic(mqtt_message: MQTTMessage) -> str:
    try:
        return mqtt_message.topic
    except UnicodeDecodeError:
        raise MessageRejectedError(RejectionReason.MALFORMED) from None
