"""Complete jobs, through the functions and serialized payloads that the services use."""

import dataclasses

import numpy as np
import pytest

from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate
from common.learning.adapter import Adapter
from common.learning.client_update import build_personalized_model, train_serialized_round
from common.model.artifact import Model
from common.model.inference import Predictor
from common.model.validation import find_regression
from common.privacy.gaussian_mechanism import SecureRandom
from server.federation.job import FederatedJob
from server.federation.phases import JobFinished, RoundOpen
from tests.support import toy_model


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    rng = SecureRandom(np.random.default_rng(0).bytes)
    monkeypatch.setattr("common.learning.client_update.SecureRandom", lambda: rng)


def run_job(model, job, gateways, flipped=()):
    federated_job, client_states = FederatedJob(Adapter.from_model(model, job), job, list(gateways), now=0, seed=0), {}
    excluded_clients = set()
    while isinstance(job_state := federated_job.state, RoundOpen):
        excluded_clients.update(federated_job.strategy.excluded_clients)
        for name in job_state.selected_clients:
            rows, names = gateways[name]
            labels = list(map(job.get_output_classes(model).index, names))
            update_bytes, client_states[name] = train_serialized_round(
                model, job, job_state.instruction.to_bytes(), rows, labels, client_states.get(name)
            )
            update = ClientUpdate.from_bytes(update_bytes)
            federated_job.receive_update(
                name,
                dataclasses.replace(update, model_delta=-50 * update.model_delta) if name in flipped else update,
                0,
            )
    assert isinstance(job_state, JobFinished)
    assert excluded_clients == set(flipped)
    return federated_job.build_result_model(model), client_states


def compute_min_confident_recall(model):
    """Return the minimum, over classes, of the fraction of new flows given their class with probability above 0.6."""
    scores = (
        Predictor(model).predict_probabilities(toy_model.generate_flows(99, **{name: 500})[0])[:, index]
        for index, name in enumerate(model.classes)
    )
    return min(np.mean(score > 0.6) for score in scores)


def make_gateways_with_one_holder(attack):
    return {
        "a": toy_model.generate_flows(1, benign=500, **{attack: 2000}),
        "b": toy_model.generate_flows(2, benign=500),
        "c": toy_model.generate_flows(3),
    }


def test_class_held_by_one_gateway_is_learned_and_survives_later_jobs():
    initial_model, job = toy_model.get_trained_model(), JobConfig(add_classes=["Worm"])
    result, client_states = run_job(initial_model, job, make_gateways_with_one_holder("worm"))
    assert result.classes == ("benign", "dos", "worm")
    for model in (
        result,
        *(build_personalized_model(initial_model, job, result, state) for state in client_states.values()),
    ):
        assert compute_min_confident_recall(model) > 0.95
        assert find_regression(model, initial_model) is None
    result, _ = run_job(result, JobConfig(add_classes=["miner"]), make_gateways_with_one_holder("miner"))
    result, _ = run_job(result, JobConfig(), {"b": toy_model.generate_flows(4, benign=2000)})
    assert compute_min_confident_recall(result) > 0.95
    assert set(result.public_labels) == {0, 1, 2, 3}  # so validation covers the added classes too


@pytest.mark.parametrize(
    "settings", [{"rounds": 1}, {"rounds": 2}, {"rounds": 3}, {"privacy": {"epsilon": 0.1}}], ids=str
)
def test_short_or_noisy_job_passes_validation(settings):
    initial_model = Model.load()
    benign = initial_model.public_rows[initial_model.public_labels == 0][:500] * 2
    result, _ = run_job(
        initial_model, JobConfig(add_classes=["worm"], **settings), {"a": (benign, ["benign"] * len(benign))}
    )
    assert find_regression(result, initial_model) is None


def test_existing_class_lr_scale_damps_only_existing_classes():
    def compute_class_differences(lr_scale):
        job = JobConfig(
            add_classes=["worm"], rounds=1, hyperparameters={"old_pace": lr_scale, "rehearsal": 0, "public_steps": 0}
        )
        federated_job = FederatedJob(Adapter.from_model(toy_model.get_trained_model(), job), job, ["a"], now=0, seed=0)
        delta = np.arange(federated_job.adapter.parameter_count, dtype=np.float32)
        federated_job.receive_update(
            "a",
            ClientUpdate(1, delta, 100.0, delta[:0], 0.0, np.zeros(federated_job.adapter.sketcher.size, np.float32)),
            0,
        )
        benign, dos, worm = federated_job.strategy.averaged_weights.reshape(3, -1)
        return dos - benign, worm - (benign + dos) / 2

    (existing, added), (damped_existing, damped_added) = compute_class_differences(1), compute_class_differences(0.25)
    np.testing.assert_allclose(damped_existing, 0.25 * existing, atol=1e-6)
    np.testing.assert_allclose(damped_added, added, atol=1e-6)


def test_class_without_rows_gets_no_synthetic_samples():
    result, _ = run_job(
        toy_model.get_trained_model(),
        JobConfig(add_classes=["worm"], rounds=3),
        {"a": toy_model.generate_flows(1, benign=500)},
    )
    assert len(result.public_rows) == len(toy_model.get_trained_model().public_rows)


def test_sign_flipping_gateway_is_excluded_and_class_is_learned():
    gateways = make_gateways_with_one_holder("worm") | {
        name: toy_model.generate_flows(ord(name), benign=500, worm=2000) for name in "de"
    }
    result, _ = run_job(toy_model.get_trained_model(), JobConfig(add_classes=["worm"]), gateways, flipped="d")
    assert compute_min_confident_recall(result) > 0.95


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in ("fedavg", "fedprox", "fedgeomed+", "fedcomed+")),
        *({"server_rule": rule} for rule in ("plain", "momentum", "adam", "adam-printed")),
        {"privacy": {"clipping": "adaptive"}},
        {"privacy": {"epsilon": "none"}},
        {"privacy": {"unit": "gateway", "clipping": "adaptive", "epsilon": 100}},
    ],
    ids=str,
)
def test_every_option_learns_with_default_hyperparameters(settings):
    gateways = {name: toy_model.generate_flows(ord(name), benign=500, worm=500) for name in "abc"}
    result, _ = run_job(toy_model.get_trained_model(), JobConfig(add_classes=["worm"], rounds=8, **settings), gateways)
    assert compute_min_confident_recall(result) > 0.9
