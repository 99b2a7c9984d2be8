import os
import subprocess
import sys

MODULE_SOURCES = {
    "constants.py": "STEP = 1\n",
    "callee.py": "from common.jit.decorators import jit_inline\nfrom constants import STEP\n"
    "@jit_inline\ndef step(value):\n    return value + STEP\n",
    "caller.py": "from common.jit.decorators import jit_kernel\nfrom callee import step\n"
    "@jit_kernel\ndef run(value):\n    return step(value)\n",
}


def test_cache_is_invalidated_by_changed_constant_or_callee(tmp_path, pytestconfig):
    def get_result_and_cache_hits():
        script = "from caller import run; print(run(10), len(run.stats.cache_hits))"
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
        return subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, env=environment).split()

    for name, text in MODULE_SOURCES.items():
        (tmp_path / name).write_text(text)
    assert get_result_and_cache_hits() == [b"11", b"0"]
    assert get_result_and_cache_hits() == [b"11", b"1"]
    (tmp_path / "constants.py").write_text("STEP = 2\n")
    assert get_result_and_cache_hits() == [b"12", b"0"]
    (tmp_path / "callee.py").write_text(MODULE_SOURCES["callee.py"].replace("+", "*"))
    assert get_result_and_cache_hits() == [b"20", b"0"]


def test_kernel_runs_with_one_warning_without_writable_cache(tmp_path, pytestconfig):
    for name, text in (
        MODULE_SOURCES | {"__pycache__": "a file, so that even root cannot create the directory"}
    ).items():
        (tmp_path / name).write_text(text)
    environment = {"PYTHONPATH": str(pytestconfig.rootpath), "HOME": str(tmp_path / "__pycache__")}
    command = [sys.executable, "-Bc", "from caller import run; print(run(10))"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (process.stdout, process.stderr.count("NUMBA_CACHE_DIR")) == ("11\n", 1)
