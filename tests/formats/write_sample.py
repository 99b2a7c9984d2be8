"""Writes VERSION.tar.xz beside this file: the state of a small fleet, as that release's own services leave it.

    python -m tests.formats.write_sample

It needs Mosquitto. The traffic and the keys are generated for the sample, and the keys protect nothing. Once a version
is released, its sample is never written again.
"""

import dataclasses
import json
import os
import signal
import socket
import tarfile
import tempfile
import tomllib
from pathlib import Path

from agent.store.labeled_flows import FlowStore
from agent.store.status_file import ServiceStatus
from common.model.artifact import Model
from common.runtime.process_group import ProcessGroup
from server.store.accounts import AccountStore, CredentialType
from server.store.incidents import IncidentStore
from server.store.soc import SocStore
from server.store.verdicts import VerdictAction
from tests.support.scapy_captures import write_datagrams, write_scan

SAMPLES_DIRECTORY = Path(__file__).parent
SOC_OPTIONS, GATEWAY_OPTIONS = "--state-dir soc", "--config agent.yaml"
ARCHIVED_PATHS = ("soc", "gateway", "baggage.bundle", "site.model", "logins.json")
ACCOUNT_NAMES = {"user": "ana", "token": "siem"}
# Temporary files, and Mosquitto's files, which contain absolute paths.
EXCLUDED_FILENAMES = {"lock", "task.json", "mosquitto.conf", "mosquitto.pid"}


def write_lookups(path, client, count):
    return write_datagrams(path, [(client, 5000 + index, "10.0.0.2", 53) for index in range(count)])


class SampleFleet(ProcessGroup):
    def start_fleet(self):
        default_model = Model.load()
        public_subset = {
            "public_rows": default_model.public_rows[::10],
            "public_labels": default_model.public_labels[::10],
        }
        dataclasses.replace(default_model, **public_subset).save(self.directory / "site.model")
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            port = free_socket.getsockname()[1]
        self.run_command(f"ids-server init --host 127.0.0.1 --broker-port {port} {SOC_OPTIONS}")
        config = self.directory / "soc/broker/mosquitto.conf"
        config.write_text(config.read_text().replace(f"listener {port}", f"listener {port} 127.0.0.1"))
        for command in "enroll baggage", "enroll stolen", "revoke stolen":
            self.run_command(f"ids-server {command} {SOC_OPTIONS}")
        self.start_service("broker", f"mosquitto -c {config}")
        self.start_service("soc", f"ids-server serve --model site.model --port 0 --metrics off {SOC_OPTIONS}")
        (self.directory / "agent.yaml").write_text(
            "capture: wire.pcap\nstate_dir: gateway\nmetrics: off\nprivacy: {epsilon: 2}\nstore: {max_flows: 550}\n"
        )
        self.run_command(f"ids-agent enroll baggage.bundle {GATEWAY_OPTIONS}")
        write_lookups(self.directory / "wire.pcap", "10.0.0.1", 5)
        self.start_service("gateway", f"ids-agent start {GATEWAY_OPTIONS}")
        self.wait_until(lambda: self.gateway_status and self.gateway_status.captures_read, "the first capture")

    @property
    def gateway_status(self):
        return ServiceStatus.read(self.directory / "gateway")

    def run_scan(self, scanner):
        """Give the gateway a port scan from `scanner`, and return the id of the incident."""
        previous_count = self.gateway_status.captures_read
        write_scan(self.directory / "next.pcap", scanner).replace(self.directory / "wire.pcap")
        self.wait_until(lambda: self.gateway_status.captures_read > previous_count, "the scan")
        return json.loads((self.directory / "gateway/eve.json").read_text().splitlines()[-1])["incident"]["id"]

    def label_lookups(self, client, count):
        write_lookups(self.directory / "clean.pcap", client, count)
        self.run_command(f"ids-agent label --as benign clean.pcap {GATEWAY_OPTIONS}")

    def run_scenario(self, soc, incidents, flow_store):
        def get_last_round():
            return flow_store.get_last_update(soc.identity.soc_key)[:2]

        self.wait_until(
            lambda: (heartbeat := soc.get_gateway("baggage").last_heartbeat) and heartbeat.version == 1, "the gateway"
        )
        self.label_lookups("10.0.1.1", 40)
        (self.directory / "job.yaml").write_text("rounds: 20\n")
        self.run_command(f"ids-server train job.yaml {SOC_OPTIONS}")
        self.wait_until(lambda: self.gateway_status.is_personalized, "the personalized model")

        incident_id = self.run_scan("10.0.0.5")
        self.wait_until(lambda: incidents.get_last_event_sequence() == 2, "the incident reports")
        incidents.record_verdict("baggage", incident_id, VerdictAction.DISMISS, None, "ana")
        self.wait_until(lambda: not incidents.count_pending_verdicts(), "the verdict")
        self.label_lookups("10.0.1.2", 20)  # exceeds store.max_flows, which evicts ten earlier rows
        self.label_lookups("10.0.1.2", 20)
        self.run_command(f"ids-agent label --undo last {GATEWAY_OPTIONS}")

        # Kill the broker while the gateway delays its third update, so that both sides have pending messages.
        (self.directory / "job.yaml").write_text("rounds: 10\n")
        self.start_service("train", f"ids-server train job.yaml {SOC_OPTIONS}")
        self.wait_until(lambda: get_last_round() >= (2, 3), "the third round")
        self.stop_service("broker", signal.SIGKILL)
        self.stop_service("train", signal.SIGKILL)
        incidents.record_verdict("baggage", incident_id, VerdictAction.RECLASSIFY, "worm", "ana")
        self.run_scan("10.0.0.6")
        for service in "gateway", "soc":
            self.stop_service(service, signal.SIGTERM)
        assert (get_last_round(), len(soc.list_rounds(2))) == ((2, 3), 2), (
            "the broker was killed too late; run this again"
        )

    def add_logins(self):
        logins = {
            credential_type: self.run_command(f"ids-server {credential_type} {name} {SOC_OPTIONS}").strip()
            for credential_type, name in ACCOUNT_NAMES.items()
        }
        with AccountStore(self.directory / "soc") as accounts:
            logins["session"] = accounts.issue_credential(CredentialType.SESSION, "ana")
        (self.directory / "logins.json").write_text(json.dumps(logins))


def filter_archive_member(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if Path(member.name).name in EXCLUDED_FILENAMES else member


def main():
    version = tomllib.loads((SAMPLES_DIRECTORY.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    os.environ["SUDO_USER"] = "owner"  # the actor in the stored records
    with tempfile.TemporaryDirectory() as name, SampleFleet(directory := Path(name)) as fleet:
        fleet.start_fleet()
        with (
            SocStore(directory / "soc") as soc,
            IncidentStore(directory / "soc") as incidents,
            FlowStore(directory / "gateway") as flow_store,
        ):
            fleet.run_scenario(soc, incidents, flow_store)
        fleet.add_logins()
        with tarfile.open(SAMPLES_DIRECTORY / f"{version}.tar.xz", "w:xz", preset=9) as archive:
            for path in ARCHIVED_PATHS:
                archive.add(directory / path, path, filter=filter_archive_member)


if __name__ == "__main__":
    main()
