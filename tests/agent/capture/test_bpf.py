import os
import shutil
import subprocess

import pytest

from agent.capture.bpf import BPF_INSTRUCTION, DLT_EN10MB, compile_filter
from benchmarks.namespaces import create_isolated_link
from tests.support.requirements import skip_unless

EXPRESSIONS = ["not ip broadcast", "inbound", "outbound and tcp", "ifindex 1", "vlan 20 and ip broadcast", "mpls"]


@pytest.fixture
def namespace():
    skip_unless(
        os.geteuid() == 0 and shutil.which("ip") and shutil.which("tcpdump"), "needs root, iproute2 and tcpdump"
    )
    with create_isolated_link() as link, link.gateway.enter_namespace():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "address", "flush", "dev", "eth0"], check=True)
        yield


def compile_with_tcpdump(expression):
    output = subprocess.check_output(["tcpdump", "-i", "eth0", "-s", "512", "-ddd", expression], text=True)
    return b"".join(BPF_INSTRUCTION.pack(*map(int, line.split())) for line in output.splitlines()[1:])


@pytest.mark.parametrize("address", [None, "192.0.2.1/24"])
def test_compile_filter_matches_tcpdump_with_link_up_or_down(namespace, address):
    if address:
        subprocess.run(["ip", "address", "add", address, "dev", "eth0"], check=True)
    expected = {expression: compile_with_tcpdump(expression) for expression in EXPRESSIONS}
    for state in "up", "down":
        subprocess.run(["ip", "link", "set", "eth0", state], check=True)
        assert {expression: compile_filter(expression, "eth0", DLT_EN10MB, 512) for expression in expected} == expected
