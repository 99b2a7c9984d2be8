"""The scenario registry. Importing a module registers its families."""

from lab.scenario import SCENARIOS
from lab.scenarios import benign, bruteforce, ddos, dos, portscan, spoofed, tunnel

__all__ = ["SCENARIOS", "benign", "bruteforce", "ddos", "dos", "portscan", "spoofed", "tunnel"]
