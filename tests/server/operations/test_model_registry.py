import dataclasses

import numpy as np
import pytest

from common.errors import FedidsError
from common.federation.job_config import JobConfig
from common.messaging.messages import Heartbeat
from common.model.artifact import Model
from server.operations.jobs import submit_job
from server.operations.model_registry import publish_model, roll_back_model
from server.operations.status import get_soc_status
from server.store.gateways import MAX_VERSION_JUMP


def build_model_variant(variant):
    model = Model.load()
    return dataclasses.replace(model, aggregate_detector=model.aggregate_detector | {"variant": variant})


@pytest.fixture
def store(stores):
    publish_model(stores.soc, build_model_variant(1), "first", "ann")
    return stores.soc


def test_rollbacks_step_back_one_version_and_survive_restart(store):
    for variant in 2, 3:
        publish_model(store, build_model_variant(variant), "next", "ann")
    assert [roll_back_model(store, None, "bo") for _ in range(2)] == [4, 5]
    publish_model(store, build_model_variant(3), "next", "ann")
    assert [(record.restored_from, record.created_by) for record in store.list_model_versions()[3:]] == [
        (2, "bo"),
        (1, "bo"),
    ]
    assert Model.from_bytes(store.read_model_file(5)).id == build_model_variant(1).id
    for version, message in (None, "no earlier model"), (1, "is the live model"), (9, "no model version 9"):
        with pytest.raises(FedidsError, match=message):
            roll_back_model(store, version, "bo")


def test_publish_model_cancels_open_job(store):
    job_id = submit_job(store, JobConfig(), "ann")
    with pytest.raises(FedidsError, match="one job runs at a time"):
        submit_job(store, JobConfig(), "ann")
    publish_model(store, build_model_variant(2), "next", "bo")
    job = store.get_job(job_id)
    assert (job.state, job.outcome) == ("cancelled", "bo released model version 2 while it ran")


def test_restored_soc_skips_versions_and_job_ids_that_gateways_report(store):
    for name, reported_version in ("a", 7), ("b", 5), ("byzantine", 2 * MAX_VERSION_JUMP):
        store.add_gateway(name, "00" * 32)
        store.record_heartbeat(
            name, Heartbeat(sequence=1, version=reported_version, job=reported_version + 1, epsilon=1, delta=1e-5)
        )
    assert "run `ids-server rollback 1`" in get_soc_status(store.state_directory)["warnings"][0]
    assert (roll_back_model(store, 1, "bo"), submit_job(store, JobConfig(), "bo")) == (8, 9)
    publish_model(store, build_model_variant(2), "next", "ann")
    assert store.list_model_versions()[-1].version == 9
    assert roll_back_model(store, None, "bo") == 10
    assert store.list_model_versions()[-1].id == build_model_variant(1).id


def test_publish_model_rejects_incompatible_or_oversized_model(store):
    model = Model.load()
    oversized_weights = model.weights | {"padding": np.random.default_rng(0).random(600_000, np.float32)}
    for changes, message in ({"dialect": "nsl-kdd"}, "nsl-kdd tables"), ({"weights": oversized_weights}, "too large"):
        with pytest.raises(FedidsError, match=message):
            publish_model(store, dataclasses.replace(model, **changes), "the model", "ann")
    assert store.get_active_version() == 1
