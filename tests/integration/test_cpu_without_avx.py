"""Atom-class gateways have no AVX. QEMU's Snowridge model raises SIGILL where such a CPU does."""

import platform
import shutil
import subprocess
import sys

from tests.support.requirements import skip_unless
from tests.support.scapy_captures import write_datagrams


def test_flows_and_label_commands_run_without_avx(tmp_path, ids_agent):
    skip_unless(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "needs x86-64 and qemu-user")
    capture = write_datagrams(tmp_path / "a.pcap", [("10.0.0.5", 5000, "10.0.0.9", 53)])
    table = tmp_path / "a.csv"
    table.write_text(ids_agent("flows", capture).stdout)

    def run_emulated(*arguments):
        command = ["qemu-x86_64", "-cpu", "Snowridge", sys.executable, "-m", "agent", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "10.0.0.5" in run_emulated("flows", table)
    assert "worm" in run_emulated("label", table, "--as", "worm", "--dry-run", "--state-dir", tmp_path / "state")
