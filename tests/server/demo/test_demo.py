import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from common.runtime.polling import wait_until


def find_processes_in(directory):
    pids = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(directory):
                pids.append(link.parent.name)
    return pids


def test_demo_detects_attack_only_after_training_and_login_url_opens_console(tmp_path):
    command, output = [sys.executable, "-m", "server", "demo"], ""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, text=True, **streams) as demo:
        try:
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
            assert "it stops automatically" in output
            browser = build_opener(HTTPCookieProcessor(), ProxyHandler({}))
            assert "exfiltration" in browser.open(re.search(r"http://127.0.0.1:\S+", output)[0]).read().decode()
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    assert "B's log has 0 incidents: a false negative." in output
    assert re.search(r"Now (\S+) exfiltrates data.*exfiltration from \1:", output, re.DOTALL)
    assert re.search(r"A baggage .* exfiltration.* ε = 1\.000 ", output)
    assert re.search(r"gateways +update +60 ", output)
    assert (find_processes_in(tmp_path), list(tmp_path.glob("fedids-demo-*"))) == ([], [])


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_demo(tmp_path, signal_number):
    command = [sys.executable, "-m", "server", "demo"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stdout=subprocess.DEVNULL) as demo:
        try:
            wait_until(lambda: list(tmp_path.glob("*/baggage/lock")), timeout_seconds=120)
            assert len(find_processes_in(tmp_path)) >= 2
        finally:
            demo.send_signal(signal_number)
    assert demo.returncode != 0
    wait_until(lambda: not find_processes_in(tmp_path), timeout_seconds=120)
    assert signal_number == signal.SIGKILL or not list(tmp_path.glob("fedids-demo-*"))
