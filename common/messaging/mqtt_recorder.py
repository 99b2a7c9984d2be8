"""Records every message that the broker carries, by subscribing to all topics."""

from dataclasses import dataclass
from typing import Self

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from common.messaging import topics
from common.messaging.credentials import Identity
from common.messaging.envelope import PublicKeyLookup, decode_signed_message
from common.messaging.messages import Message
from common.messaging.mqtt_client import disconnect_client
from common.messaging.tls import create_client_context


@dataclass(frozen=True)
class RecordedMessage:
    sender: str
    message: Message
    payload: bytes


class MqttRecorder:
    def __init__(self, soc: Identity, login: Identity | None = None) -> None:
        """Mosquitto allows one connection for each name, so with it the recorder needs a separate `login` identity."""
        self.is_subscribed = False
        self._soc = soc
        self.raw_messages: list[tuple[str, bytes]] = []  # topics and payloads
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        if login:
            client.tls_set_context(create_client_context(login))
        else:
            client.username_pw_set(soc.name, soc.password)
        client.reconnect_delay_set(1, 1)
        client.on_connect = lambda *_: self._subscribe_to_all_topics()
        client.on_subscribe = lambda *_: setattr(self, "is_subscribed", True)
        client.on_message = lambda _, __, message: self.raw_messages.append((message.topic, bytes(message.payload)))

    def __enter__(self) -> Self:
        self._client.connect_async(self._soc.broker.host, self._soc.broker.port)
        self._client.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        disconnect_client(self._client)

    def _subscribe_to_all_topics(self) -> None:
        self._client.subscribe(topics.ALL_TOPICS_FILTER, qos=1)

    def decode_messages(self, get_public_key: PublicKeyLookup) -> list[RecordedMessage]:
        return [
            RecordedMessage(*decode_signed_message(self._soc, get_public_key, topic, payload), payload)
            for topic, payload in self.raw_messages.copy()  # the network thread appends to the list
        ]
