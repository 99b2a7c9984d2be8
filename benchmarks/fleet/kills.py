"""Kills gateways as an incident opens or closes, and compares their logs and stores with the SOC's."""

import itertools
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agent.store.flow_buffer import FlowBuffer
from benchmarks.fleet.deployment import BROKER_HOST, SOC_HOST, Deployment
from benchmarks.flood_capture import write_flood
from common.errors import OperationFailedError
from common.runtime.polling import wait_until
from server.store.incidents import IncidentStore

PACKET_SOURCES = {"live": "interface: uplink", "file": "capture: flood.pcap", "spool": "capture: incoming"}
FLOOD_PACKET_COUNT = 1_500_000
MAX_KILL_DELAY_SECONDS = 0.3
TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.001  # short, so that a kill follows its log line closely


class KillTrials:
    def __init__(self, deployment: Deployment, seed: int) -> None:
        self._deployment, self._rng = deployment, random.Random(seed)
        self.attack_counts: Counter[str] = Counter()
        (deployment.directory / "incoming").mkdir()
        write_flood(deployment.directory / "flood.pcap", 1)
        for name, source in PACKET_SOURCES.items():
            deployment.add_gateway(name, source)
        deployment.start_service(BROKER_HOST)
        deployment.start_all()

    def run_trials(self, repeat_count: int) -> None:
        """Kill immediately in the first repetition, and after a random interval in the others."""
        for repeat, name, state in itertools.product(range(repeat_count), PACKET_SOURCES, ("open", "closed")):
            delay_seconds = self._rng.uniform(0, MAX_KILL_DELAY_SECONDS) if repeat else 0
            self._kill_at_transition(name, state, delay_seconds)
            print(f"  killed {name} {delay_seconds:.3f} s after the line with state {state}", file=sys.stderr)

    def _kill_at_transition(self, name: str, state: str, delay_seconds: float) -> None:
        deployment, processes = self._deployment, self._deployment.processes

        def count_logged_transitions(state: str) -> int:
            return processes.read_log(name).count(f'"state": "{state}"')

        initial_counts = {transition: count_logged_transitions(transition) for transition in ("open", "closed")}
        self._start_attack(name)
        _wait_for(lambda: count_logged_transitions("open") > initial_counts["open"], f"an incident on {name}")
        if state == "closed":
            if name == "live":  # the idle timeout would take two minutes
                processes.services[name].terminate()
            _wait_for(lambda: count_logged_transitions("closed") > initial_counts["closed"], f"the closing on {name}")
        time.sleep(delay_seconds)
        processes.stop_service(name, signal.SIGKILL)
        deployment.start_service(name)
        processes.wait_until(lambda: deployment.is_ready(name), name)
        _poll_with_timeout(lambda: len(deployment.read_logged_incidents(name)) >= 2 * self.attack_counts[name])

    def _start_attack(self, name: str) -> None:
        self.attack_counts[name] += 1
        index = self.attack_counts[name]
        if name == "live":
            self._deployment.networks[SOC_HOST].run_commands(
                f"nmap -n -Pn -sS -p1-1000 {self._deployment.addresses[name]}"
            )
            return
        path = self._deployment.directory / ("flood.pcap" if name == "file" else f"incoming/{index}.pcap")
        write_flood(path, FLOOD_PACKET_COUNT, 1_700_000_000 + 3600 * index)

    def count_violations(self) -> dict[str, int]:
        _poll_with_timeout(lambda: not any(self._compare_records().values()))
        return self._compare_records()

    def _compare_records(self) -> dict[str, int]:
        with IncidentStore(self._deployment.directory / SOC_HOST) as store:
            events = store.read_events(0, 1 << 30)
        violations: Counter[str] = Counter()
        for name in PACKET_SOURCES:
            logged = Counter(map(_get_transition_key, self._deployment.read_logged_incidents(name)))
            at_soc = Counter(
                _get_transition_key(event.report.model_dump()) for event in events if event.gateway == name
            )
            with FlowBuffer(self._deployment.directory / name) as flow_buffer:
                stored = {_get_transition_key(vars(incident)) for incident in flow_buffer.list_incidents()}
            closings = {key for key in logged if key[1] == "closed"}
            states_at_soc = Counter(state for _, state, _ in at_soc.elements())
            violations.update(
                {
                    "attacks lost or duplicated": abs(len(closings) - self.attack_counts[name]),
                    "lines lost or duplicated in a gateway's log": abs(logged.total() - 2 * self.attack_counts[name]),
                    "lines that differ at the SOC": (logged - at_soc).total() + (at_soc - logged).total(),
                    "incidents left open at the SOC": states_at_soc["open"] - states_at_soc["closed"],
                    "incidents that differ in `label`": len(stored ^ closings),
                    "floods closed with a partial count": sum(
                        name != "live" and packet_count != FLOOD_PACKET_COUNT for _, _, packet_count in closings
                    ),
                }
            )
        return dict(violations)


def _get_transition_key(incident: dict[str, Any]) -> tuple[str, str, int]:
    return incident["id"], incident["state"], incident["packets"]


def _poll_with_timeout(condition: Callable[[], object]) -> None:
    """Wait for `condition`, and ignore a timeout, whose cause the caller counts as a violation."""
    with suppress(OperationFailedError):
        _wait_for(condition, "consistent records")


def _wait_for(condition: Callable[[], object], description: str) -> None:
    wait_until(condition, description, TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS)
