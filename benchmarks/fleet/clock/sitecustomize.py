"""On PYTHONPATH, offsets a process's `time.time` by the seconds in the file that FEDIDS_BENCH_CLOCK names.

Linux has no namespace for the wall clock, and libfaketime 0.9.10 makes Python's `time.sleep` fail.
"""

import os
import time
from pathlib import Path

_system_time_ns, _offset_path = time.time_ns, Path(os.environ["FEDIDS_BENCH_CLOCK"])
time.time_ns = lambda: _system_time_ns() + int(_offset_path.read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
