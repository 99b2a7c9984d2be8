"""Runs the demo's steps. Every printed figure is read from the running services, their logs or the broker."""

import json
import math
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from common.errors import OperationFailedError
from common.federation.payloads import ClientUpdate
from common.messaging.messages import IncidentBatch, Message, TrainResponse
from common.messaging.mqtt_recorder import MqttRecorder, RecordedMessage
from common.messaging.topics import SOC_NAME
from common.privacy.formatting import format_epsilon
from common.runtime.process_group import ProcessGroup
from server.demo.device_models import NETWORK_PROFILES, GeneratedTraffic
from server.demo.scenarios import (
    ATTACK_CLASS,
    ATTACK_TEST_SCENARIO,
    BASELINE_SCENARIOS,
    BENIGN_TEST_SCENARIO,
    GATEWAY_A,
    GATEWAY_B,
    GATEWAY_NAMES,
    TRAINING_SCENARIOS,
    UNDETECTED_ATTACK_SCENARIO,
    TrafficScenario,
)
from server.store.accounts import INITIAL_USERNAME, AccountStore, CredentialType
from server.store.soc import SocStore

GATEWAY_LETTERS = dict(zip(GATEWAY_NAMES, "ABC", strict=True))
CONSOLE_WIDTH = 100
NONINTERACTIVE_TIMEOUT_SECONDS = 300
_BODY_DESCRIPTIONS = {"release": "the model", "invitation": "global weights"}  # by message kind
_NUMERIC_COLUMNS = ("packets", "incidents", "count", "kB")

_LoggedIncident = dict[str, Any]  # the `incident` object of an EVE line


