"""A deployed fleet on one machine: Mosquitto and the SOC in one network namespace, and each gateway in its own.

The namespaces have no route out. Optionally, each host has a small tmpfs disk and a clock offset of its own.
"""

import ctypes
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from agent.store.labeled_flows import FlowStore, LabeledBatch
from benchmarks.fleet.scan_capture import write_port_scan
from benchmarks.namespaces import Namespace
from benchmarks.processes import list_child_pids
from common.flows.feature_schema import FEATURE_NAMES
from common.messaging.mqtt_recorder import MqttRecorder
from common.model.artifact import Model
from common.runtime.process_group import ProcessGroup
from server.broker import mosquitto
from server.pki.certificate_authority import CertificateAuthority
from server.store.soc import SocStore

SOC_HOST, BROKER_HOST = "soc", "broker"
BROKER_ADDRESS = "192.0.2.1"
_CLONE_NEWNS = 0x20000
_READY_MESSAGES = {SOC_HOST: "serving model", BROKER_HOST: " running"}


class Deployment:
    def __init__(self, processes: ProcessGroup, exit_stack: ExitStack, isolate_hosts: bool) -> None:
        self.processes, self.directory, self._exit_stack, self._isolate_hosts = (
            processes,
            processes.directory,
            exit_stack,
            isolate_hosts,
        )
        self.gateways: list[str] = []
        self.networks: dict[str, Namespace] = {}
        self.addresses: dict[str, str] = {}  # of each gateway's uplink
        self._log_offsets: dict[str, int] = {}
        self._scan_count = 0
        self._add_host(SOC_HOST)
        self.networks[BROKER_HOST] = self.networks[SOC_HOST]
        self.networks[SOC_HOST].run_commands(f"ip address add {BROKER_ADDRESS}/32 dev lo")
        processes.run_command(f"ids-server init --host {BROKER_ADDRESS} --state-dir {SOC_HOST}")

    def add_gateway(self, name: str, settings: str = "") -> None:
        """Enroll a gateway that reads NAME.pcap, unless `settings` names another packet source.

        It is connected by a veth pair, which is `uplink` in its namespace and NAME in the SOC's.
        """
        self._add_host(name)
        self.gateways.append(name)
        soc_address, gateway_address = (f"198.51.100.{4 * len(self.gateways) + offset}" for offset in (1, 2))
        self.addresses[name] = gateway_address
        self.networks[SOC_HOST].run_commands(
            f"ip link add name {name} type veth peer name uplink netns {self.networks[name].path}",
            f"ip address add {soc_address}/30 dev {name}",
            f"ip link set dev {name} up",
        )
        self.networks[name].run_commands(
            f"ip address add {gateway_address}/30 dev uplink",
            "ip link set uplink up",
            f"ip route add {BROKER_ADDRESS} via {soc_address}",
        )
        source = "" if "interface:" in settings or "capture:" in settings else f"capture: {name}.pcap\n"
        (self.directory / f"{name}.yaml").write_text(f"state_dir: {name}\n{source}{settings}")
        self.write_scan_capture(name)
        self.processes.run_command(f"ids-server enroll {name} --state-dir {SOC_HOST}")
        self.processes.run_command(f"ids-agent enroll {name}.bundle --state-dir {name}")

    def _add_host(self, name: str) -> None:
        self.networks[name] = self._exit_stack.enter_context(closing(Namespace()))
        (self.directory / name).mkdir(0o700)
        if self._isolate_hosts:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m,mode=700", name, self.directory / name], check=True)
            self._exit_stack.callback(lambda: subprocess.run(["umount", "--lazy", self.directory / name]))
            self.set_clock_offset(name, 0)

    def start_service(self, name: str, **environment: str) -> None:
        host = SOC_HOST if name == BROKER_HOST else name
        command = {
            BROKER_HOST: f"mosquitto -c {SOC_HOST}/{mosquitto.BROKER_DIRECTORY}/{mosquitto.CONFIG_FILE}",
            SOC_HOST: f"ids-server serve --state-dir {SOC_HOST}",
        }.get(name, f"ids-agent start --config {name}.yaml")
        if self._isolate_hosts:
            python_path = filter(None, (str(Path(__file__).with_name("clock")), os.environ.get("PYTHONPATH")))
            environment |= {
                "PYTHONPATH": ":".join(python_path),
                "FEDIDS_BENCH_CLOCK": str(self.directory / f"{host}.clock"),
            }
        self._log_offsets[name] = len(self.processes.read_log(name)) if name in self._log_offsets else 0
        with self.networks[name].enter_namespace():
            self.processes.start_service(name, command, **environment)

    def is_ready(self, name: str) -> bool:
        return _READY_MESSAGES.get(name, "incidents go to") in self.processes.read_log(name)[self._log_offsets[name] :]

    def start_all(self) -> None:
        """Start the services that are not running, in sequence, so that the packet path is compiled only once."""
        for name in (BROKER_HOST, SOC_HOST, *self.gateways):
            if name not in self.processes.services:
                self.start_service(name)
                self.processes.wait_until(partial(self.is_ready, name), f"{name} to start")
        self.processes.wait_until(self.is_model_converged, "the gateways to load the model")

    def open_store(self) -> SocStore:
        return SocStore(self.directory / SOC_HOST)

    def is_model_converged(self) -> bool:
        """Return whether each gateway's heartbeat and status file both show the active model version."""
        with self.open_store() as store:
            reported_versions = [
                gateway and gateway.is_online and gateway.last_heartbeat and gateway.last_heartbeat.version
                for gateway in map(store.get_gateway, self.gateways)
            ]
            loaded_versions = [self.read_status(name).get("model_version") for name in self.gateways]
            return {*reported_versions, *loaded_versions} <= {store.get_active_version()}

    def read_status(self, name: str) -> dict[str, Any]:
        path = self.directory / name / "health.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def read_logged_incidents(self, name: str) -> list[dict[str, Any]]:
        *complete_lines, _ = (self.directory / name / "eve.json").read_text().split("\n")
        return [json.loads(line)["incident"] for line in complete_lines]

    def get_child_pids(self, name: str) -> list[int]:
        """Return the process ids of a gateway's trainer, or of the SOC's console."""
        return list_child_pids(self.processes.services[name].pid)

    def write_scan_capture(self, name: str) -> str:
        """Replace the gateway's capture file with a new port scan, and return the scanner's address."""
        self._scan_count += 1
        scanner_address = f"10.7.{self._scan_count // 250}.{self._scan_count % 250 + 1}"
        write_port_scan(self.directory / f"{name}.pcap", scanner_address, 1_700_000_000 + 3600 * self._scan_count)
        return scanner_address

    def store_labeled_flows(self, name: str, flow_count: int, label: str | None = None) -> None:
        """Fill the flow store with rows of the default model's public dataset, optionally of one `label`."""
        model = Model.load()
        mask = model.public_labels == model.classes.index(label) if label else model.public_labels >= 0
        indices = np.random.default_rng(0).choice(np.flatnonzero(mask), flow_count)
        features = np.zeros((flow_count, len(FEATURE_NAMES)), np.float32)
        features[:, [FEATURE_NAMES.index(column) for column in model.columns]] = model.public_rows[indices]
        labels = np.array(model.classes)[model.public_labels[indices]]
        with FlowStore(self.directory / name) as flow_store:
            flow_store.add_flows([LabeledBatch(np.arange(flow_count), features, labels)], flow_count)

    def set_link(self, gateway: str, up: bool) -> None:
        self.networks[SOC_HOST].run_commands(f"ip link set dev {gateway} {'up' if up else 'down'}")

    def set_clock_offset(self, host: str, offset_seconds: int) -> None:
        """Offset the wall clock of the processes of `host` only."""
        (self.directory / "clock").write_text(f"{offset_seconds:+d}\n")
        (self.directory / "clock").replace(self.directory / f"{host}.clock")

    def set_disk(self, host: str, full: bool) -> None:
        assert self._isolate_hosts, "set_disk requires isolate_hosts, or it would fill the machine's disk"
        filler = self.directory / host / "filler"
        if not full:
            filler.unlink()
            return
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    def start_recorder(self) -> MqttRecorder:
        """Call this after the last enrollment, which rewrites the ACL, and before the broker starts."""
        with self.open_store() as store:
            soc, login = store.identity, store.identity.generate_for_gateway("recorder")
        certificate = (
            CertificateAuthority(self.directory / SOC_HOST).issue_client_certificate(login.name, login.public_key).pem
        )
        with (self.directory / SOC_HOST / mosquitto.BROKER_DIRECTORY / "acl").open("a") as acl:
            acl.write("\nuser recorder\ntopic read fedids/#\n")
        with self.networks[SOC_HOST].enter_namespace():
            return self._exit_stack.enter_context(
                MqttRecorder(soc, login.model_copy(update={"certificate": certificate}))
            )


@contextmanager
def deploy_fleet(directory: Path, isolate_hosts: bool = False) -> Iterator[Deployment]:
    """With `isolate_hosts`, each host has its own disk and clock, and this thread stays in a new mount namespace."""
    if isolate_hosts:
        if ctypes.CDLL(None).unshare(_CLONE_NEWNS):
            raise PermissionError("creating a mount namespace requires root")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    directory.mkdir(exist_ok=True)
    with ExitStack() as exit_stack, ProcessGroup(directory) as processes:
        yield Deployment(processes, exit_stack, isolate_hosts)
