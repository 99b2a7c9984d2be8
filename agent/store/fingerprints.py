"""Flow fingerprints: the 64-bit keys by which the flow store deduplicates flows. Their values are stored."""

import hashlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from common.packets.records import RecordArray

FLOW_IDENTITY = np.dtype(
    [(f"{endpoint}_{part}", "<u8") for endpoint in ("src", "dst") for part in ("hi", "lo", "port")]
    + [("protocol", "<u8"), ("timestamp", "<i8")]
)
TIMESTAMP_BUCKET_US = 10_000  # two capture sockets on one link can timestamp the same packet differently

_BUCKET_STRIDE = np.int64(0x2545F4914F6CDD1D)  # added to a fingerprint for each bucket; odd, and so invertible
_ENDPOINT_BYTES = 24
_TIMESTAMP_BYTES = 8


def compute_fingerprints(flow_records: RecordArray) -> NDArray[np.int64]:
    """Hash each flow's two endpoints (in either order), its protocol and the time bucket of its first packet.

    A flow therefore has the same fingerprint in a capture, in a truncated copy of it and in its flow table.
    """
    packed = flow_records[list(FLOW_IDENTITY.names or ())].astype(FLOW_IDENTITY).tobytes()
    digests = []
    for offset in range(0, len(packed), FLOW_IDENTITY.itemsize):
        key = packed[offset : offset + FLOW_IDENTITY.itemsize - _TIMESTAMP_BYTES]
        source, destination = key[:_ENDPOINT_BYTES], key[_ENDPOINT_BYTES : 2 * _ENDPOINT_BYTES]
        digests.append(_compute_digest(*sorted((source, destination)), key[2 * _ENDPOINT_BYTES :]))
    buckets = flow_records["timestamp"] // TIMESTAMP_BUCKET_US
    return np.frombuffer(b"".join(digests), "<i8") + buckets * _BUCKET_STRIDE


def compute_positions(fingerprints: NDArray[np.int64]) -> NDArray[np.int64]:
    """Divide by `_BUCKET_STRIDE` modulo 2⁶⁴, which gives a hash of the connection plus the flow's time bucket."""
    return fingerprints * np.uint64(pow(int(_BUCKET_STRIDE), -1, 1 << 64)).astype(np.int64)


def expand_to_adjacent_buckets(fingerprints: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a row for each fingerprint: itself, then its values one bucket earlier and later. All are one flow."""
    return fingerprints[:, None] + np.array([0, -_BUCKET_STRIDE, _BUCKET_STRIDE])


class FeatureFingerprinter:
    """Fingerprints the rows of one table by their values, for rows that lack endpoints or an ISO 8601 timestamp.

    Distinct flows often have equal values, as in a scan, so the hash includes each row's occurrence number.
    """

    def __init__(self) -> None:
        self._occurrence_counts: Counter[bytes] = Counter()

    def compute_fingerprints(
        self, features: NDArray[np.float32], positions: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        """A nonzero element of `positions` is hashed too, which separates equal rows of different connections."""
        digests = []
        salts = [0] * len(features) if positions is None else positions.tolist()
        for row, salt in zip(features.astype("<f4"), salts, strict=True):
            row_digest = _compute_digest(row.tobytes(), b"%d" % salt if salt else b"")
            self._occurrence_counts[row_digest] += 1
            digests.append(_compute_digest(row_digest, b"%d" % self._occurrence_counts[row_digest]))
        return np.frombuffer(b"".join(digests), "<i8")


def _compute_digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()
