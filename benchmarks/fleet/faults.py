"""Injects a seeded sequence of faults into a running fleet, and checks its invariants after recovery."""

import itertools
import math
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from agent.store.labeled_flows import FlowStore
from benchmarks.fleet.deployment import BROKER_HOST, SOC_HOST, Deployment
from common.errors import FedidsError, OperationFailedError, StorageError
from common.federation.job_config import JobConfig
from common.messaging.messages import TrainResponse
from common.runtime.polling import wait_until
from server.operations.jobs import submit_job
from server.operations.model_registry import roll_back_model
from server.store.incidents import IncidentStore

CLOCK_OFFSETS_SECONDS = (-400 * 86_400, -3600, -90, 90, 3600, 400 * 86_400)
TIMEOUT_SECONDS = 300
STORED_FLOW_COUNT = 300  # on each gateway


class Fault(StrEnum):
    KILL_AGENT = "kill agent"
    KILL_TRAINER = "kill trainer"
    KILL_SOC = "kill SOC"
    KILL_BROKER = "kill broker"
    PARTITION = "partition"
    FULL_DISK = "full disk"
    CLOCK_JUMP = "clock jump"


@dataclass
class FaultReport:
    fault_counts: Counter[Fault] = field(default_factory=Counter)
    job_counts: Counter[str] = field(default_factory=Counter)  # by state
    job_failures: list[str] = field(default_factory=list)
    version_count: int = 0
    incident_count: int = 0
    update_count: int = 0  # distinct updates that the broker carried
    resend_count: int = 0
    violations: dict[str, int] = field(default_factory=dict)


