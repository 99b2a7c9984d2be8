"""The embedded MQTT broker. It listens on loopback, authenticates members, and restricts each to its own topics."""

import asyncio
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from amqtt.broker import Broker
from amqtt.contexts import Action, BrokerConfig, ListenerConfig, ListenerType
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session

from common.errors import OperationFailedError
from common.messaging import topics

LOOPBACK_HOST = "127.0.0.1"
PORT_RANGE = range(20_000, 32_000)  # below Linux's ephemeral ports
SHUTDOWN_TIMEOUT_SECONDS = 3

CredentialVerifier = Callable[[str, str], bool]  # takes a username and a password


class PasswordAuthPlugin(BaseAuthPlugin):  # type: ignore[misc]
    @dataclass
    class Config:
        verify_credentials: Any  # a CredentialVerifier

    async def authenticate(self, *, session: Session) -> bool:
        # A last will would bypass the topic rules, and a persistent session could belong to another member.
        if not session.clean_session or session.will_flag:
            return False
        return self.config.verify_credentials(session.username or "", session.password or "")


class _AccessControlBroker(Broker):  # type: ignore[misc]
    """Enforces topic access by overriding two private methods of amqtt's broker.

    amqtt awaits both while it iterates over its subscriptions, and drops a message or a client if one is added
    meanwhile. So neither may yield to the event loop there, which rules out a topic plugin. Since a release of amqtt
    could stop calling them, its version is capped, and tests/server/broker/test_embedded.py checks the calls.
    """

    verify_credentials: CredentialVerifier

    async def _topic_filtering(self, session: Session, topic: str, action: Action) -> bool:
        if not self.verify_credentials(session.username, session.password):  # it may have been revoked since CONNECT
            return False
        if session.username == topics.SOC_NAME or action == Action.RECEIVE:
            return True
        if action == Action.SUBSCRIBE:
            return topic in topics.get_subscription_filters(session.username)
        parsed_topic = topics.parse_topic(topic)
        return parsed_topic is not None and parsed_topic.sender == session.username

    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        """By default, amqtt sends a new client the retained messages of all clients' subscriptions."""
        topic_filter, _ = subscription
        if any(subscriber is session for subscriber, _ in self.subscriptions[topic_filter]):
            await super()._publish_retained_messages_for_subscription(subscription, session)


def find_free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server((LOOPBACK_HOST, secrets.choice(PORT_RANGE))) as probe:
            return probe.getsockname()[1]


@contextmanager
def run_embedded_broker(port: int, verify_credentials: CredentialVerifier) -> Iterator[None]:
    """Run the broker on a separate thread, which is also the one that calls `verify_credentials`."""
    try:
        listener = socket.create_server((LOOPBACK_HOST, port), backlog=1024)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise OperationFailedError(f"the broker cannot listen on {LOOPBACK_HOST}:{port}: {reason}") from None
    for logger_name in ("amqtt", "transitions", "asyncio"):  # they log a traceback for each aborted connection
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    stop_event = threading.Event()
    coroutine = _serve_clients(listener, verify_credentials, stop_event)
    thread = threading.Thread(target=asyncio.run, args=(coroutine,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)


async def _serve_clients(
    listener: socket.socket, verify_credentials: CredentialVerifier, stop_event: threading.Event
) -> None:
    plugins = {f"{__name__}.{PasswordAuthPlugin.__name__}": {"verify_credentials": verify_credentials}}
    config = BrokerConfig(listeners={"default": ListenerConfig(ListenerType.EXTERNAL)}, plugins=plugins)
    broker = _AccessControlBroker(config)
    broker.verify_credentials = verify_credentials
    await broker.start()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await broker.stream_connected(reader, writer, "default")
        finally:
            writer.close()

    async with await asyncio.start_server(handle_connection, sock=listener):
        await asyncio.to_thread(stop_event.wait)
        await broker.shutdown()
