"""Measure the demo's pass rate: run its job many times with new noise, without processes or a broker.

    python -m benchmarks.demo_margin [DRAWS] [--model FILE] [--job FILE] [--other-traffic]

With --other-traffic, each trial also generates all traffic from different seeds.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from common.capture.reader import CaptureReader
from common.config.loader import read_settings
from common.detection.pipeline import DetectionPipeline
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate
from common.flows.meter import FlowMeter, extract_flows
from common.learning.adapter import Adapter
from common.learning.client_update import build_personalized_model, train_serialized_round
from common.model.artifact import Model
from common.model.inference import Predictor
from common.model.validation import find_regression
from common.packets.addresses import join_address
from server.demo.scenarios import (
    ATTACK_CLASS,
    ATTACK_TEST_SCENARIO,
    BENIGN_TEST_SCENARIO,
    GATEWAY_B,
    GATEWAY_NAMES,
    TRAINING_SCENARIOS,
    UNDETECTED_ATTACK_SCENARIO,
    TrafficScenario,
)
from server.federation.job import FederatedJob
from server.federation.phases import JobFailed, RoundOpen

FLAG_THRESHOLD = 0.6  # the probability at which the aggregate detector counts a flow as flagged


class ScenarioCapture:
    def __init__(self, scenario: TrafficScenario, seed_offset: int, directory: Path, model: Model) -> None:
        self.path = directory / f"{scenario.seed}.pcap"
        self.compromised_addresses = (
            scenario._replace(seed=scenario.seed + seed_offset).write_capture(self.path).compromised_addresses
        )
        rows = np.concatenate([batch.copy() for batch in extract_flows(CaptureReader(self.path), FlowMeter())])
        self.rows = structured_to_unstructured(rows[list(model.columns)], np.float32)
        self.is_attack = np.array(
            [
                str(join_address(*address_words)) in self.compromised_addresses
                for address_words in rows[["src_hi", "src_lo"]]
            ]
        )

    def detect_incidents(self, model: Model) -> set[tuple[str, ...]]:
        return {
            (incident.kind, *incident.sources)
            for incident in DetectionPipeline(model).replay_capture(CaptureReader(self.path))
        }

    def flag_flows(self, model: Model) -> NDArray[np.bool_]:
        return Predictor(model).predict_probabilities(self.rows)[:, model.classes.index(ATTACK_CLASS)] >= FLAG_THRESHOLD


def run_job(base_model: Model, job: JobConfig, training_captures: list[ScenarioCapture]) -> tuple[Model, Model] | str:
    """Return the global model and gateway B's model, or the reason why the job produced none."""
    federated_job = FederatedJob(Adapter.from_model(base_model, job), job, GATEWAY_NAMES, 0)
    client_states = dict.fromkeys(GATEWAY_NAMES, b"")
    while isinstance(round_state := federated_job.state, RoundOpen):
        for name, capture in zip(GATEWAY_NAMES, training_captures, strict=True):
            labels = capture.is_attack * job.get_output_classes(base_model).index(ATTACK_CLASS)
            update, client_states[name] = train_serialized_round(
                base_model, job, round_state.instruction.to_bytes(), capture.rows, labels, client_states[name]
            )
            federated_job.receive_update(name, ClientUpdate.from_bytes(update), 0)
    if isinstance(round_state, JobFailed):
        return round_state.reason
    result = federated_job.build_result_model(base_model)
    personalized = build_personalized_model(base_model, job, result, client_states[GATEWAY_B])
    served_model = result if find_regression(personalized, result) else personalized
    return find_regression(result, base_model) or (result, served_model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draws", type=int, nargs="?", default=50)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--job", type=Path)
    parser.add_argument("--other-traffic", action="store_true")
    options = parser.parse_args()
    base_model = Model.load(options.model)
    job = read_settings(options.job, JobConfig) if options.job else JobConfig(add_classes=(ATTACK_CLASS,))
    outcomes: Counter[str] = Counter()
    flagged_fractions = []
    with tempfile.TemporaryDirectory() as directory:
        for trial in range(options.draws):
            if trial == 0 or options.other_traffic:
                seed_offset = 10 * (trial + 1) * options.other_traffic
                scenarios = UNDETECTED_ATTACK_SCENARIO, BENIGN_TEST_SCENARIO, ATTACK_TEST_SCENARIO, *TRAINING_SCENARIOS
                undetected, benign_test, attack_test, *training_captures = (
                    ScenarioCapture(scenario, seed_offset, Path(directory), base_model) for scenario in scenarios
                )
            if isinstance(models := run_job(base_model, job, training_captures), str):
                outcomes[f"no model: {models}"] += 1
                continue
            failures = {
                "an alert before the job": undetected.detect_incidents(base_model),
                "an alert on benign traffic": benign_test.detect_incidents(models[1]),
                "attack missed or misattributed": attack_test.detect_incidents(models[1])
                != {(ATTACK_CLASS, *attack_test.compromised_addresses)},
            }
            outcomes[", ".join(name for name, failed in failures.items() if failed) or "passed"] += 1
            flagged_fractions.append(
                [
                    (attack_test.flag_flows(model)[attack_test.is_attack].mean(), benign_test.flag_flows(model).mean())
                    for model in models
                ]
            )
    for outcome, count in outcomes.most_common():
        print(f"{count} of {options.draws}: {outcome}")
    for name, (attack, benign) in zip(
        ("global", "B's"), np.reshape(flagged_fractions, (-1, 2, 2)).transpose(1, 2, 0), strict=True
    ):
        if flagged_fractions:
            print(
                f"{name} model flags {attack.mean():.1%} of attack flows (min {attack.min():.1%}) "
                f"and {benign.mean():.2%} of benign flows (max {benign.max():.2%})"
            )


if __name__ == "__main__":
    main()
