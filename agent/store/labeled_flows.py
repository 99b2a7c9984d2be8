"""The gateway's labeled flows. One SQLite file holds them, the verdict log and the privacy ledger.

- A flow is stored once. Labeling it again, or a flow that overlaps it, changes its label and never its spending.
- A probable match (see `traffic_index`) never changes the stored flow. It is stored with its own label and features,
  and the two share a budget.
- A flow has the label of its latest verdict. When its last verdict is undone, it is deleted only if it is unspent.
- One transaction selects a round's flows, charges them and saves the update, and only saved bytes are ever sent. A
  crash therefore leaves all of that or none.
- A round is trained once. A repeated request gets the same bytes.
- Only flows that have spent budget are evicted.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent.store.bloom_filter import BloomFilter
from agent.store.fingerprints import compute_fingerprints, expand_to_adjacent_buckets
from agent.store.flow_origins import Precision, build_origins, compute_earliest_starts_us
from agent.store.flow_store_migrations import MIGRATIONS
from agent.store.privacy_ledger import BudgetUsage, PrivacyLedger, SavedUpdate
from agent.store.traffic_index import DURATION_INDEX, TrafficEntry, TrafficIndex, TrafficMatch, build_entries
from agent.store.verdict_log import VerdictLog, VerdictRecord
from common.class_labels import BENIGN, map_labels_to_outputs
from common.errors import LimitExceededError
from common.flows.feature_schema import FEATURE_NAMES
from common.packets.records import SECOND_US, RecordArray
from common.storage.database import Database, SqliteStore
from common.storage.state_directory import create_state_directory

FLOW_STORE_FILENAME = "flows.db"
UNLABELED = ""
UNDO_DEPTH = 8  # the number of labels kept for each flow

_IMPORT_PAGE_CACHE_KIB = 32 * 1024
_DEFAULT_VERDICT = VerdictRecord("import")
_TRAINING_ROW = np.dtype(
    [
        ("flow_id", "i8"),
        ("target", "i8"),
        ("is_benign", "?"),
        ("budget_id", "i8"),  # 0 unless the budget is shared
        ("features", f"V{4 * len(FEATURE_NAMES)}"),
    ]
)

# (features, class indices, previous client state) -> (payload, next client state)
TrainFunction = Callable[[NDArray[np.float32], NDArray[np.int64], bytes], tuple[bytes, bytes]]


class StoreFullError(LimitExceededError):
    """The new flows do not fit without evicting flows that no job has used."""


class LabeledBatch(NamedTuple):
    fingerprints: NDArray[np.int64]
    features: NDArray[np.float32]  # FEATURE_NAMES in the fedids dialect; NaN for a column that the source lacks
    labels: NDArray[np.str_]
    origins: RecordArray | None = None  # `flow_origins.ORIGIN`; None if only the fingerprints are known

    @classmethod
    def from_metered_flows(
        cls, flows: RecordArray, features: NDArray[np.float32], labels: NDArray[np.str_], source_index: int = 0
    ) -> "LabeledBatch":
        fingerprints = compute_fingerprints(flows)
        return cls(fingerprints, features, labels, build_origins(fingerprints, flows["timestamp"], source_index))

    def select_rows(self, mask: NDArray[np.bool_]) -> "LabeledBatch":
        origins = None if self.origins is None else self.origins[mask]
        return LabeledBatch(self.fingerprints[mask], self.features[mask], self.labels[mask], origins)


@dataclass(frozen=True)
class TrainingRequest:
    """The parameters of one training round."""

    fleet_id: str
    job: int
    round: int
    mu_squared: float  # charged to each flow that the round uses
    remaining_round_count: int  # a flow needs budget for all of these too, because the last rounds matter most
    classes: tuple[str, ...]
    columns: tuple[str, ...]


@dataclass
class InsertStats:
    verdict_id: int = 0
    new_counts: Counter[str] = field(default_factory=Counter)  # by label
    shared_budget_count: int = 0  # new flows that share the budget of a probable match
    inherited_count: int = 0  # new flows that are charged for rounds missing from the ledger
    existing_count: int = 0  # already stored; they take the new label
    relabeled_counts: Counter[str] = field(default_factory=Counter)  # existing flows, by their previous label
    preserved_count: int = 0  # already stored; they keep their attack label
    exhausted_count: int = 0  # skipped, because they match an evicted flow
    evicted_count: int = 0


class FlowStore(SqliteStore):
    def __init__(self, state_directory: Path, clock: Callable[[], float] = time.time) -> None:
        create_state_directory(state_directory)
        super().__init__(state_directory / FLOW_STORE_FILENAME, MIGRATIONS)
        self.verdict_log = VerdictLog(self._db)
        self._ledger = PrivacyLedger(self._db)
        self._clock = clock

    def add_flows(
        self,
        batches: Iterable[LabeledBatch],
        max_flows: int,
        verdict: VerdictRecord = _DEFAULT_VERDICT,
        *,
        suppression_signature: str | None = None,
        dry_run: bool = False,
    ) -> InsertStats:
        """Store `verdict` and all `batches` atomically. A verdict that already has a `verdict_id` gains the flows."""
        with self._enlarge_page_cache(), self._db.transaction():
            stats = InsertStats(verdict.verdict_id or self.verdict_log.record_verdict(verdict, suppression_signature))
            if self.verdict_log.is_undone(stats.verdict_id):
                return stats
            evicted_filter = BloomFilter(self._db.fetch_scalar("SELECT filter FROM evicted"))
            free_count = max(max_flows - self._ledger.count_unspent_flows(), 0)
            writer = _FlowWriter(self._db, evicted_filter, stats, bool(verdict.preserves_attacks), self._get_time_us())
            for batch in batches:
                writer.write_batch(batch)
                if stats.new_counts.total() > free_count:
                    raise StoreFullError(
                        f"the store holds {max_flows:,} flows and has room for {free_count:,} more, so nothing was "
                        "added; label fewer, run a job first, or raise store.max_flows"
                    )
            writer.finish_source()
            stats.evicted_count = self._evict_flows(max_flows, evicted_filter)
            self.verdict_log.increment_flow_count(stats.verdict_id, stats.new_counts.total() + stats.existing_count)
            if dry_run:
                self._db.execute("ROLLBACK")
        return stats

    @contextmanager
    def _enlarge_page_cache(self) -> Iterator[None]:
        """An import inserts at random keys, so its indexes should stay in memory while it runs."""
        previous_size = self._db.fetch_scalar("PRAGMA cache_size")
        self._db.execute(f"PRAGMA cache_size = -{_IMPORT_PAGE_CACHE_KIB}")
        try:
            yield
        finally:
            self._db.execute(f"PRAGMA cache_size = {previous_size}")

    def _evict_flows(self, max_flows: int, evicted_filter: BloomFilter) -> int:
        if flow_ids := self._ledger.evict_flows(max_flows):
            query = "SELECT fingerprint FROM flows WHERE id = ?"
            evicted_filter.add_fingerprints(np.array([self._db.fetch_scalar(query, each) for each in flow_ids]))
            self._db.execute("REPLACE INTO evicted VALUES (1, ?)", (evicted_filter.to_bytes(),))
            TrafficIndex(self._db).mark_evicted(flow_ids)
            for table in ("flows", "labels"):
                self._db.executemany(f"DELETE FROM {table} WHERE id = ?", zip(flow_ids))
        return len(flow_ids)

    def undo_verdicts(self, verdict_ids: Sequence[int], actor: str, dry_run: bool = False) -> Counter[str]:
        """Undo the verdicts, and count their flows by the label that remains."""
        remaining_labels: dict[int, str] = {}
        with self._db.transaction():
            for verdict_id in verdict_ids:
                self.verdict_log.mark_undone(verdict_id, actor)
                rows = self._db.execute("SELECT id FROM labels WHERE verdict = ?", (verdict_id,)).fetchall()
                self._db.execute("DELETE FROM labels WHERE verdict = ?", (verdict_id,))
                remaining_labels |= {flow_id: _update_effective_label(self._db, flow_id) for (flow_id,) in rows}
            deleted_ids = self._ledger.delete_unspent_flows(UNLABELED)
            TrafficIndex(self._db).delete_entries(deleted_ids)
            self._db.executemany("DELETE FROM flows WHERE id = ?", zip(deleted_ids))
            if dry_run:
                self._db.execute("ROLLBACK")
        return Counter(remaining_labels.values())

    def train_and_charge(self, request: TrainingRequest, mu_squared_limit: float, train: TrainFunction) -> None:
        """Train on the eligible flows, charge them and save the update, unless this round or a later one is saved.

        `train` is called even if no flow is eligible, because declining would reveal that to the SOC.
        """
        if not request.mu_squared > 0:
            raise ValueError(f"mu_squared must be positive, got {request.mu_squared}")
        with self._db.transaction():
            previous = self.get_last_update(request.fleet_id)
            if previous and (previous.job, previous.round) >= (request.job, request.round):
                return
            self._ledger.charge_missing_rounds(self._get_time_us())
            flow_ids, features, targets = self._select_training_flows(request, mu_squared_limit)
            self._ledger.charge_flows(flow_ids.tolist(), request.mu_squared)
            client_state = previous.client_state if previous and previous.job == request.job else b""
            payload, client_state = train(features, targets, client_state)
            total_mu_squared = request.mu_squared + (previous.total_mu_squared if previous else 0)
            update = SavedUpdate(request.job, request.round, payload, client_state, total_mu_squared)
            self._ledger.save_update(request.fleet_id, update)

    def _select_training_flows(
        self, request: TrainingRequest, mu_squared_limit: float
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
        """Return the ids, features and class indices of the eligible flows that have the job's classes and columns."""
        targets = map_labels_to_outputs(request.classes)
        required_mu_squared = request.mu_squared * (1 + max(request.remaining_round_count, 0))
        rows = np.fromiter(
            (
                (flow_id, targets[label], label == BENIGN, budget_id or 0, features)
                for flow_id, label, budget_id, features in self._ledger.iter_eligible_flows(
                    required_mu_squared, mu_squared_limit
                )
                if label in targets
            ),
            _TRAINING_ROW,
        )
        features = rows["features"][:, None].view("<f4")[:, [FEATURE_NAMES.index(name) for name in request.columns]]
        is_selected = np.isfinite(features).all(axis=1)
        # Of the flows that share a budget, use the oldest attack, or else the oldest benign flow.
        shared = np.flatnonzero(is_selected & (rows["budget_id"] != 0))
        shared = shared[np.argsort(rows["is_benign"][shared], kind="stable")]
        is_selected[np.delete(shared, np.unique(rows["budget_id"][shared], return_index=True)[1])] = False
        return rows["flow_id"][is_selected], features[is_selected], rows["target"][is_selected]

    def reconcile_spending(self, fleet_id: str, total_mu_squared: float, wait_for_lock: bool = True) -> None:
        """Record that the rounds trained for `fleet_id` have cost at least `total_mu_squared`.

        If `wait_for_lock` is False, this store raises StorageError from now on instead of waiting for another writer.
        """
        if not wait_for_lock:
            self._db.execute("PRAGMA busy_timeout = 0")
        self._ledger.reconcile_spending(fleet_id, total_mu_squared)

    def get_last_update(self, fleet_id: str) -> SavedUpdate | None:
        return self._ledger.get_last_update(fleet_id)

    def get_budget_usage(self, mu_squared_limit: float) -> list[BudgetUsage]:
        """A flow is eligible if it has spent less than `mu_squared_limit`. Evicted flows count as UNLABELED."""
        return self._ledger.get_budget_usage(mu_squared_limit, evicted_label=UNLABELED)

    def _get_time_us(self) -> int:
        return round(self._clock() * SECOND_US)


