"""Measure how many labeled flows one gateway needs before another detects an attack that the model missed.

    python -m experiments.labeling ATTACK... --benign CAPTURES [--other-benign CAPTURES] [--label NAME] [--flows N...]

Each ATTACK is a capture of exactly one instance of the attack. Each trial holds out one that the model misses, and
gateway A labels flows of the others. All three gateways label benign flows, and one default job runs at ε = 1 with
new noise. Gateway B's resulting model is evaluated on the held-out capture and on --other-benign.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from agent.labeling.flow_filter import FlowFilter
from agent.labeling.importer import LabeledFlowImporter
from agent.store.labeled_flows import FlowStore, LabeledBatch, TrainingRequest
from agent.store.privacy_ledger import SavedUpdate
from common.capture.reader import CaptureReader
from common.class_labels import BENIGN
from common.config.loader import read_settings
from common.detection.pipeline import DetectionPipeline
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate
from common.ground_truth.manifest import load_labeled_captures
from common.learning.adapter import Adapter
from common.learning.client_update import build_personalized_model, train_serialized_round
from common.model.artifact import Model
from common.model.validation import find_regression
from common.privacy.accounting import compute_mu_squared
from server.federation.job import FederatedJob
from server.federation.phases import JobFailed, RoundOpen

GATEWAYS = ("a", "b", "c")
BENIGN_FLOWS_PER_GATEWAY = 2000
BENIGN_FLOWS_PER_CAPTURE = 100
rng = np.random.default_rng()


def load_flows(capture: Path, label: str) -> LabeledBatch:
    return concatenate_batches(list(LabeledFlowImporter([capture], None, label, FlowFilter())))


def concatenate_batches(batches: list[LabeledBatch]) -> LabeledBatch:
    return LabeledBatch(*map(np.concatenate, zip(*batches, strict=True)))


def sample_flows(flows: LabeledBatch, flow_count: int) -> LabeledBatch:
    return flows.select_rows(rng.permutation(len(flows.labels)) < flow_count)


def list_benign_captures(path: Path) -> list[Path]:
    return [capture.path for capture in load_labeled_captures(path) if capture.is_benign]


def detect_attack_classes(model: Model, capture: Path) -> set[str]:
    return {incident.kind for incident in DetectionPipeline(model, seed=0).replay_capture(CaptureReader(capture))}


def get_saved_update(store: FlowStore) -> SavedUpdate:
    saved_update = store.get_last_update("soc")
    assert saved_update is not None
    return saved_update


def train_client(store: FlowStore, base_model: Model, job: JobConfig, round_state: RoundOpen) -> ClientUpdate:
    classes, round_number = job.get_output_classes(base_model), round_state.instruction.round_number
    store.train_and_charge(
        TrainingRequest(
            "soc", 1, round_number, job.row_mu_squared, job.rounds - round_number, classes, base_model.columns
        ),
        compute_mu_squared(1, job.privacy.delta),
        partial(train_serialized_round, base_model, job, round_state.instruction.to_bytes()),
    )
    return ClientUpdate.from_bytes(get_saved_update(store).payload)


def run_job(base_model: Model, job: JobConfig, client_flows: list[LabeledBatch]) -> Model | None:
    """Return the model that gateway B serves after `job`, or None if the job fails or its result regresses."""
    federated_job = FederatedJob(Adapter.from_model(base_model, job), job, GATEWAYS, 0)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        stores = {name: stack.enter_context(FlowStore(Path(directory, name))) for name in GATEWAYS}
        for store, flows in zip(stores.values(), client_flows, strict=True):
            store.add_flows([flows], len(flows.labels))
        while isinstance(round_state := federated_job.state, RoundOpen):
            for name, store in stores.items():
                federated_job.receive_update(name, train_client(store, base_model, job, round_state), 0)
        client_state = get_saved_update(stores["b"]).client_state
    if isinstance(round_state, JobFailed):
        return None
    result = federated_job.build_result_model(base_model)
    if find_regression(result, base_model):
        return None
    personalized = build_personalized_model(base_model, job, result, client_state)
    return result if find_regression(personalized, result) else personalized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("attack", type=Path, nargs="+")
    parser.add_argument("--benign", type=Path, required=True, help="the gateways label its benign captures")
    parser.add_argument("--other-benign", type=Path, help="other benign captures, which must raise no incident")
    parser.add_argument("--label", default="tunnel")
    parser.add_argument("--flows", type=int, nargs="+", default=[50, 100, 200, 500, 2000])
    parser.add_argument("--spread", action="store_true", help="label flows of all other instances, not of the fewest")
    parser.add_argument("--draws", type=int, default=16)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--job", type=Path)
    options = parser.parse_args()
    base_model, label = Model.load(options.model), options.label
    job = read_settings(options.job, JobConfig) if options.job else JobConfig(add_classes=(label,))
    attacks = {path: load_flows(path, label) for path in options.attack}
    missed = [path for path in attacks if not detect_attack_classes(base_model, path)]
    benign_batches = [
        sample_flows(load_flows(path, BENIGN), BENIGN_FLOWS_PER_CAPTURE)
        for path in list_benign_captures(options.benign)
    ]
    benign_test_paths = (
        [path for path in list_benign_captures(options.other_benign) if not detect_attack_classes(base_model, path)]
        if options.other_benign
        else []
    )
    print(
        f"model {base_model.id} misses {len(missed)} of {len(attacks)} attacks, "
        f"and raises no incident on {len(benign_test_paths)} captures"
    )
    for flow_count in options.flows if missed else ():
        outcomes: Counter[str] = Counter()
        false_positive_counts: Counter[str] = Counter()
        for trial in range(options.draws):
            holdout_path, order = missed[trial % len(missed)], rng.permutation(len(benign_batches))
            client_flows = [
                sample_flows(
                    concatenate_batches([benign_batches[index] for index in partition]), BENIGN_FLOWS_PER_GATEWAY
                )
                for partition in np.array_split(order, 3)
            ]
            others = [path for path in rng.permutation(list(attacks)) if path != holdout_path]
            attack_flows = concatenate_batches([attacks[path] for path in others])
            if len(attack_flows.labels) < flow_count:
                raise SystemExit(f"the other captures have only {len(attack_flows.labels):,} flows")
            labeled_flows = (
                sample_flows(attack_flows, flow_count)
                if options.spread
                else attack_flows.select_rows(np.arange(len(attack_flows.labels)) < flow_count)
            )
            client_flows[0] = concatenate_batches([client_flows[0], labeled_flows])
            if (model := run_job(base_model, job, client_flows)) is None:
                outcomes["failed validation"] += 1
                continue
            outcomes["reported"] += label in detect_attack_classes(model, holdout_path)
            false_positives = [
                (attack_class, path.stem)
                for path in benign_test_paths
                for attack_class in detect_attack_classes(model, path)
            ]
            if false_positives:
                outcomes["with a new false positive"] += 1
            false_positive_counts.update(f"{attack_class} in {name}" for attack_class, name in false_positives)
        new_class_count = sum(
            count for description, count in false_positive_counts.items() if description.startswith(f"{label} ")
        )
        print(f"{flow_count:,} flows, of {options.draws} draws: {dict(outcomes)}", flush=True)
        if benign_test_paths:
            print(
                f"  {false_positive_counts.total()} false positives, {new_class_count} as {label}: "
                f"{dict(false_positive_counts.most_common())}",
                flush=True,
            )


if __name__ == "__main__":
    main()
