"""Searching incidents, and recording verdicts on them."""

from typing import NamedTuple

from common.errors import NotFoundError
from server.operations.context import Operations
from server.store.incident_records import IncidentRecord
from server.store.incident_search import IncidentQuery
from server.store.verdicts import VerdictAction, VerdictRecord

BucketCount = tuple[int, str, int]  # the bucket's start in Unix seconds, an attack class, and its incident count


class IncidentNotFoundError(NotFoundError):
    """The requested incident was never reported, or has been evicted."""


class IncidentHistory(NamedTuple):
    record: IncidentRecord
    verdicts: list[VerdictRecord]  # oldest first


class IncidentOperations(Operations):
    def search_keys(self, query: IncidentQuery, limit: int, before: int | None = None) -> list[int]:
        """Return up to `limit` keys below `before` that match `query`, newest first."""
        return self._stores.incidents.search_keys(query, limit, before)

    def get_incidents(self, keys: list[int]) -> list[IncidentRecord]:
        return self._stores.incidents.get_incidents(keys)

    def search_incidents(self, query: IncidentQuery, limit: int) -> list[IncidentRecord]:
        return self.get_incidents(self.search_keys(query, limit))

    def get_incident(self, gateway: str, incident_id: str) -> IncidentHistory:
        if not (record := self._stores.incidents.get_incident(gateway, incident_id)):
            raise IncidentNotFoundError("There is no such incident. It may have been evicted from the full store.")
        return IncidentHistory(record, self._stores.incidents.list_verdicts(gateway, incident_id))

    def record_verdict(self, gateway: str, incident_id: str, action: VerdictAction, label: str | None) -> None:
        """Store the verdict, and queue it for `gateway`."""
        self._stores.incidents.record_verdict(gateway, incident_id, action, label, self.principal.actor)

    def count_incidents(self) -> int:
        return self._stores.incidents.count_incidents()

    def get_hourly_counts(self, since: float) -> list[BucketCount]:
        return self._stores.incidents.get_hourly_counts(since)

    def get_bucket_counts(self, keys: list[int], bucket_seconds: int) -> list[BucketCount]:
        return self._stores.incidents.get_bucket_counts(keys, bucket_seconds)

    def list_reporting_gateways(self) -> list[str]:
        return list(self._stores.incidents.get_counts_by_gateway())

    def list_attack_classes(self, limit: int) -> list[str]:
        """Return the classes of the stored incidents, most frequent first."""
        return list(self._stores.incidents.get_counts_by_kind(limit))

    def list_reclassified_labels(self, limit: int) -> list[str]:
        """Return the classes that verdicts have assigned, most frequent first."""
        return self._stores.incidents.list_reclassified_labels(limit)
