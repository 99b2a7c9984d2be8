import json
import struct

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from common.errors import LimitExceededError
from common.federation.job_config import JobConfig
from common.federation.payloads import TrainInstruction, pack_arrays
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.envelope import (
    MAX_MESSAGE_BYTES,
    MessageRejectedError,
    RejectionReason,
    decode_signed_message,
    encode_signed_message,
)
from common.messaging.messages import (
    MESSAGE_HEADER_ADAPTER,
    Heartbeat,
    JobEnd,
    ModelLineage,
    ModelRelease,
    TrainRequest,
    TrainResponse,
    UnreadableSettings,
    UpdateAck,
)
from tests.support.incident_factory import make_incident_report

SOC = Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=1))
GATEWAY_A, GATEWAY_B = SOC.generate_for_gateway("a"), SOC.generate_for_gateway("b")
get_public_key = {"a": GATEWAY_A.public_key, "b": GATEWAY_B.public_key}.get
RESPONSE = TrainResponse(job=3, round=7, body=b"\x00noised\xff")


def get_rejection_reason(receiver, topic, payload):
    with pytest.raises(MessageRejectedError) as raised:
        decode_signed_message(receiver, get_public_key, topic, payload)
    return raised.value.reason


def sign_header(sender, topic, header, length=None):
    content = struct.pack("!I", len(header) if length is None else length) + header
    return b"\x01" + sender.sign(f"message 1 {topic}", content) + content


@pytest.mark.parametrize(
    ("sender", "message", "topic"),
    [
        (
            SOC,
            ModelRelease(version=2, origin=ModelLineage(job=1, version=1, settings=JobConfig()), body=b"m"),
            "fedids/fleet/model",
        ),
        (
            SOC,
            TrainRequest(job=1, round=2, version=1, settings=JobConfig(), gateways=("a",), body=b"w"),
            "fedids/fleet/job",
        ),
        (SOC, JobEnd(job=1), "fedids/fleet/job"),
        (SOC, UpdateAck(job=1, round=2), "fedids/to/a/receipt"),
        (GATEWAY_A, RESPONSE, "fedids/from/a/update"),
        (GATEWAY_A, Heartbeat(sequence=1, version=0, epsilon=1, delta=1e-5), "fedids/from/a/heartbeat"),
    ],
)
def test_message_round_trips_on_its_topic(sender, message, topic):
    encoded = encode_signed_message(sender, message, recipient="a" if isinstance(message, UpdateAck) else "")
    assert encoded[0] == topic
    assert decode_signed_message(GATEWAY_A if sender is SOC else SOC, get_public_key, *encoded) == (
        sender.name,
        message,
    )


def test_encoding_matches_documented_layout():
    _, payload = encode_signed_message(GATEWAY_A, RESPONSE)
    length = int.from_bytes(payload[65:69])
    assert (payload[0], payload[69 + length :]) == (1, RESPONSE.body)
    assert json.loads(payload[69 : 69 + length]) == {"kind": "update", "job": 3, "round": 7}
    signed_data = f"fedids\0{SOC.public_key}\0message 1 fedids/from/a/update\0".encode() + payload[65:]
    Ed25519PublicKey.from_public_bytes(bytes.fromhex(GATEWAY_A.public_key)).verify(payload[1:65], signed_data)


def test_decode_rejects_any_bit_flip_or_truncation():
    topic, payload = encode_signed_message(GATEWAY_A, RESPONSE)
    for offset in range(len(payload)):
        assert get_rejection_reason(SOC, topic, payload[:offset] + bytes([payload[offset] ^ 1]) + payload[offset + 1 :])
        assert get_rejection_reason(SOC, topic, payload[:offset])


def test_decode_rejects_message_under_other_name_or_fleet():
    topic, payload = encode_signed_message(GATEWAY_A, RESPONSE)
    assert get_rejection_reason(SOC, "fedids/from/b/update", payload) is RejectionReason.INVALID_SIGNATURE
    assert get_rejection_reason(SOC, "fedids/from/c/update", payload) is RejectionReason.UNKNOWN_SENDER
    assert (
        get_rejection_reason(Identity.generate_for_soc(SOC.broker), topic, payload) is RejectionReason.INVALID_SIGNATURE
    )
    assert (
        get_rejection_reason(GATEWAY_B, *encode_signed_message(GATEWAY_A, ModelRelease(version=9)))
        is RejectionReason.INVALID_SIGNATURE
    )
    assert (
        get_rejection_reason(GATEWAY_B, *encode_signed_message(SOC, UpdateAck(job=1, round=1), recipient="a"))
        is RejectionReason.MALFORMED
    )


@pytest.mark.parametrize(
    "header",
    [
        b'{"kind": "release", "version": 9}',
        b'{"kind": "update", "job": 1}',
        b'{"kind": "update", "job": 1, "round": 99999999999999999999}',
        b"[" * 100_000,
        b"\xff",
    ],
    ids=["wrong kind", "missing field", "integer overflow", "nested", "binary"],
)
def test_decode_rejects_signed_malformed_header(header):
    assert (
        get_rejection_reason(SOC, "fedids/from/a/update", sign_header(GATEWAY_A, "fedids/from/a/update", header))
        is RejectionReason.MALFORMED
    )


