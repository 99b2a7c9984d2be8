"""An enrolled gateway on a live link: its CPU usage when idle, and whether training makes it drop packets."""

import signal
import socket
import time
from contextlib import closing
from dataclasses import dataclass

from benchmarks.fleet.deployment import Deployment
from benchmarks.fleet.scale import read_peak_memory_mb
from benchmarks.namespaces import UNASSIGNED_IP, Namespace, VethLink
from benchmarks.processes import get_cpu_seconds
from common.errors import OperationFailedError
from common.federation.job_config import JobConfig
from server.operations.jobs import submit_job

GATEWAY_NAME = "live"
IDLE_SECONDS = 40  # two heartbeats
STORED_FLOW_COUNT = 200_000
ROUND_COUNT = 8
PACKETS_PER_SECOND = 30_000
BURST_PACKET_COUNT = 300
MAX_SEND_SECONDS = 240


@dataclass(frozen=True)
class LoadResult:
    idle_cpu_fraction: float  # of a core
    sent_count: int
    duration_seconds: float
    captured_count: int
    dropped_count: int
    trainer_memory_mb: float


def measure_load(deployment: Deployment) -> LoadResult:
    deployment.add_gateway(GATEWAY_NAME, "interface: eth0\nfilter: udp")
    deployment.store_labeled_flows(GATEWAY_NAME, STORED_FLOW_COUNT)
    with closing(Namespace()) as sender, deployment.open_store() as store:
        VethLink(sender, deployment.networks[GATEWAY_NAME])
        deployment.start_all()
        pid = deployment.processes.services[GATEWAY_NAME].pid
        cpu_seconds_before = get_cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        idle_cpu_fraction = (get_cpu_seconds(pid) - cpu_seconds_before) / IDLE_SECONDS

        job_id = submit_job(store, JobConfig(rounds=ROUND_COUNT), "bench")
        sent_count, trainer_memory_mb, started_at = 0, 0.0, time.monotonic()
        with sender.enter_namespace(), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            while len(store.list_rounds(job_id)) < ROUND_COUNT and time.monotonic() < started_at + MAX_SEND_SECONDS:
                for _ in range(BURST_PACKET_COUNT):
                    sent_count += 1
                    udp_socket.sendto(b"reading", (UNASSIGNED_IP, 1024 + sent_count % 5000))
                if (
                    len(store.list_rounds(job_id)) in range(1, ROUND_COUNT - 1)
                    and sent_count % (50 * BURST_PACKET_COUNT) == 0
                ):
                    trainer_memory_mb = max(
                        [trainer_memory_mb, *map(read_peak_memory_mb, deployment.get_child_pids(GATEWAY_NAME))]
                    )
                time.sleep(max(started_at + sent_count / PACKETS_PER_SECOND - time.monotonic(), 0))
        duration_seconds = time.monotonic() - started_at
        if not store.list_rounds(job_id):
            raise OperationFailedError("the gateway did not train while packets were being transmitted")
        deployment.processes.stop_service(GATEWAY_NAME, signal.SIGTERM)
    status = deployment.read_status(GATEWAY_NAME)
    return LoadResult(
        idle_cpu_fraction, sent_count, duration_seconds, status["packets"], status["drops"], trainer_memory_mb
    )
