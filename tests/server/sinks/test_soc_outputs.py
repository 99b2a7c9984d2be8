import subprocess
import sys
from contextlib import nullcontext

from server.console.supervisor import ListenConfig
from server.service import SocOutputs


def test_console_opens_account_store_on_full_disk(tmp_path, store, monkeypatch):
    script = (
        "import pathlib, resource, sys; from server.store.accounts import AccountStore; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); AccountStore(pathlib.Path(sys.argv[1]))"
    )
    monkeypatch.setattr("server.service.run_console", lambda *_: nullcontext())
    with SocOutputs(ListenConfig(port=0), "off", None).open_outputs(tmp_path, store):
        result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