@pytest.mark.parametrize("change", [{"sources": ["fe80::1%any text"]}, {"evidence": "x" * 501}, {"last_seen": 1 << 62}])
def test_decode_rejects_incident_report_out_of_bounds(change):
    topic, valid_report = "fedids/from/a/summaries", make_incident_report().model_dump(mode="json")
    valid_header, invalid = (
        json.dumps({"kind": "summaries", "batch": 1, "summaries": [report]})
        for report in (valid_report, valid_report | change)
    )
    assert decode_signed_message(SOC, get_public_key, topic, sign_header(GATEWAY_A, topic, valid_header.encode()))
    assert (
        get_rejection_reason(SOC, topic, sign_header(GATEWAY_A, topic, invalid.encode())) is RejectionReason.MALFORMED
    )


def test_batch_validation_stops_at_first_invalid_report_and_address():
    invalid = make_incident_report().model_dump(mode="json") | {"sources": [[]] * 9}
    with pytest.raises(ValidationError) as raised:
        MESSAGE_HEADER_ADAPTER.validate_json(json.dumps({"kind": "summaries", "batch": 1, "summaries": [invalid] * 9}))
    assert raised.value.error_count() == 1


def test_decode_ignores_unknown_header_fields():
    topic, header = "fedids/from/a/update", b'{"kind": "update", "job": 1, "round": 1, "rows": {"a": [5]}}'
    assert decode_signed_message(SOC, get_public_key, topic, sign_header(GATEWAY_A, topic, header)) == (
        "a",
        TrainResponse(job=1, round=1),
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rounds": 2}, None),
        ({"zzz\n": 1}, r"zzz\n is not a setting"),
        ({"privacy": {"zzz": 1}}, "privacy.zzz is not a setting"),
        ({"tuning": {"zzz": 1}}, "tuning.zzz is not a setting"),
        ({"method": "scaffold"}, "method must be"),
    ],
)
def test_lineage_allows_unknown_fields_but_job_settings_do_not(settings, reason):
    topic, origin = "fedids/fleet/model", {"job": 1, "version": 1, "settings": settings, "parent": 7}
    header = json.dumps({"kind": "release", "version": 2, "origin": origin}).encode()
    parsed = decode_signed_message(GATEWAY_A, get_public_key, topic, sign_header(SOC, topic, header))[1].origin.settings
    assert parsed.reason.startswith(reason) if reason else parsed == JobConfig(rounds=2)


def test_payload_ignores_unknown_arrays():
    arrays = {"number": 3, "weights": np.ones(2, np.float32), "bound": 0.5, "temperature": np.inf}
    assert TrainInstruction.from_bytes(pack_arrays(arrays)).round_number == 3


def test_wire_version_mismatch_is_reported_for_members_only():
    with pytest.raises(MessageRejectedError, match="a uses wire version 2 and this program uses wire version 1"):
        decode_signed_message(SOC, get_public_key, "fedids/from/a/update", b"\x02")
    assert get_rejection_reason(SOC, "fedids/from/stranger/update", b"\x02") is RejectionReason.UNKNOWN_SENDER


def test_decode_rejects_header_length_beyond_payload():
    header = b'{"kind": "update", "job": 1, "round": 1}'
    assert (
        get_rejection_reason(SOC, "fedids/from/a/update", sign_header(GATEWAY_A, "fedids/from/a/update", header, 999))
        is RejectionReason.MALFORMED
    )


def test_oversize_message_is_neither_encoded_nor_decoded():
    with pytest.raises(LimitExceededError, match="a message may take 1,990,000"):
        encode_signed_message(SOC, ModelRelease(version=1, body=bytes(MAX_MESSAGE_BYTES)))
    assert (
        get_rejection_reason(GATEWAY_A, "fedids/fleet/model", bytes(MAX_MESSAGE_BYTES + 1)) is RejectionReason.OVERSIZE
    )


@given(st.sampled_from(["fedids/from/a/update", "fedids/fleet/job", "fedids/from/soc/job"]) | st.text(), st.binary())
def test_decode_rejects_random_bytes(topic, random_bytes):
    assert get_rejection_reason(SOC, topic, b"\x01" + random_bytes * 20)


def decode_header(sender, topic, header):
    payload = sign_header(sender, topic, json.dumps(header).encode())
    return decode_signed_message(GATEWAY_A if sender is SOC else SOC, get_public_key, topic, payload)[1]


def test_python_field_name_is_not_a_second_spelling_in_header():
    topic, header = "fedids/from/a/heartbeat", {"kind": "heartbeat", "version": 1, "epsilon": 1, "delta": 1e-5}
    assert not decode_header(GATEWAY_A, topic, header | {"beat": 7, "trains": False}).training_enabled
    assert decode_header(GATEWAY_A, topic, header | {"beat": 7, "training_enabled": False}).training_enabled
    with pytest.raises(MessageRejectedError) as raised:
        decode_header(GATEWAY_A, topic, header | {"sequence": 7})
    assert raised.value.reason is RejectionReason.MALFORMED


@pytest.mark.parametrize(
    ("settings", "expected_type"),
    [
        ({"tuning": {"old_pace": 1}}, JobConfig),
        ({"hyperparameters": {"old_pace": 1}}, UnreadableSettings),
        ({JobConfig.model_fields["server_optimizer"].alias: "denoised-adam"}, JobConfig),
        ({"server_optimizer": "denoised-adam"}, UnreadableSettings),
    ],
)
def test_python_field_name_is_not_a_second_spelling_in_job_settings(settings, expected_type):
    header = {"kind": "invitation", "job": 1, "round": 1, "version": 1, "gateways": ["a"], "settings": settings}
    assert isinstance(decode_header(SOC, "fedids/fleet/job", header).settings, expected_type)


def test_rejection_reasons_keep_their_stored_values():
    assert ", ".join(RejectionReason) == (
        "oversize, misshapen, unknown sender, forged, stale, repeated, overrun, failed gate, other wire version"
    )
