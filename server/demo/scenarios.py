"""The traffic for each step of the demo. Each scenario has its own seed, and therefore its own devices."""

import time
from pathlib import Path
from typing import NamedTuple

from server.demo import device_models

ATTACK_CLASS = "exfiltration"
GATEWAY_A, GATEWAY_B, GATEWAY_C = GATEWAY_NAMES = ("baggage", "terminal", "building")


class TrafficScenario(NamedTuple):
    system: str
    seed: int
    duration_minutes: int
    compromised_host_count: int = 0

    def write_capture(self, path: Path) -> device_models.GeneratedTraffic:
        """Write a capture that ends at the current time."""
        duration_seconds = 60 * self.duration_minutes
        traffic = device_models.generate_traffic(
            self.system, self.seed, int(time.time()) - duration_seconds, duration_seconds, self.compromised_host_count
        )
        traffic.pcap_generator.write(path)
        return traffic


BASELINE_SCENARIOS = (
    TrafficScenario(GATEWAY_A, 1, 3),
    TrafficScenario(GATEWAY_B, 2, 3),
    TrafficScenario(GATEWAY_C, 3, 3),
)
UNDETECTED_ATTACK_SCENARIO = TrafficScenario(GATEWAY_B, 4, 3, compromised_host_count=1)
TRAINING_SCENARIOS = (
    TrafficScenario(GATEWAY_A, 5, 10, compromised_host_count=6),
    TrafficScenario(GATEWAY_B, 6, 20),
    TrafficScenario(GATEWAY_C, 7, 30),
)
BENIGN_TEST_SCENARIO = TrafficScenario(GATEWAY_B, 8, 15)
ATTACK_TEST_SCENARIO = TrafficScenario(GATEWAY_B, 9, 3, compromised_host_count=1)
