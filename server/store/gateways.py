"""Enrolled gateways in soc.db: their keys, certificates, last heartbeats and privacy spending."""

import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from common.messaging.messages import DUPLICATE_EXPIRY_SECONDS, HEARTBEAT_INTERVAL_SECONDS, Heartbeat
from common.privacy.accounting import compute_epsilon, compute_mu_squared
from common.storage.database import SqliteStore

SENSOR_FIELDS = ("receiving_packets", "link_up", "packet_rate")
MAX_VERSION_JUMP = 10_000  # how far a heartbeat can advance the SOC's model version or job id
_OFFLINE_AFTER_HEARTBEAT_COUNT = 3
_GATEWAY_COLUMNS = (  # in the order of GatewayRecord's fields
    "name, revoked, seen, heard, dropped, announced_cost, max_cost_limit, duplicate_detected_at, wire_version"
)
_compute_epsilon_cached = lru_cache(4096)(compute_epsilon)  # most gateways of a fleet have spent the same μ²


def is_duplicate_recent(detected_at: float | None, now: float) -> bool:
    return detected_at is not None and abs(now - detected_at) < DUPLICATE_EXPIRY_SECONDS


class GatewayRecord(NamedTuple):
    name: str
    is_revoked: bool
    last_seen_at: float | None  # by the SOC's clock
    last_heartbeat: Heartbeat | None
    last_drop_at: float | None  # when a heartbeat last reported newly dropped packets
    announced_mu_squared: float = 0  # its spending if it sent an update in every round for which it was selected
    max_mu_squared_limit: float = 0  # the highest limit that it has reported; no flow spends more
    duplicate_detected_at: float | None = None
    wire_version: int | None = None  # of its latest message, if that is not the SOC's

    @property
    def is_online(self) -> bool:
        if self.is_revoked or self.last_heartbeat is None or self.last_seen_at is None:
            return False
        timeout_seconds = _OFFLINE_AFTER_HEARTBEAT_COUNT * HEARTBEAT_INTERVAL_SECONDS
        return not self.last_heartbeat.is_stopping and abs(time.time() - self.last_seen_at) < timeout_seconds

    @property
    def has_duplicate(self) -> bool:
        """Whether two processes have recently used this gateway's bundle at once."""
        return is_duplicate_recent(self.duplicate_detected_at, time.time())

    @property
    def epsilon_spent(self) -> float:
        """An upper bound for any of its flows, which includes the rounds that no heartbeat has reported yet."""
        if not (heartbeat := self.last_heartbeat):
            return 0.0
        current_limit = compute_mu_squared(heartbeat.epsilon, heartbeat.delta)
        mu_squared = min(
            max(self.announced_mu_squared, heartbeat.mu_squared_spent), max(self.max_mu_squared_limit, current_limit)
        )
        epsilon = _compute_epsilon_cached(mu_squared, heartbeat.delta)
        if mu_squared <= current_limit:  # the round trip through μ² must not exceed the limit by a rounding error
            epsilon = min(epsilon, heartbeat.epsilon)
        return max(epsilon, heartbeat.epsilon_spent)

    @property
    def certificate_expires_at(self) -> int | None:
        """The expiry of the certificate that the gateway reports using, which may not be the latest one issued."""
        return self.last_heartbeat.certificate_expires if self.last_heartbeat else None

    def get_sensor_status(self) -> dict[str, Any]:
        """Return the SENSOR_FIELDS. A value is None if the gateway is offline or does not report it."""
        heartbeat = self.last_heartbeat if self.is_online else None
        return {field: heartbeat and getattr(heartbeat, field) for field in SENSOR_FIELDS}


class CertificateRecord(NamedTuple):
    serial: str  # hexadecimal
    name: str
    expires_at: int
    pem: str


