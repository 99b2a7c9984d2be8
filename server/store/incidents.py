"""Opens incidents.db, and ingests the gateways' incident reports into its records and its event log."""

import time
from pathlib import Path

from common.events.incident_report import IncidentReport
from server.store.incident_events import IncidentEventStore
from server.store.incident_migrations import MIGRATIONS
from server.store.incident_records import (
    IncidentRecord,
    IncidentRecordStore,
)
from server.store.incident_search import TriageStatus
from server.store.verdicts import VerdictStore

INCIDENTS_DB_FILE = "incidents.db"
MAX_INCIDENTS = 2_000_000
_CACHE_SIZE_KIB = 32_000  # incident ids arrive in random order, so inserts touch the whole index


class IncidentStore(VerdictStore, IncidentRecordStore, IncidentEventStore):
    """All tables of incidents.db on one connection, so that a transaction can span them."""

    def __init__(self, state_directory: Path, capacity: int = MAX_INCIDENTS) -> None:
        super().__init__(state_directory / INCIDENTS_DB_FILE, MIGRATIONS)
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_SIZE_KIB}")
        self._capacity = capacity

    def add_report(self, gateway: str, report: IncidentReport, now: float | None = None) -> bool:
        """Store `report` and append an event. Return False, and change nothing, if it is a duplicate.

        A report that supersedes a stored one keeps that incident's key and verdicts. At capacity, a new incident
        evicts the oldest one of the gateway that has the most.
        """
        with self.transaction():
            existing = self.get_incident(gateway, report.id)
            if existing is None:
                if self.count_incidents() >= self._capacity:
                    self._evict_incident()
                key = self._find_unused_key(now or time.time())
                self._insert_incident(IncidentRecord(key, gateway, TriageStatus.UNTRIAGED, None, report))
            elif _supersedes_report(report, existing.report):
                self._replace_incident(existing, existing._replace(report=report))
            else:
                return False
            self.append_event(gateway, report, is_revision=existing is not None and existing.report.state == "closed")
            return True

    def _evict_incident(self) -> None:
        incident = self._find_eviction_candidate()
        self._delete_incident(incident)
        self._delete_verdicts(incident.gateway, incident.report.id)


def _supersedes_report(new: IncidentReport, stored: IncidentReport) -> bool:
    """A closing report supersedes the opening report, and any closing report with fewer packets.

    A gateway closes an incident again, with more packets, when it rereads a capture file that has grown.
    """
    return new.state == "closed" and (stored.state == "open" or new.packets > stored.packets)
