import os
import subprocess
import sys


def test_corrupt_input_never_crashes_hangs_or_reads_out_of_bounds(tmp_path, pytestconfig):
    """The fuzzer runs in a subprocess, because bounds checking is a compile-time option."""
    command = [sys.executable, "-m", "tests.support.packet_fuzzer", tmp_path / "corrupt_capture", "1500"]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, timeout=300)
    assert process.returncode == 0, process.stderr.decode()