def run_demo(wait: bool) -> None:
    """Run the demo in a temporary directory. With `wait`, the services then keep running until Ctrl-C."""
    console = Console(highlight=False, markup=False)
    console.width = min(console.width, CONSOLE_WIDTH) if console.is_terminal else CONSOLE_WIDTH
    with tempfile.TemporaryDirectory(prefix="fedids-demo-") as directory, ProcessGroup(Path(directory)) as processes:
        runner = _DemoRunner(console, processes)
        try:
            runner.run_steps()
        finally:
            console.show_cursor()
        if wait:
            is_interactive = any(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
            runner.wait_for_exit(math.inf if is_interactive else NONINTERACTIVE_TIMEOUT_SECONDS)


class _DemoRunner:
    def __init__(self, console: Console, processes: ProcessGroup) -> None:
        self._console, self._processes, self._directory = console, processes, processes.directory
        self._step_number = 0
        self._device_addresses: set[str] = set()  # in all traffic generated so far

    def run_steps(self) -> None:
        started_at = time.monotonic()
        title = "fedids: labels from one gateway train the whole fleet, and no traffic leaves a gateway"
        self._console.print(title, style="bold")
        self._start_soc()
        with SocStore(self._directory / "soc") as store, MqttRecorder(store.identity) as recorder:
            self._wait_until(lambda: recorder.is_subscribed, "the broker")
            self._start_gateways()
            first_attacker = self._run_undetected_attack()
            self._label_traffic()
            self._train_model()
            self._run_detected_attack(first_attacker)
            self._print_privacy_spending()
            self._print_broker_traffic(recorder.decode_messages(store.get_public_key))
        elapsed_seconds = time.monotonic() - started_at
        summary = f"\nB now detects an attack class for which it has no labels. ({elapsed_seconds:.0f} s)"
        self._console.print(summary, style="bold green")

    def wait_for_exit(self, timeout_seconds: float) -> None:
        """Print a login URL for the web console, and block until Ctrl-C or for `timeout_seconds`."""
        with AccountStore(self._directory / "soc") as accounts:
            login_token = accounts.issue_credential(CredentialType.LOGIN_TOKEN, INITIAL_USERNAME)
        (console_url,) = re.findall(r"the console is at (\S+)", self._processes.read_log("soc"))
        self._console.print("\nThe fleet is still running. This URL logs you in to its console:")
        self._console.print(f"\n  {console_url}/login?link={login_token}\n", style="bold", soft_wrap=True)
        prompt = "Press Ctrl-C to stop it."
        if timeout_seconds < math.inf:
            prompt += f" With no terminal, it stops automatically in {timeout_seconds / 60:.0f} minutes."
        deadline = time.monotonic() + timeout_seconds
        with suppress(KeyboardInterrupt):
            self._console.print(prompt)
            while time.monotonic() < deadline:
                time.sleep(1)

    # Steps

    def _start_soc(self) -> None:
        self._begin_step("A SOC and three gateways start as separate processes")
        self._start_service("soc", "ids-server serve --state-dir soc")
        self._wait_until(lambda: "connected" in self._processes.read_log("soc"), "the SOC")

    def _start_gateways(self) -> None:
        for name, scenario in zip(GATEWAY_NAMES, BASELINE_SCENARIOS, strict=True):
            is_first = name == GATEWAY_A
            self._run_command(f"ids-server enroll {name} --state-dir soc", echo=is_first)
            (self._directory / f"{name}.yaml").write_text(f"capture: {name}.pcap\nstate_dir: {name}\n")
            self._run_command(f"ids-agent enroll {name}.bundle --config {name}.yaml", echo=is_first)
            self._write_capture(scenario, f"{name}.pcap")
            self._start_service(name, f"ids-agent start --config {name}.yaml", echo=is_first)
            if is_first:  # the other gateways then load the compiled code from the cache
                self._wait_until(lambda: self._read_status(GATEWAY_A).get("captures_read"), "JIT compilation")
        self._wait_for_model(1)
        self._wait_until(
            lambda: all(self._read_status(name)["captures_read"] for name in GATEWAY_NAMES), "the gateways"
        )
        table = _create_table("gateway", "generated traffic", "packets", "incidents")
        for name, scenario in zip(GATEWAY_NAMES, BASELINE_SCENARIOS, strict=True):
            status, device_count = self._read_status(name), sum(NETWORK_PROFILES[name].device_counts.values())
            description = f"{device_count} devices, {scenario.duration_minutes} minutes"
            table.add_row(_format_gateway(name), description, f"{status['packets']:,}", f"{status['incidents']:,}")
        self._print_indented(table)
        self._print_text(f"The initial model detects {', '.join(self._read_status(GATEWAY_B)['classes'][1:])}.")

    def _run_undetected_attack(self) -> str:
        """Return the address of the compromised device."""
        self._begin_step("A compromised device in the terminal exfiltrates data, and B does not detect it")
        traffic, incidents = self._replay_on_gateway_b(UNDETECTED_ATTACK_SCENARIO)
        (attacker,), minutes = traffic.compromised_addresses, UNDETECTED_ATTACK_SCENARIO.duration_minutes
        self._print_text(f"For {minutes} minutes, {attacker} sends files in small chunks to external hosts.")
        self._print_incidents(incidents)
        incident_count = len(self._read_closed_incidents(GATEWAY_B))
        self._check_result(incident_count == 0, f"B's log has {incident_count} incidents: a false negative.")
        return attacker

    def _label_traffic(self) -> None:
        self._begin_step(
            "A has captured this attack, and its administrator labels it. B and C label only benign traffic"
        )
        for name, scenario in zip(GATEWAY_NAMES, TRAINING_SCENARIOS, strict=True):
            traffic = self._write_capture(scenario, f"{name}-past.pcap")
            manifest = ["path,label,attacker_ips,victim_ips", f"{name}-past.pcap,benign,,"]
            manifest += [f"{name}-past.pcap,{ATTACK_CLASS},{address},*" for address in traffic.compromised_addresses]
            (self._directory / f"{name}.csv").write_text("\n".join(manifest) + "\n")
            result = json.loads(self._run_command(f"ids-agent label {name}.csv --config {name}.yaml --json"))
            counts = ", ".join(f"{flow_count:,} {label}" for label, flow_count in result["new"].items())
            self._print_text(f"{GATEWAY_LETTERS[name]} stores {counts} flows.")

    def _train_model(self) -> None:
        self._begin_step("The fleet trains with differential privacy")
        (self._directory / "job.yaml").write_text(f"add_classes: [{ATTACK_CLASS}]\n")
        self._print_text(f"job.yaml sets only add_classes: [{ATTACK_CLASS}]. The default is Fed+ with denoised Adam.")
        self._print_text(self._run_command("ids-server train job.yaml --state-dir soc", show_progress=True).strip())
        self._wait_for_model(2)
        self._wait_until(lambda: not self._read_status(GATEWAY_B)["training"], "B's personalized model")
        self._print_text("Each gateway validated the new model on public data, and loaded it without a restart.")

    def _run_detected_attack(self, first_attacker: str) -> None:
        self._begin_step("Another device is compromised, and this time B detects it")
        _, incidents = self._replay_on_gateway_b(BENIGN_TEST_SCENARIO)
        self._print_incidents(incidents)
        minutes = BENIGN_TEST_SCENARIO.duration_minutes
        self._check_result(
            not incidents, f"First, {minutes} minutes of new benign traffic produce {len(incidents)} incidents."
        )
        traffic, incidents = self._replay_on_gateway_b(ATTACK_TEST_SCENARIO)
        (attacker,) = traffic.compromised_addresses
        self._print_text(
            f"Now {attacker} exfiltrates data (not {first_attacker}), to other hosts. From {GATEWAY_B}/eve.json:"
        )
        self._print_incidents(incidents)
        correct_count = sum(
            (incident["kind"], incident["sources"]) == (ATTACK_CLASS, [attacker]) for incident in incidents
        )
        self._check_result(
            0 < correct_count == len(incidents),
            f"{correct_count} of B's {len(incidents)} incidents have the correct class and source.",
        )

    def _print_privacy_spending(self) -> None:
        self._begin_step("The privacy cost, from each gateway's ledger")
        table = _create_table("gateway", "labeled flows", "max spent per flow", "limit")
        for name in GATEWAY_NAMES:
            output = self._run_command(f"ids-agent status --config {name}.yaml --json", echo=name == GATEWAY_A)
            status = json.loads(output)
            counts = ", ".join(f"{usage['flows']:,} {label}" for label, usage in status["labels"].items())
            limit = f"ε = {status['epsilon_limit']:g}, δ = {status['delta']:g}"
            table.add_row(_format_gateway(name), counts, f"ε = {format_epsilon(status['epsilon_spent'])}", limit)
        self._print_indented(table)

    def _print_broker_traffic(self, records: list[RecordedMessage]) -> None:
        self._begin_step("Every message that the broker carried, as recorded by an MQTT subscriber")
        groups = defaultdict(list)
        for record in records:
            groups["SOC" if record.sender == SOC_NAME else "gateways", record.message.kind].append(record)
        table = _create_table("from", "message", "count", "kB", "signed content")
        for (sender, kind), group in sorted(groups.items(), key=lambda item: item[0], reverse=True):
            kilobytes = sum(len(record.payload) for record in group) / 1000
            table.add_row(sender, kind, f"{len(group):,}", f"{kilobytes:,.0f}", _describe_content(group[-1].message))
        self._print_indented(table)
        uplink_bytes = b"".join(record.payload for record in records if record.sender != SOC_NAME)
        leaked_count = sum(address.encode() in uplink_bytes for address in self._device_addresses)
        self._check_result(
            leaked_count == 0,
            f"Of {len(self._device_addresses)} device addresses, {leaked_count} appear in the gateways' messages.",
        )

    # Files and processes

    def _write_capture(self, scenario: TrafficScenario, filename: str) -> GeneratedTraffic:
        traffic = scenario.write_capture(self._directory / filename)
        self._device_addresses |= {*traffic.device_addresses, *traffic.compromised_addresses}
        return traffic

    def _replay_on_gateway_b(self, scenario: TrafficScenario) -> tuple[GeneratedTraffic, list[_LoggedIncident]]:
        """Replace B's capture file, and return the new traffic with the incidents that B logs for it."""
        capture_count = self._read_status(GATEWAY_B)["captures_read"]
        incident_count = len(self._read_closed_incidents(GATEWAY_B))
        traffic = self._write_capture(scenario, f"{GATEWAY_B}.pcap")
        self._wait_until(lambda: self._read_status(GATEWAY_B)["captures_read"] > capture_count, "B")
        return traffic, self._read_closed_incidents(GATEWAY_B)[incident_count:]

    def _read_status(self, name: str) -> dict[str, Any]:
        path = self._directory / name / "health.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _read_closed_incidents(self, name: str) -> list[_LoggedIncident]:
        lines = (self._directory / name / "eve.json").read_text().splitlines()
        return [incident for line in lines if (incident := json.loads(line)["incident"])["state"] == "closed"]

    def _wait_for_model(self, version: int) -> None:
        self._wait_until(
            lambda: all(self._read_status(name).get("model_version") == version for name in GATEWAY_NAMES),
            "the gateways",
        )

    def _wait_until(self, condition: Callable[[], object], description: str) -> None:
        with self._console.status(f"waiting for {description}", refresh_per_second=5):
            self._processes.wait_until(condition, description)

    def _run_command(self, command: str, echo: bool = True, show_progress: bool = False) -> str:
        if echo:
            self._print_text(f"$ {command}", "dim")
        return self._processes.run_command(command, show_progress)

    def _start_service(self, name: str, command: str, echo: bool = True) -> None:
        if echo:
            self._print_text(f"$ {command} &", "dim")
        self._processes.start_service(name, command)

    # Output

    def _begin_step(self, title: str) -> None:
        self._step_number += 1
        self._console.print(f"\n{self._step_number}. {title}", style="bold cyan")

    def _check_result(self, has_passed: bool, result: str) -> None:
        """Print `result`, or fail the demo with it."""
        if not has_passed:
            raise OperationFailedError(f"the demo failed at step {self._step_number}: {result}")
        self._print_text(result, "bold")

    def _print_incidents(self, incidents: list[_LoggedIncident]) -> None:
        for incident in incidents:
            sources = ", ".join(incident["sources"])
            self._print_text(f"{incident['kind']} from {sources}: {incident['evidence']}", "bold red")

    def _print_text(self, text: str, style: str = "") -> None:
        self._print_indented(Text(text, style))

    def _print_indented(self, renderable: RenderableType) -> None:
        self._console.print(Padding(renderable, (0, 0, 0, 3), expand=False))


def _describe_content(message: Message) -> str:
    if isinstance(message, IncidentBatch):
        return f"B's incident, with the device as the pseudonym {message.summaries[-1].sources[0]}"
    fields = list(message.model_dump(exclude={"kind"}))
    if isinstance(message, TrainResponse):
        weight_count = len(ClientUpdate.from_bytes(message.body).model_delta)
        fields.append(f"{weight_count:,} noised weights, a noised count and sketch")
    elif message.kind in _BODY_DESCRIPTIONS:
        fields.append(_BODY_DESCRIPTIONS[message.kind])
    return ", ".join(fields)


def _format_gateway(name: str) -> str:
    return f"{GATEWAY_LETTERS[name]} {name}"


def _create_table(*headers: str) -> Table:
    table = Table(box=None, header_style="underline", pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in _NUMERIC_COLUMNS else "left")
    return table
