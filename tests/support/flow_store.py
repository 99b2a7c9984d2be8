"""Factories for tests of the flow store. Every feature of a flow holds its number, which identifies it in training."""

import os

import numpy as np

from agent.store.fingerprints import FLOW_IDENTITY
from agent.store.labeled_flows import LabeledBatch, TrainingRequest
from common.flows.feature_schema import FEATURE_NAMES

START_US = 1_700_000_000_123_456


def make_batch(numbers, label="benign"):
    """Return unrelated flows that are known only by their fingerprints."""
    numbers = np.array(numbers, np.int64)
    features = np.repeat(numbers[:, None], len(FEATURE_NAMES), axis=1).astype(np.float32)
    return LabeledBatch(numbers * np.int64(-0x61C8864680B583EB), features, np.full(len(numbers), label))


def make_connection_batch(numbers, starts_us, label="benign", connection=1):
    """Return metered flows of one connection. A flow's number is also its duration in µs."""
    records = np.full(len(numbers), connection, FLOW_IDENTITY)
    records["timestamp"] = starts_us
    batch = make_batch(numbers, label)
    return LabeledBatch.from_metered_flows(records, batch.features, batch.labels)


def make_request(job=1, round=1, mu_squared=1.0, remaining_round_count=0, fleet_id="soc"):
    classes, columns = ("benign", "dos"), ("flow_duration", "idle_max")
    return TrainingRequest(fleet_id, job, round, mu_squared, remaining_round_count, classes, columns)


def train_round(store, limit=1, **request_fields):
    """Return the numbers of the flows that the round trained on, or None if it did not train."""
    calls = []

    def train(features, targets, client_state):
        calls.append(features[:, 0].astype(int).tolist())
        return os.urandom(8), b"state"

    store.train_and_charge(make_request(**request_fields), limit, train)
    return calls[0] if calls else None


def get_spending(store, limit=1):
    return {usage.label: usage.max_mu_squared_spent for usage in store.get_budget_usage(limit)}
