"""One seed of an experiment: an initial model, and each arm's jobs run from it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from common.errors import InvalidDataError, OperationFailedError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate
from common.learning.adapter import Adapter
from common.learning.architectures import InputScaler, Mlp, Network, Student
from common.learning.client_update import ClientState, train_round
from common.learning.onnx_export import build_model_artifact, load_network
from common.model.artifact import Model
from common.model.validation import find_regression
from common.privacy.accounting import compute_epsilon
from common.privacy.gaussian_mechanism import SecureRandom
from server.evaluation.classification import ClassificationScores
from server.federation.job import FederatedJob
from server.federation.phases import JobFailed, RoundOpen
from server.pretraining.training_loop import compute_logits
from server.simulation.config import ByzantineConfig, ExperimentConfig
from server.simulation.partitioning import DatasetSplit, WeightedDataset
from server.simulation.pretraining import pretrain_student


@dataclass
class TrialResult:
    """The result of one arm under one seed."""

    # Of the global model, before the first job and after each job. For isolated training, the mean over clients.
    scores_by_job: list[ClassificationScores]
    scores_by_client: list[ClassificationScores] = field(default_factory=list)  # of the final personal models
    validation_curve: list[tuple[float, float]] = field(default_factory=list)  # weighted F1 and loss, by round
    epsilon_spent: float = 0.0
    validation_failures: list[str] = field(default_factory=list)  # why the SOC would have rejected a job's model
    excluded_clients: set[int] = field(default_factory=set)  # detected as sign-flipped at the end of a job
    model: Model | None = None


class Trial:
    """With `is_tuning`, models are scored on the validation rows, and personal models and curves are skipped."""

    def __init__(
        self, experiment: ExperimentConfig, split: DatasetSplit, seed: int, *, is_tuning: bool = False
    ) -> None:
        self._experiment, self._split, self._seed, self._is_tuning = experiment, split, seed, is_tuning
        self._evaluation_dataset = split.validation if is_tuning else split.test
        torch.manual_seed(seed)
        public, initial_classes = split.public, split.classes[: split.class_count_by_job[0]]
        self._model: Model | None = None
        if experiment.network == "mlp":
            self._network: Network = Mlp(InputScaler.fit(public.values), len(initial_classes)).eval()
            return
        self._network = student = Student(InputScaler.fit(public.values), len(initial_classes)).eval()
        if len(initial_classes) > 1:
            pretrain_student(student, public, split.columns, experiment.pretraining)
        self._model = build_model_artifact(
            student,
            classes=initial_classes,
            columns=split.columns,
            dialect=split.dialect,
            public_rows=public.values,
            public_labels=public.labels,
            provenance={"made_by": "simulate", "seed": seed},
        )

    def run_arm(
        self, arm: str, overrides: dict[str, Any], on_round: Callable[[], object] = lambda: None
    ) -> TrialResult:
        """Run the jobs of `arm` in order. `overrides` replace job settings; `on_round` runs after each round."""
        torch.manual_seed(self._seed)
        split, arm_config, rng = self._split, self._experiment.arms[arm], np.random.default_rng([self._seed, 2])
        result = TrialResult([self._score_network(self._network)], model=self._model)
        mu_squared_spent = np.zeros(self._experiment.client_count)
        for client_datasets, previous_class_count, class_count in zip(
            split.client_datasets, split.class_count_by_job, split.class_count_by_job[1:], strict=False
        ):
            job = self._experiment.build_job_config(arm, split.classes[previous_class_count:class_count], overrides)
            initial_model = result.model
            adapter = self._build_adapter(initial_model, class_count, job)
            federations_by_training = {
                "federated": [client_datasets],
                "isolated": [[dataset] for dataset in client_datasets],
                "centralised": [[WeightedDataset.concatenate(client_datasets)]],
            }
            runs = [
                self._run_job(adapter, job, members, arm_config.byzantine, rng, on_round)
                for members in federations_by_training[arm_config.training]
            ]
            finished_jobs, client_states_by_job, curves = zip(*runs, strict=True)

            scores = [
                self._score_network(adapter.merge_weights(federated_job.strategy.averaged_weights))
                for federated_job in finished_jobs
            ]
            result.scores_by_job.append(
                ClassificationScores(np.mean([job_scores.confusion for job_scores in scores], axis=0))
            )
            result.validation_curve += map(tuple, np.mean(curves, axis=0).tolist())
            if arm_config.training != "federated":
                result.scores_by_client = scores if arm_config.training == "isolated" else scores * len(client_datasets)
            elif not self._is_tuning:
                global_weights = finished_jobs[0].strategy.averaged_weights
                personal_deltas = [
                    state.compute_personal_delta(job) if state else 0 for state in client_states_by_job[0]
                ]
                result.scores_by_client = [
                    self._score_network(adapter.merge_weights(global_weights + delta)) for delta in personal_deltas
                ]
                result.excluded_clients |= set(map(int, finished_jobs[0].strategy.excluded_clients))

            # Each job has new rows, so spending composes across jobs only under the `gateway` privacy unit.
            round_counts = [state.round_count if state else 0 for states in client_states_by_job for state in states]
            job_mu_squared = np.array([count * job.round_mu_squared if count else 0 for count in round_counts])
            if job.privacy.unit == "gateway":
                mu_squared_spent = mu_squared_spent + job_mu_squared
            else:
                mu_squared_spent = np.maximum(mu_squared_spent, job_mu_squared)
            result.epsilon_spent = compute_epsilon(float(mu_squared_spent.max()), job.privacy.delta)
            result.model = None
            if initial_model and len(finished_jobs) == 1:
                result.model = finished_jobs[0].build_result_model(initial_model)
                if reason := find_regression(result.model, initial_model):
                    result.validation_failures.append(reason)
        return result

    def _build_adapter(self, model: Model | None, class_count: int, job: JobConfig) -> Adapter:
        """Return the adapter for a job that starts from `model`, or from the MLP, which has no model artifact."""
        if model:
            return Adapter(
                load_network(model), class_count, model.public_rows, model.public_labels, job.hyperparameters
            )
        public = self._split.public
        return Adapter(self._network, class_count, public.values, public.labels, job.hyperparameters)

    def _run_job(
        self,
        adapter: Adapter,
        job: JobConfig,
        client_datasets: Sequence[WeightedDataset],
        byzantine: ByzantineConfig | None,
        rng: np.random.Generator,
        on_round: Callable[[], object],
    ) -> tuple[FederatedJob, list[ClientState | None], list[tuple[float, float]]]:
        """Run `job` to its end. Return it, each client's final state, and the validation curve."""
        examples = [adapter.encode_rows(dataset.values, dataset.labels) for dataset in client_datasets]
        client_states: list[ClientState | None] = [None] * len(client_datasets)
        validation = self._split.validation.select_rows(self._split.validation.labels < adapter.class_count)
        validation_batch = None if self._is_tuning else adapter.encode_rows(validation.values, validation.labels)
        curve = []
        federated_job = FederatedJob(
            adapter, job, list(map(str, range(len(client_datasets)))), now=0, seed=int(rng.integers(1 << 62))
        )
        while isinstance(state := federated_job.state, RoundOpen):
            for client in state.selected_clients:
                client_index = int(client)
                update, client_states[client_index] = train_round(
                    adapter,
                    job,
                    state.instruction,
                    examples[client_index],
                    client_states[client_index],
                    SecureRandom(rng.bytes),
                )
                if byzantine and client_index in byzantine.client_indices:
                    with np.errstate(over="ignore", invalid="ignore"):
                        update = dataclasses.replace(
                            update, model_delta=update.model_delta * np.float32(byzantine.factor)
                        )
                try:
                    federated_job.receive_update(client, ClientUpdate.from_bytes(update.to_bytes()), now=0)
                except InvalidDataError:
                    continue  # the service also continues after a rejected update
            if federated_job.state is state:
                federated_job.check_deadline(state.deadline)
            if validation_batch:
                logits = adapter.compute_logits(federated_job.strategy.averaged_weights, validation_batch)
                curve.append(self._compute_curve_point(logits, validation))
            on_round()
        if isinstance(state, JobFailed):
            raise OperationFailedError(f"a job failed: {state.reason}")
        return federated_job, client_states, curve

    def _compute_curve_point(self, logits: Tensor, dataset: WeightedDataset) -> tuple[float, float]:
        scores = ClassificationScores.from_predictions(
            dataset.labels, dataset.weights, logits.numpy().argmax(1), len(self._split.classes)
        )
        losses = cross_entropy(logits, torch.from_numpy(dataset.labels), reduction="none")
        return scores.weighted_f1, float(np.average(losses, weights=dataset.weights))

    def _score_network(self, network: Network) -> ClassificationScores:
        dataset = self._evaluation_dataset
        return ClassificationScores.from_predictions(
            dataset.labels,
            dataset.weights,
            compute_logits(network, dataset.values).numpy().argmax(1),
            len(self._split.classes),
        )