class _IncomingFlow(NamedTuple):
    fingerprints: list[int]  # its own, then those of the adjacent time buckets
    features: NDArray[np.float32]
    label: str
    entry: TrafficEntry
    is_in_evicted_filter: bool
    missing_round_charge: float


class _FlowWriter:
    """Deduplicates and stores the flows of one verdict, within one transaction, and counts the outcomes in `stats`."""

    def __init__(
        self, database: Database, evicted_filter: BloomFilter, stats: InsertStats, preserves_attacks: bool, now_us: int
    ) -> None:
        self._db = database
        self._ledger = PrivacyLedger(database)
        self._index = TrafficIndex(database)
        self._evicted_filter = evicted_filter
        self._stats = stats
        self._preserves_attacks = preserves_attacks
        self._now_us = now_us
        self._source_index = 0
        self._last_flow_id: int = database.fetch_scalar("SELECT max(id) FROM flows") or 0

    def write_batch(self, batch: LabeledBatch) -> None:
        if not len(batch.labels):
            return
        origins = build_origins(batch.fingerprints) if batch.origins is None else batch.origins
        if origins["source_index"][0] != self._source_index:
            self.finish_source()
            self._source_index = origins["source_index"][0]
        flows = list(self._iter_incoming_flows(batch, origins))
        # Runs of certainly new flows are inserted in bulk, which keeps the flow ids in input order.
        for is_new, run in groupby(zip(self._find_new_flows(flows), flows, strict=True), itemgetter(0)):
            if is_new:
                self._insert_flows([flow for _, flow in run])
            else:
                for _, flow in run:
                    self._write_flow(flow)

    def finish_source(self) -> None:
        self._index.finish_source()

    def _iter_incoming_flows(self, batch: LabeledBatch, origins: RecordArray) -> Iterator[_IncomingFlow]:
        fingerprints = expand_to_adjacent_buckets(batch.fingerprints)
        is_evicted = self._evicted_filter.contains_fingerprints(fingerprints.ravel()).reshape(fingerprints.shape)
        columns = (
            fingerprints.tolist(),
            batch.features.astype("<f4"),
            batch.labels.tolist(),
            build_entries(origins, batch.features, self._now_us),
            np.asarray(is_evicted.any(axis=1)).tolist(),
            self._ledger.compute_missing_round_charges(compute_earliest_starts_us(origins, self._now_us)).tolist(),
        )
        return map(_IncomingFlow._make, zip(*columns, strict=True))

    def _find_new_flows(self, flows: list[_IncomingFlow]) -> list[bool]:
        """Return a mask of the `flows` that certainly match nothing."""
        is_new = self._index.find_isolated([flow.entry for flow in flows])
        is_new &= [not flow.is_in_evicted_filter for flow in flows]
        # Equal fingerprints mean equal positions, except where a table's row is fingerprinted by its values.
        for index in np.flatnonzero(is_new & [flow.entry.precision != Precision.EXACT for flow in flows]).tolist():
            is_new[index] = self._find_duplicate(flows[index]) is None
        return is_new.tolist()

    def _find_duplicate(self, flow: _IncomingFlow) -> int | None:
        return self._db.fetch_scalar("SELECT id FROM flows WHERE fingerprint IN (?, ?, ?)", *flow.fingerprints)

    def _write_flow(self, flow: _IncomingFlow) -> None:
        duplicate_id = self._find_duplicate(flow)
        overlaps = self._index.find_overlaps(flow.entry)
        if duplicate_id:
            self._merge_duplicate(flow, duplicate_id, overlaps)
        elif overlaps:
            self._merge_overlaps(flow, overlaps)
        else:
            self._insert_unless_exhausted(flow, self._index.pair_probable_match(flow.entry))

    def _insert_unless_exhausted(self, flow: _IncomingFlow, probable_match: TrafficMatch | None) -> None:
        if flow.is_in_evicted_filter or (probable_match and probable_match.flow_id is None):
            self._stats.exhausted_count += 1
            return
        self._insert_flows([flow])
        if probable_match and probable_match.flow_id:
            self._ledger.share_budget(self._last_flow_id, probable_match.flow_id)
            self._stats.shared_budget_count += 1

    def _insert_flows(self, flows: list[_IncomingFlow]) -> None:
        rows = list(enumerate(flows, self._last_flow_id + 1))
        self._last_flow_id += len(flows)
        self._db.executemany(
            "INSERT INTO flows VALUES (?, ?, ?)",
            ((flow_id, flow.fingerprints[0], flow.features.tobytes()) for flow_id, flow in rows),
        )
        self._db.executemany(
            "INSERT INTO labels VALUES (?, ?, ?)",
            ((flow_id, self._stats.verdict_id, flow.label) for flow_id, flow in rows),
        )
        self._ledger.add_flows((flow_id, flow.label, flow.missing_round_charge) for flow_id, flow in rows)
        self._index.add_entries((flow_id, flow.entry) for flow_id, flow in rows)
        self._stats.new_counts.update(flow.label for flow in flows)
        self._stats.inherited_count += sum(flow.missing_round_charge > 0 for flow in flows)

    def _merge_duplicate(self, flow: _IncomingFlow, duplicate_id: int, overlaps: list[TrafficMatch]) -> None:
        """Relabel the stored flow with the same fingerprint, and any later parts of it from a split capture."""
        if flow.entry.precision < Precision.TABLE_TIME:
            self._index.pair_probable_match(flow.entry)  # so that a further equal row of this table counts as new
        part_ids = {match.flow_id for match in overlaps if match.precision == flow.entry.precision == Precision.EXACT}
        is_relabeled = self._relabel_flows({duplicate_id, *filter(None, part_ids)}, flow.label)
        if is_relabeled and flow.entry.precision != Precision.NO_ENDPOINTS:
            # Longer features must not cover traffic that is charged to another flow.
            is_only_overlap = all(match.flow_id == duplicate_id for match in overlaps)
            self._complete_features(duplicate_id, flow, may_lengthen=is_only_overlap)

    def _merge_overlaps(self, flow: _IncomingFlow, overlaps: list[TrafficMatch]) -> None:
        equal_matches = [match for match in overlaps if match.totals_hash == flow.entry.totals_hash]
        if not flow.entry.precision == overlaps[0].precision == Precision.EXACT:
            overlaps = equal_matches[:1] or overlaps  # a rounded time also overlaps the adjacent flows
        flow_ids = {match.flow_id for match in overlaps if match.flow_id}
        if not flow_ids:
            self._stats.exhausted_count += 1
        elif self._relabel_flows(flow_ids, flow.label) and len(overlaps) == len(equal_matches) == 1:
            self._complete_features(flow_ids.pop(), flow, may_lengthen=False)

    def _relabel_flows(self, flow_ids: set[int], label: str) -> bool:
        """Give `label` to the stored flows that match one incoming flow. Return False if an attack label is kept."""
        query = "SELECT label FROM ledger WHERE id = ?"
        previous_labels = {flow_id: self._db.fetch_scalar(query, flow_id) for flow_id in flow_ids}
        if self._preserves_attacks and {*previous_labels.values()} - {BENIGN, UNLABELED}:
            self._stats.preserved_count += 1
            return False
        inserted_count = 0
        for flow_id, previous_label in previous_labels.items():
            values = flow_id, self._stats.verdict_id, label
            inserted_count += self._db.execute("INSERT OR IGNORE INTO labels VALUES (?, ?, ?)", values).rowcount
            oldest = "SELECT verdict FROM labels WHERE id = ?1 ORDER BY verdict DESC LIMIT 1 OFFSET ?2"
            self._db.execute(f"DELETE FROM labels WHERE id = ?1 AND verdict = ({oldest})", (flow_id, UNDO_DEPTH))
            if previous_label not in (_update_effective_label(self._db, flow_id), UNLABELED):
                self._stats.relabeled_counts[previous_label] += 1
        self._stats.existing_count += inserted_count > 0
        return True

    def _complete_features(self, flow_id: int, flow: _IncomingFlow, may_lengthen: bool) -> None:
        """Replace the stored features if those of `flow` cover more columns or more time, and less of neither."""
        stored = np.frombuffer(self._db.fetch_scalar("SELECT features FROM flows WHERE id = ?", flow_id), "<f4")
        added_duration_us = flow.features[DURATION_INDEX] - stored[DURATION_INDEX]
        added_column_count = np.count_nonzero(np.isnan(stored)) - np.count_nonzero(np.isnan(flow.features))
        is_longer = may_lengthen and added_duration_us > 0 and added_column_count >= 0
        if is_longer or (added_duration_us == 0 and added_column_count > 0):
            self._db.execute("UPDATE flows SET features = ? WHERE id = ?", (flow.features.tobytes(), flow_id))
        if is_longer:
            self._index.add_entries([(flow_id, flow.entry)])


def _update_effective_label(database: Database, flow_id: int) -> str:
    """Set and return the label of the flow's latest verdict.

    A verdict with `preserves_attacks` ranks last, because an earlier attack verdict may reach the flow after it.
    """
    query = """
        SELECT labels.label FROM labels LEFT JOIN verdicts ON number = verdict WHERE id = ?
        ORDER BY coalesce(preserves_attacks, 0), verdict DESC LIMIT 1
    """
    label = database.fetch_scalar(query, flow_id) or UNLABELED
    database.execute("UPDATE ledger SET label = ? WHERE id = ?", (label, flow_id))
    return label
