"""The audit log of verdicts. It is in the flow store's database, so a verdict and its labels commit together."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from common.errors import LimitExceededError
from common.storage.database import Database

MAX_SUPPRESSION_RULES = 1000
VERDICT_RETENTION_COUNT = 10_000  # an older verdict is kept only while it labels a flow or affects a suppression rule

# In the order of the fields of `VerdictRecord`.
_COLUMNS = (
    "action, label, subject, by, given, incident, selection, until, seen, from_soc, number, flows, undone_by, "
    "preserves_attacks"
)

VerdictAction = Literal["confirm", "dismiss", "rename", "label", "import"]


class VerdictRecord(NamedTuple):
    action: VerdictAction
    label: str = ""  # empty if the imported files contain the labels
    description: str = ""
    actor: str = ""
    created_at: int = 0  # µs since 1970
    incident_id: str | None = None
    flow_filter_json: str | None = None  # the `FlowFilter` that selects buffered flows
    until: int | None = None  # that filter's end time
    last_flow_id: int = 0  # the flow buffer's newest flow at `created_at`
    is_from_soc: bool = False
    verdict_id: int = 0  # 0 until it is recorded
    flow_count: int = 0
    undone_by: str | None = None
    preserves_attacks: bool = False  # set for a benign verdict that must not overwrite attack labels


class VerdictLog:
    def __init__(self, database: Database) -> None:
        self._db = database

    def record_verdict(self, verdict: VerdictRecord, suppression_signature: str | None = None) -> int:
        """Insert `verdict` and a dismissal's `suppression_signature`, within a transaction. Return the new id."""
        values = verdict._asdict() | {"verdict_id": None}
        query = f"INSERT INTO verdicts ({_COLUMNS}) VALUES ({', '.join(f':{name}' for name in values)})"
        verdict_id = self._db.execute(query, values).lastrowid or 0
        if suppression_signature:
            self._db.execute("INSERT INTO dismissals VALUES (?, ?)", (verdict_id, suppression_signature))
            if len(self.list_active_dismissals()) > MAX_SUPPRESSION_RULES:
                raise LimitExceededError(
                    f"{MAX_SUPPRESSION_RULES:,} dismissals are in force; undo some, or use `allow` rules"
                )
        if verdict_id % VERDICT_RETENTION_COUNT == 0:
            self._delete_unreferenced_verdicts(max_verdict_id=verdict_id - VERDICT_RETENTION_COUNT)
        return verdict_id

    def increment_flow_count(self, verdict_id: int, increment: int) -> None:
        self._db.execute("UPDATE verdicts SET flows = flows + ? WHERE number = ?", (increment, verdict_id))

    def mark_undone(self, verdict_id: int, actor: str) -> None:
        self._db.execute("UPDATE verdicts SET undone_by = ? WHERE number = ?", (actor, verdict_id))
        self._db.execute("DELETE FROM dismissals WHERE verdict = ?", (verdict_id,))

    def is_undone(self, verdict_id: int) -> bool:
        return bool(self._db.fetch_scalar("SELECT undone_by IS NOT NULL FROM verdicts WHERE number = ?", verdict_id))

    def list_verdicts(self) -> list[VerdictRecord]:
        return self._select_verdicts("1")

    def list_verdicts_after(self, verdict_id: int) -> list[VerdictRecord]:
        return self._select_verdicts("number > ?", verdict_id)

    def list_active_verdicts(self, incident_ids: Iterable[str], since: int | None = None) -> list[VerdictRecord]:
        """Return the verdicts, except undone ones, that are on `incident_ids` or whose filter extends to `since`."""
        condition = "undone_by IS NULL AND (incident IN (SELECT value FROM json_each(?)) OR until >= ?)"
        return self._select_verdicts(condition, json.dumps([*incident_ids]), since)

    def list_active_dismissals(self) -> list[VerdictRecord]:
        """Return the dismissals that no later verdict on the same incident supersedes."""
        later_verdicts = """
            SELECT 1 FROM verdicts AS later
            WHERE later.incident = verdicts.incident AND later.number > verdicts.number AND later.undone_by IS NULL
        """
        return self._select_verdicts(f"number IN (SELECT verdict FROM dismissals) AND NOT EXISTS ({later_verdicts})")

    def get_suppression_signature(self, verdict_id: int) -> str | None:
        return self._db.fetch_scalar("SELECT pattern FROM dismissals WHERE verdict = ?", verdict_id)

    @property
    def data_version(self) -> int:
        """A value that changes when another connection writes to the database."""
        return self._db.fetch_scalar("PRAGMA data_version")

    def _select_verdicts(self, condition: str, *parameters: object) -> list[VerdictRecord]:
        rows = self._db.execute(f"SELECT {_COLUMNS} FROM verdicts WHERE {condition} ORDER BY number", parameters)
        return [VerdictRecord(*row) for row in rows]

    def _delete_unreferenced_verdicts(self, max_verdict_id: int) -> None:
        self._db.execute(
            "DELETE FROM verdicts WHERE number <= ? AND number NOT IN (SELECT verdict FROM labels) "
            "AND number NOT IN (SELECT verdict FROM dismissals) AND (incident IS NULL OR undone_by IS NOT NULL "
            "OR incident NOT IN (SELECT incident FROM dismissals JOIN verdicts ON number = verdict))",
            (max_verdict_id,),
        )
