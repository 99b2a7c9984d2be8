"""One federated job: its phases, its checkpoint and its result. The service and the simulator both run this."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from common.federation.job_config import JobConfig
from common.federation.payloads import pack_arrays, unpack_arrays
from common.learning.adapter import Adapter
from common.learning.onnx_export import replace_weights
from common.model.artifact import Model
from server.federation.phases import Phase, PhaseFinished, PhaseSequence, PhaseState
from server.federation.round_state import RoundStateMachine
from server.federation.strategy import FedPlusStrategy


class RepairPhase(Phase):
    """Removes small regressions on public rows from the trained weights."""

    def __init__(self, strategy: FedPlusStrategy) -> None:
        self._strategy = strategy

    def start(self, now: float) -> PhaseState:
        self._strategy.repair_regressions()
        return PhaseFinished()


class FederatedJob(PhaseSequence):
    """The training rounds, then the repair of their result. `seed` makes the server's randomness reproducible."""

    def __init__(
        self, adapter: Adapter, config: JobConfig, clients: Iterable[str], now: float, seed: int | None = None
    ) -> None:
        sorted_clients = sorted(set(clients))
        self.adapter, self._config = adapter, config
        self.strategy = FedPlusStrategy(adapter, config, sorted_clients, np.random.default_rng(seed))
        self.rounds = RoundStateMachine(self.strategy, config, sorted_clients)
        super().__init__([self.rounds, RepairPhase(self.strategy)], now)

    def serialize_checkpoint(self) -> bytes:
        """Return the state at the start of the open round, without the updates received since."""
        return pack_arrays(self.strategy.state_dict() | self.rounds.state_dict())

    def restore_checkpoint(self, checkpoint: bytes, now: float) -> None:
        """Reopen the round in `checkpoint`, which a job with the same arguments wrote, with a new deadline."""
        state = unpack_arrays(checkpoint, "job's checkpoint")
        self.strategy.load_state_dict(state)
        self.resume_phase(self.rounds, self.rounds.load_state_dict(state, now))

    def build_result_model(self, initial_model: Model) -> Model:
        """Return `initial_model` with the job's weights, classes, synthetic public rows and provenance."""
        synthetic_rows, synthetic_labels = self.strategy.generate_synthetic_samples()
        job_provenance = {
            "from": initial_model.id,
            **self._config.model_dump(mode="json", include={"rounds", "privacy", "add_classes"}),
            "stand_ins": len(synthetic_rows),
        }
        model = dataclasses.replace(
            initial_model,
            classes=self._config.get_output_classes(initial_model),
            public_rows=np.concatenate([initial_model.public_rows, synthetic_rows]),
            public_labels=np.concatenate([initial_model.public_labels, synthetic_labels]),
            provenance=initial_model.provenance | {"jobs": [*initial_model.provenance.get("jobs", []), job_provenance]},
        )
        return replace_weights(model, self.adapter.merge_weights(self.strategy.averaged_weights))