class FaultInjector:
    def __init__(self, deployment: Deployment, seed: int, round_count: int = 40) -> None:
        self.deployment, self.outcome, self._rng = deployment, FaultReport(), random.Random(seed)
        self._job_config = JobConfig.model_validate(
            {"rounds": round_count, "round_seconds": 30, "privacy": {"epsilon": 1}}
        )
        # For each active fault and its host: the index of the fault that the repair precedes, and the repair.
        self._pending_repairs: dict[tuple[Fault, str], tuple[int, Callable[[], None]]] = {}
        self._mu_squared_spent: dict[str, float] = defaultdict(float)
        self._ledger_decrease_count = self._gateway_exit_count = 0
        for name in ("north", "south"):
            deployment.add_gateway(name, "privacy: {epsilon: 100}")
            deployment.store_labeled_flows(name, STORED_FLOW_COUNT, "benign")
        self.recorder = deployment.start_recorder()
        deployment.start_service(BROKER_HOST)
        deployment.processes.wait_until(lambda: self.recorder.is_subscribed, "the recorder to subscribe")
        deployment.start_all()

    def inject_faults(self, faults: Iterable[Fault]) -> None:
        for fault_index, fault in enumerate(faults):
            self._generate_workload()
            time.sleep(self._rng.uniform(0, 1.5))
            self._restart_exited_services()
            self._repair_faults(math.inf if fault is Fault.KILL_TRAINER else fault_index)
            host = self._inject_fault(fault, fault_index)
            self.outcome.fault_counts[fault] += 1
            self._read_ledgers()
            print(f"  fault {fault_index + 1}: {fault}, {host}", file=sys.stderr)

    def _generate_workload(self) -> None:
        """Give each gateway a new scan, occasionally roll back the model, and submit a job if none is open."""
        for name in self.deployment.gateways:
            self.deployment.write_scan_capture(name)
        with suppress(FedidsError), self.deployment.open_store() as store:
            if self._rng.random() < 0.03:
                roll_back_model(store, None, "bench")
        self._submit_job()

    def _submit_job(self) -> None:
        with suppress(FedidsError), self.deployment.open_store() as store:
            submit_job(store, self._job_config, "bench")

    def _inject_fault(self, fault: Fault, fault_index: int) -> str:
        """Return the name of the affected host."""
        deployment, rng = self.deployment, self._rng
        gateway, host = rng.choice(deployment.gateways), rng.choice((SOC_HOST, *deployment.gateways))
        repair_index, offset_seconds, overlaps_next_fault = (
            fault_index + rng.randint(1, 4),
            rng.choice(CLOCK_OFFSETS_SECONDS),
            rng.random() < 0.25,
        )
        match fault:
            case Fault.PARTITION:
                deployment.set_link(gateway, up=False)
                self._pending_repairs[fault, gateway] = repair_index, partial(deployment.set_link, gateway, up=True)
                return gateway
            case Fault.FULL_DISK:
                deployment.set_disk(host, full=True)
                self._pending_repairs[fault, host] = repair_index, partial(deployment.set_disk, host, full=False)
                return host
            case Fault.CLOCK_JUMP:
                deployment.set_clock_offset(host, offset_seconds)
                self._pending_repairs[fault, host] = repair_index, partial(deployment.set_clock_offset, host, 0)
                return host
            case Fault.KILL_TRAINER:  # all faults have been repaired, so a trainer will start
                return self._kill_trainer()
        name = {Fault.KILL_SOC: SOC_HOST, Fault.KILL_BROKER: BROKER_HOST}.get(fault, gateway)
        deployment.processes.stop_service(name, signal.SIGKILL)
        deployment.start_service(name)
        if not overlaps_next_fault and not (
            name in (SOC_HOST, BROKER_HOST) and (Fault.FULL_DISK, SOC_HOST) in self._pending_repairs
        ):
            self._wait_supervised(lambda: deployment.is_ready(name))
        return name

    def _kill_trainer(self) -> str:
        """Wait for two rounds to close first. Otherwise faults would rarely hit a job after its first round."""
        killed_gateways: list[str] = []
        initial_round_count = self._count_closed_rounds()

        def try_kill_trainer() -> list[str]:
            self._submit_job()
            if self._count_closed_rounds() < initial_round_count + 2:
                return []
            for name in self._rng.sample(self.deployment.gateways, len(self.deployment.gateways)):
                for trainer_pid in self.deployment.get_child_pids(name) if not killed_gateways else ():
                    with suppress(ProcessLookupError):
                        os.kill(trainer_pid, signal.SIGKILL)
                        killed_gateways.append(name)
            return killed_gateways

        rng_state = self._rng.getstate()  # later faults must not depend on the duration of the wait
        if not self._wait_supervised(try_kill_trainer):
            raise OperationFailedError("no trainer started, although no fault was active")
        self._rng.setstate(rng_state)
        return killed_gateways[0]

    def _count_closed_rounds(self) -> int:
        with self.deployment.open_store() as store:
            return sum(len(store.list_rounds(job.job_id)) for job in store.list_recent_jobs(1 << 30))

    def _repair_faults(self, current_index: float) -> None:
        for key in [key for key, (repair_index, _) in self._pending_repairs.items() if repair_index <= current_index]:
            self._pending_repairs.pop(key)[1]()

    def _restart_exited_services(self) -> None:
        """Do what systemd does in a real deployment."""
        for name, service in list(self.deployment.processes.services.items()):
            if service.poll() is not None:
                self._gateway_exit_count += name in self.deployment.gateways
                self.deployment.start_service(name)

    def _wait_supervised(self, condition: Callable[[], object], interval_seconds: float = 0.1) -> bool:
        """Keep the services running while waiting for `condition`. Return False on timeout."""

        def check_condition() -> object:
            self._restart_exited_services()
            return condition()

        with suppress(OperationFailedError):
            return bool(wait_until(check_condition, "the fleet", TIMEOUT_SECONDS, interval_seconds))
        return False

    def _read_ledgers(self) -> None:
        for name in self.deployment.gateways:
            with suppress(StorageError), FlowStore(self.deployment.directory / name) as flow_store:
                mu_squared_spent = flow_store.get_budget_usage(1)[0].max_mu_squared_spent
                self._ledger_decrease_count += mu_squared_spent < self._mu_squared_spent[name]
                self._mu_squared_spent[name] = mu_squared_spent

    def _read_soc_transitions(self) -> list[tuple[str, str, str, int]]:
        with IncidentStore(self.deployment.directory / SOC_HOST) as incidents:
            events = incidents.read_events(0, 1 << 30)
        return [(event.gateway, event.report.id, event.report.state, event.report.first_seen) for event in events]

    def _count_lost_transitions(self) -> int:
        logged = {
            (name, incident["id"], incident["state"])
            for name in self.deployment.gateways
            for incident in self.deployment.read_logged_incidents(name)
        }
        return len(logged - {report[:3] for report in self._read_soc_transitions()})

    def _count_open_incidents(self) -> int:
        return sum(1 if state == "open" else -1 for _, _, state, _ in self._read_soc_transitions())

    def _count_open_jobs(self) -> int:
        with self.deployment.open_store() as store:
            return sum(not job.has_ended for job in store.list_recent_jobs(1 << 30))

    def wait_for_recovery(self) -> FaultReport:
        """Repair all faults, wait for the fleet to recover, and count the violations of its invariants."""
        deployment, outcome = self.deployment, self.outcome
        self._repair_faults(math.inf)
        last_scanners = {name: deployment.write_scan_capture(name) for name in deployment.gateways}

        def is_detecting() -> bool:
            return all(
                any(last_scanners[name] in incident["sources"] for incident in deployment.read_logged_incidents(name))
                for name in deployment.gateways
            )

        def has_recovered() -> bool:
            is_pending = self._count_open_jobs() or self._count_lost_transitions() or self._count_open_incidents()
            return is_detecting() and not is_pending and deployment.is_model_converged()

        self._wait_supervised(has_recovered, 0.5)
        with deployment.open_store() as store:
            jobs = store.list_recent_jobs(1 << 30)
            outcome.job_counts.update(job.state for job in jobs)
            outcome.job_failures = [job.outcome for job in jobs if job.state == "failed"]
            outcome.version_count = store.get_active_version()
            payloads_by_round = defaultdict(list)
            for record in self.recorder.decode_messages(store.get_public_key):
                if isinstance(record.message, TrainResponse):
                    payloads_by_round[record.sender, record.message.job, record.message.round].append(record.payload)
        self._read_ledgers()
        sent_counts, reports = Counter(name for name, _, _ in payloads_by_round), self._read_soc_transitions()
        outcome.incident_count = len({report[:2] for report in reports})
        outcome.update_count, outcome.resend_count = (
            len(payloads_by_round),
            sum(map(len, payloads_by_round.values())) - len(payloads_by_round),
        )
        outcome.violations = {
            "logged lines that the SOC lacks": self._count_lost_transitions(),
            "lines duplicated at the SOC": len(reports)
            - len({(name, state, first_seen) for name, _, state, first_seen in reports}),
            "lines duplicated in a gateway's log": sum(
                len(lines) - len({(incident["id"], incident["state"]) for incident in lines})
                for lines in map(deployment.read_logged_incidents, deployment.gateways)
            ),
            "incidents left open at the SOC": self._count_open_incidents(),
            "times a ledger decreased": self._ledger_decrease_count,
            "updates sent and not charged": sum(
                max(sent_counts[name] - round(self._mu_squared_spent[name] / self._job_config.row_mu_squared), 0)
                for name in deployment.gateways
            ),
            "rounds with two different updates from one gateway": sum(
                len({*payloads}) > 1 for payloads in payloads_by_round.values()
            ),
            "jobs that did not end": self._count_open_jobs(),
            "fleets split between models": int(not deployment.is_model_converged()),
            "times a gateway stopped detecting": self._gateway_exit_count + int(not is_detecting()),
            "tracebacks in a log": sum(
                deployment.processes.read_log(name).count("Traceback") for name in (SOC_HOST, *deployment.gateways)
            ),
        }
        return outcome


def build_fault_schedule(count: int, seed: int) -> list[Fault]:
    """Return `count` faults, equally many of each type, in a seeded order."""
    faults = list(itertools.islice(itertools.cycle(Fault), count))
    random.Random(seed).shuffle(faults)
    return faults