class GatewayStore(SqliteStore):
    """The `gateways` and `certificates` tables."""

    def add_gateway(self, name: str, public_key: str) -> None:
        """Enroll a gateway, and revoke any earlier key and certificates of `name`."""
        self.mark_revoked(name)
        self._db.execute("REPLACE INTO gateways (name, public_key) VALUES (?, ?)", (name, public_key))

    def mark_revoked(self, name: str) -> None:
        for table in ("gateways", "certificates"):
            self._db.execute(f"UPDATE {table} SET revoked = 1 WHERE name = ?", (name,))

    def get_public_key(self, name: str) -> str | None:
        """Return None if `name` is not enrolled, or is revoked."""
        return self._db.fetch_scalar("SELECT public_key FROM gateways WHERE name = ? AND NOT revoked", name)

    def get_gateway(self, name: str) -> GatewayRecord | None:
        return next(iter(self._select_gateways("WHERE name = ?", name)), None)

    def list_gateways(self) -> list[GatewayRecord]:
        return self._select_gateways("ORDER BY name")

    def record_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        gateway, now = self.get_gateway(name), time.time()
        previous_drop_count = gateway.last_heartbeat.dropped_packet_count if gateway and gateway.last_heartbeat else 0
        if heartbeat.dropped_packet_count not in (0, previous_drop_count):
            self._db.execute("UPDATE gateways SET dropped = ? WHERE name = ?", (now, name))
        self._db.execute(
            "UPDATE gateways SET seen = ?, heard = ?, max_cost_limit = max(max_cost_limit, ?), wire_version = NULL "
            "WHERE name = ?",
            (now, heartbeat.model_dump_json(), compute_mu_squared(heartbeat.epsilon, heartbeat.delta), name),
        )

    def set_duplicate_detected_at(self, name: str, timestamp: float | None) -> None:
        self._db.execute("UPDATE gateways SET duplicate_detected_at = ? WHERE name = ?", (timestamp, name))

    def set_wire_version(self, name: str, version: int) -> None:
        """Record a wire version mismatch. The gateway's next accepted heartbeat clears it."""
        self._db.execute("UPDATE gateways SET wire_version = ? WHERE name = ?", (version, name))

    def add_certificate(self, certificate: CertificateRecord) -> None:
        self._db.execute("INSERT INTO certificates (serial, name, expires, pem) VALUES (?, ?, ?, ?)", certificate)

    def get_latest_certificate(self, name: str) -> CertificateRecord | None:
        query = "SELECT serial, name, expires, pem FROM certificates WHERE name = ? AND NOT revoked"
        row = self._db.execute(f"{query} ORDER BY expires DESC LIMIT 1", (name,)).fetchone()
        return CertificateRecord(*row) if row else None

    def list_revoked_serials(self) -> list[str]:
        return [serial for (serial,) in self._db.execute("SELECT serial FROM certificates WHERE revoked")]

    def _select_gateways(self, clause: str, *parameters: Any) -> list[GatewayRecord]:
        rows = self._db.execute(f"SELECT {_GATEWAY_COLUMNS} FROM gateways {clause}", parameters)
        return [
            GatewayRecord(name, bool(revoked), seen_at, heartbeat and Heartbeat.model_validate_json(heartbeat), *rest)
            for name, revoked, seen_at, heartbeat, *rest in rows
        ]

    # For the model and job stores.

    def _compute_next_id(self, heartbeat_field: Literal["version", "job"], last_stored_id: int) -> int:
        """Return a model version or job id above `last_stored_id` and above those in the gateways' heartbeats.

        Gateways accept only increasing ids, and have seen higher ones than a store that was restored from a backup.
        """
        reported_id = f"json_extract(heard, '$.{heartbeat_field}')"
        query = f"SELECT max({reported_id}) FROM gateways WHERE NOT revoked AND {reported_id} <= ?"
        return max(last_stored_id, self._db.fetch_scalar(query, last_stored_id + MAX_VERSION_JUMP) or 0) + 1

    def _charge_gateways(self, names: Iterable[str], mu_squared: float) -> None:
        """Add `mu_squared` to each gateway's announced spending, or to its reported spending if that is higher."""
        self._db.executemany(
            "UPDATE gateways "
            "SET announced_cost = max(announced_cost, ifnull(json_extract(heard, '$.cost'), 0)) + ? WHERE name = ?",
            ((mu_squared, name) for name in names),
        )
