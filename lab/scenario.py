"""Scenarios and their registry. A scenario is one seeded instance of a family, and returns a `CaptureSpec`."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Script = TypeVar("Script", bound=Callable[..., Any])


class LabError(Exception):
    """A scenario could not run, or its capture failed verification."""


@dataclass(frozen=True)
class CaptureSpec:
    """The description of a capture, its endpoints, and the minimum metrics that it must reach."""

    description: str
    clients: list[str]  # addresses or networks; in an attack, the attackers
    servers: list[str]
    minimums: dict[str, float]  # keys are those of `lab.verification.compute_metrics`


@dataclass(frozen=True)
class Scenario:
    label: str
    family: str
    number: int
    script: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"{self.family}-{self.number}"

    @property
    def path(self) -> str:
        return f"{self.label}/{self.name}.pcap"


class ScenarioRandom(random.Random):
    """A random generator seeded by `seed` and the scenario's name, and so independent of other scenarios."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        super().__init__(f"{seed} {scenario.name}")
        self._number = scenario.number

    def round_robin(self, *options: T) -> T:
        """Select by scenario number, so that even a small family covers all `options`. Draws no random number."""
        return options[(self._number - 1) % len(options)]

    def choose(self, *options: T) -> T:
        return self.choice(options)

    def sample_up_to(self, options: Sequence[T], max_count: int) -> list[T]:
        return self.sample(options, self.randint(1, min(max_count, len(options))))

    def bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def log_uniform(self, low: float, high: float) -> float:
        """Draw a value between `low` and `high` whose logarithm is uniform."""
        return low * (high / low) ** self.random()

    def log_uniform_int(self, low: float, high: float) -> int:
        return round(self.log_uniform(low, high))

    def choose_port(self, *default_ports: int) -> int:
        return self.choice(default_ports) if self.bernoulli(0.88) else self.randint(1025, 30000)


SCENARIOS: dict[str, Scenario] = {}


def family(label: str, size: int) -> Callable[[Script], Script]:
    """Register `size` scenarios, named after the script.

    A coroutine function gets a `Testbed` in a sandbox. A plain function gets a `SyntheticFlood`, and sends nothing.
    """

    def register(script: Script) -> Script:
        for number in range(1, size + 1):
            scenario = Scenario(label, script.__name__.replace("_", "-"), number, script)
            SCENARIOS[scenario.name] = scenario
        return script

    return register
