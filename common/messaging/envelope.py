"""The signed binary encoding of a message.

    wire version (1 byte) | signature (64) | header length (4) | header (JSON) | body

The signature covers the fleet id, the wire version, the topic and everything after the signature. The topic names the
sender, and the header names the job and round, so a message is invalid in any other context. Nothing is parsed before
the signature is verified.
"""

import struct
from collections.abc import Callable
from enum import StrEnum

from pydantic import ValidationError

from common.errors import LimitExceededError
from common.messaging import topics
from common.messaging.credentials import Identity
from common.messaging.messages import MESSAGE_HEADER_ADAPTER, Message

WIRE_VERSION = 1
MAX_PACKET_BYTES = 2_000_000  # Mosquitto's default from 2.1 on
MAX_MESSAGE_BYTES = MAX_PACKET_BYTES - 10_000
_PREFIX = struct.Struct("!B64s")  # wire version, signature
_HEADER_LENGTH = struct.Struct("!I")

PublicKeyLookup = Callable[[str], str | None]  # maps a member's name to its public key, or None if it is not enrolled


class RejectionReason(StrEnum):
    """The values appear in metrics, JSON output and the database."""

    OVERSIZE = "oversize"
    MALFORMED = "misshapen"
    UNKNOWN_SENDER = "unknown sender"
    INVALID_SIGNATURE = "forged"
    STALE = "stale"
    DUPLICATE = "repeated"
    QUEUE_FULL = "overrun"
    FAILED_VALIDATION = "failed gate"
    WIRE_VERSION_MISMATCH = "other wire version"


class MessageRejectedError(Exception):
    """A received message is discarded. `MqttClient` counts and logs it."""

    def __init__(self, reason: RejectionReason, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else str(reason))
        self.reason = reason


class WireVersionMismatchError(MessageRejectedError):
    """The signature cannot be verified, so this carries only an enrolled member's name and the version byte."""

    def __init__(self, sender: str, version: int) -> None:
        detail = format_version_mismatch(sender, version, "this program")
        super().__init__(RejectionReason.WIRE_VERSION_MISMATCH, detail)
        self.sender, self.version = sender, version


def format_version_mismatch(sender: str, version: int, receiver: str) -> str:
    outdated = receiver if version > WIRE_VERSION else sender
    return f"{sender} uses wire version {version} and {receiver} uses wire version {WIRE_VERSION}; upgrade {outdated}"


def encode_signed_message(sender: Identity, message: Message, recipient: str = "") -> tuple[str, bytes]:
    """Return the MQTT topic and payload. `recipient` names the gateway of a downlink message."""
    gateway = sender.name if message.route is topics.Route.UPLINK else recipient
    topic = str(topics.Topic(message.route, gateway, message.channel))
    header = message.model_dump_json().encode()
    content = _HEADER_LENGTH.pack(len(header)) + header + message.body
    if (byte_count := _PREFIX.size + len(content)) > MAX_MESSAGE_BYTES:
        raise LimitExceededError(
            f"the {message.kind} takes {byte_count:,} bytes, and a message may take {MAX_MESSAGE_BYTES:,}"
        )
    return topic, _PREFIX.pack(WIRE_VERSION, sender.sign(_build_signing_purpose(topic), content)) + content


def decode_signed_message(
    receiver: Identity, get_public_key: PublicKeyLookup, topic: str, payload: bytes
) -> tuple[str, Message]:
    """Return the sender's name and the message, or raise MessageRejectedError."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageRejectedError(RejectionReason.OVERSIZE)
    parsed_topic = topics.parse_topic(topic)
    if parsed_topic is None or not payload:
        raise MessageRejectedError(RejectionReason.MALFORMED)
    sender = parsed_topic.sender
    public_key = receiver.soc_key if sender == topics.SOC_NAME else get_public_key(sender)
    if public_key is None:
        raise MessageRejectedError(RejectionReason.UNKNOWN_SENDER, sender)
    if payload[0] != WIRE_VERSION:
        raise WireVersionMismatchError(sender, payload[0])
    if len(payload) < _PREFIX.size + _HEADER_LENGTH.size:
        raise MessageRejectedError(RejectionReason.MALFORMED)
    _, signature = _PREFIX.unpack_from(payload)
    content = payload[_PREFIX.size :]
    if not receiver.verify_signature(public_key, signature, _build_signing_purpose(topic), content):
        raise MessageRejectedError(RejectionReason.INVALID_SIGNATURE, topic)
    if receiver.name != topics.SOC_NAME and parsed_topic.gateway not in ("", receiver.name):
        raise MessageRejectedError(RejectionReason.MALFORMED, f"{topic} belongs to another gateway")
    return sender, _parse_content(parsed_topic, content)


def _parse_content(topic: topics.Topic, content: bytes) -> Message:
    body_offset = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(content)[0]
    try:
        message = MESSAGE_HEADER_ADAPTER.validate_json(content[_HEADER_LENGTH.size : body_offset], by_name=False)
    except ValidationError:
        raise MessageRejectedError(RejectionReason.MALFORMED, f"a header on {topic}") from None
    if body_offset > len(content) or (message.route, message.channel) != (topic.route, topic.channel):
        raise MessageRejectedError(RejectionReason.MALFORMED, f"a {message.kind} on {topic}")
    return message.model_copy(update={"body": content[body_offset:]})


def _build_signing_purpose(topic: str) -> str:
    return f"message {WIRE_VERSION} {topic}"
