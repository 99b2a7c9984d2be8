"""The privacy that each labeled flow has spent, and the last update saved for each fleet.

Spending is μ² of Gaussian differential privacy, which adds up across rounds and jobs. The invariants:

- A flow's spending never decreases, and a round uses only flows whose remaining budget covers it.
- Flows that may be the same traffic share a budget. The later one inherits the spending of the earlier, and a round
  uses at most one of them and charges all.
- An evicted flow counts as exhausted, and its spending remains in a high-water mark.
- If rounds are missing from the ledger, as after a restore from backup, every flow stored by the next round is
  charged for them in full. So is every flow that is stored later and may have been captured before that round.

The ledger is in the flow store's database, and its methods run within the flow store's transactions.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.storage.database import Database


class SavedUpdate(NamedTuple):
    job: int
    round: int
    payload: bytes
    client_state: bytes  # kept for the job's next round
    total_mu_squared: float  # of all rounds for this fleet; it is independent of the flows, so the SOC may know it


class BudgetUsage(NamedTuple):
    label: str
    flow_count: int
    eligible_count: int
    max_mu_squared_spent: float


class EligibleFlow(NamedTuple):
    flow_id: int
    label: str
    budget_id: int | None  # None unless the budget is shared
    features: bytes


class PrivacyLedger:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add_flows(self, flows: Iterable[tuple[int, str, float]]) -> None:
        """Insert (flow id, label, μ² spent) rows."""
        self._db.executemany("INSERT INTO ledger VALUES (?, ?, ?, NULL)", flows)

    def share_budget(self, new_flow_id: int, stored_flow_id: int) -> None:
        """Add `new_flow_id` to the budget of `stored_flow_id`, whose spending it inherits."""
        query = "SELECT budget_id, spent FROM ledger WHERE id = ?"
        budget_id, spent = self._db.execute(query, (stored_flow_id,)).fetchone()
        if budget_id is None:
            budget_id = 1 + (self._db.fetch_scalar("SELECT max(budget_id) FROM ledger WHERE budget_id NOT NULL") or 0)
        self._db.execute(
            "UPDATE ledger SET budget_id = ?, spent = max(spent, ?) WHERE id IN (?, ?)",
            (budget_id, spent, new_flow_id, stored_flow_id),
        )

    def iter_eligible_flows(self, required_mu_squared: float, mu_squared_limit: float) -> Iterator[EligibleFlow]:
        """Yield the flows that can spend `required_mu_squared` more, oldest first."""
        query = "SELECT id, label, budget_id, features FROM ledger JOIN flows USING (id) WHERE spent + ? <= ?"
        return map(
            EligibleFlow._make, self._db.execute(f"{query} ORDER BY id", (required_mu_squared, mu_squared_limit))
        )

    def charge_flows(self, flow_ids: Iterable[int], mu_squared: float) -> None:
        """Charge each flow and all that share its budget. No two of `flow_ids` may share one."""
        query = """
            UPDATE ledger SET spent = spent + ?1
            WHERE id = ?2 OR budget_id = (SELECT budget_id FROM ledger WHERE id = ?2)
        """
        self._db.executemany(query, ((mu_squared, flow_id) for flow_id in flow_ids))

    def count_unspent_flows(self) -> int:
        return self._db.fetch_scalar("SELECT count(*) FROM ledger WHERE spent = 0")

    def evict_flows(self, max_flows: int) -> list[int]:
        """Remove spent flows until `max_flows` remain, most spent and then oldest first, and return their ids."""
        excess_count = self._db.fetch_scalar("SELECT count(*) FROM ledger") - max_flows
        if excess_count <= 0:
            return []
        query = "SELECT id, spent FROM ledger WHERE spent ORDER BY spent DESC, id LIMIT ?"
        spending = dict(self._db.execute(query, (excess_count,)))
        max_spent = max(spending.values(), default=0)
        self._db.execute("UPDATE evicted_spending SET max_mu_squared = max(max_mu_squared, ?)", (max_spent,))
        self._db.executemany("DELETE FROM ledger WHERE id = ?", zip(spending))
        return list(spending)

    def delete_unspent_flows(self, label: str) -> list[int]:
        """Remove the flows with `label` that have spent nothing, and return their ids."""
        query = "SELECT id FROM ledger WHERE label = ? AND spent = 0"
        flow_ids = [flow_id for (flow_id,) in self._db.execute(query, (label,))]
        self._db.executemany("DELETE FROM ledger WHERE id = ?", zip(flow_ids))
        return flow_ids

    def get_budget_usage(self, mu_squared_limit: float, evicted_label: str) -> list[BudgetUsage]:
        """Return the usage of each label, largest first. Evicted flows' spending counts toward `evicted_label`."""
        query = """
            SELECT label, sum(is_stored), sum(is_stored AND spent + ?2 < ?1), max(spent) + ?2 FROM (
                SELECT label, spent, 1 AS is_stored FROM ledger
                UNION ALL SELECT ?3, max_mu_squared, 0 FROM evicted_spending WHERE max_mu_squared > 0
            ) GROUP BY label ORDER BY 2 DESC, 1
        """
        parameters = mu_squared_limit, self._get_uncharged_mu_squared(), evicted_label
        return [BudgetUsage(*row) for row in self._db.execute(query, parameters)]

    def get_last_update(self, fleet_id: str) -> SavedUpdate | None:
        query = "SELECT job, round, upload, memory, cost FROM answers WHERE fleet = ?"
        row = self._db.execute(query, (fleet_id,)).fetchone()
        return SavedUpdate(*row) if row else None

    def save_update(self, fleet_id: str, update: SavedUpdate) -> None:
        self._db.execute("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, 0)", (fleet_id, *update))

    def reconcile_spending(self, fleet_id: str, total_mu_squared: float) -> None:
        """Raise the fleet's total to `total_mu_squared`, and record the difference as uncharged."""
        self._db.execute(
            "INSERT INTO answers VALUES (?1, 0, 0, x'', x'', ?2, ?2) "
            "ON CONFLICT DO UPDATE SET cost = ?2, owed = owed + ?2 - cost WHERE cost < ?2",
            (fleet_id, total_mu_squared),
        )

    def charge_missing_rounds(self, now_us: int) -> None:
        """Charge every stored flow for the missing rounds. Call it just before a round, after any repeated import.

        The charge is not capped at the current limit, because the limit may have been higher during those rounds.
        """
        if mu_squared := self._get_uncharged_mu_squared():
            self._db.execute("UPDATE ledger SET spent = spent + ?", (mu_squared,))
            self._db.execute("INSERT INTO missing_rounds VALUES (?, ?)", (now_us, mu_squared))
            self._db.execute("UPDATE answers SET owed = 0")

    def compute_missing_round_charges(self, earliest_starts_us: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the μ² that each new flow may have spent in missing rounds."""
        charges = np.zeros(len(earliest_starts_us))
        for charged_at, mu_squared in self._db.execute("SELECT charged_at, mu_squared FROM missing_rounds"):
            charges[earliest_starts_us <= charged_at] += mu_squared
        return charges

    def _get_uncharged_mu_squared(self) -> float:
        return self._db.fetch_scalar("SELECT total(owed) FROM answers")
