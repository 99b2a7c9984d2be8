"""Times each page, filter and API list of a running SOC that holds a large fleet's history.

    python -m benchmarks.console [--incidents N] [--gateways N] [--state-dir DIR]

Exits non-zero if a median is over the target.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

from benchmarks.console_load import JOB_COUNT, populate_state_directory, record_heartbeats
from benchmarks.processes import get_cpu_seconds, list_child_pids
from common.runtime.process_group import ProcessGroup
from server.store.accounts import INITIAL_USERNAME, AccountStore, CredentialType
from server.store.incident_records import IncidentRecord
from server.store.incident_search import IncidentQuery
from server.store.incidents import INCIDENTS_DB_FILE, IncidentStore

TARGET_MS = 200
RUN_COUNT = 7


def build_request_paths(old_incident: IncidentRecord) -> dict[str, str]:
    """Return the paths to time, by description. `old_incident` is one of the oldest in the store."""
    incident_path = f"/incidents/{old_incident.gateway}/{old_incident.report.id}"
    filters = {
        "all": "",
        "an old page": f"before={old_incident.key}",
        "the busiest gateway": "gateway=terminal-000",
        "the least active gateway": "gateway=building-999",
        "a kind": "kind=ddos",
        "ongoing": "state=open",
        "awaiting a verdict": "verdict=none",
        "dismissed": "verdict=dismissed",
        "last hour": "last=1h",
        "last 30 days": "last=30d",
        "an old day": time.strftime("until=%Y-%m-%dT%H:%M:%S", time.gmtime(old_incident.reported_at + 86_400)),
        "every filter": "gateway=terminal-000&kind=dos&state=closed&verdict=none&last=30d&q=192.168.3",
        "an address": f"q={old_incident.report.sources[0]}",
        "a /24": "q=10.3.7.0/24",
        "a /8": "q=10.0.0.0/8",
        "an id": f"q={old_incident.report.id}",
        "a prefix": "q=brute",
        "an unknown word": "q=zebra",
        "two frequent words with no common match": "q=portscan+connections",
        "the same, with filters": "q=portscan+connections+tcp&state=closed&verdict=none",
        "eight frequent words": "q=ports+on+1+host+in+s+99+unanswered",
        "eight with no common match": "q=tcp+in+s+1+to+host+ports+192.168&state=closed&verdict=none",
    }
    return {
        "overview": "/",
        **{f"incidents: {name}": f"/incidents?{query}" for name, query in filters.items()},
        "an incident": incident_path,
        "a verdict": f"/api{incident_path}/verdict",
        "gateways": "/gateways",
        "gateways: filtered": "/gateways?q=apron&status=online&offset=100",
        "jobs": "/jobs",
        "a job": f"/jobs/{JOB_COUNT}",
        "models": "/models",
        **{f"API: {name}": f"/api/{name}" for name in ("overview", "incidents", "gateways", "jobs", "models")},
        **{f"API: 1,000 {name}": f"/api/{name}?limit=1000" for name in ("incidents", "gateways")},
    }


def get_total_cpu_seconds(soc_pid: int) -> float:
    return sum(map(get_cpu_seconds, (soc_pid, *list_child_pids(soc_pid))))


def measure_requests(state_directory: Path) -> float:
    """Print a table of response times, and return the highest median in ms."""
    with IncidentStore(state_directory) as store:
        (old_incident,) = store.get_incidents(store.search_keys(IncidentQuery(until=time.time() - 29 * 86_400), 1))
        size_mb = (state_directory / INCIDENTS_DB_FILE).stat().st_size / 1e6
        print(f"{store.count_incidents():,} incidents, {size_mb:,.0f} MB\n")
    with (
        tempfile.TemporaryDirectory() as log_directory,
        ProcessGroup(Path(log_directory)) as soc,
        AccountStore(state_directory) as accounts,
    ):
        soc.start_service("soc", f"ids-server serve --state-dir {state_directory.resolve()} --port 0 --metrics off")
        soc.wait_until(lambda: "connected" in soc.read_log("soc"), "the SOC")
        (url,) = re.findall(r"the console is at (\S+)", soc.read_log("soc"))
        opener = build_opener(HTTPCookieProcessor(), ProxyHandler({}))
        soc_pid, max_median_ms = soc.services["soc"].pid, 0.0
        login_token = accounts.issue_credential(CredentialType.LOGIN_TOKEN, INITIAL_USERNAME)
        opener.open(f"{url}/login?link={login_token}").close()
        print("| request | median ms | slowest ms | the SOC's CPU ms |\n| --- | ---: | ---: | ---: |")
        for name, path in build_request_paths(old_incident).items():
            record_heartbeats(state_directory)
            wall_times_ms, cpu_times_ms = [], []
            for run in range(RUN_COUNT):
                body = b'{"action": "%s"}' % (b"dismiss", b"confirm")[run % 2] if path.endswith("/verdict") else None
                request = Request(url + path, body, {"Origin": url, "Content-Type": "application/json"})
                start_cpu_seconds, start_time = get_total_cpu_seconds(soc_pid), time.perf_counter()
                with opener.open(request) as response:
                    response.read()
                wall_times_ms.append(1000 * (time.perf_counter() - start_time))
                cpu_times_ms.append(1000 * (get_total_cpu_seconds(soc_pid) - start_cpu_seconds))
            median_ms, cpu_ms = statistics.median(wall_times_ms), statistics.median(cpu_times_ms)
            print(f"| {name} | {median_ms:.0f} | {max(wall_times_ms):.0f} | {cpu_ms:.0f} |")
            max_median_ms = max(max_median_ms, median_ms)
        start_cpu_seconds = get_total_cpu_seconds(soc_pid)
        with opener.open(f"{url}/api/incidents.csv?last=7d") as response:
            row_count = sum(1 for _ in response) - 1
        export_cpu_seconds = get_total_cpu_seconds(soc_pid) - start_cpu_seconds
        print(f"\nThe export of a week: {row_count:,} rows in {export_cpu_seconds:.1f} CPU seconds")
        return max_median_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=1_000_000)
    parser.add_argument("--gateways", type=int, default=1000)
    parser.add_argument("--state-dir", type=Path, help="keep the generated history in this directory, and reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = options.state_dir or Path(temporary_directory)
        if not any(state_directory.glob("*")):
            populate_state_directory(state_directory, options.incidents, options.gateways)
            (state_directory / "benchmark").touch()
        if not (state_directory / "benchmark").exists():
            sys.exit(
                f"{state_directory} was not created by this benchmark, which records verdicts; pass an empty directory"
            )
        if (max_median_ms := measure_requests(state_directory)) > TARGET_MS:
            sys.exit(f"the slowest median is {max_median_ms:.0f} ms, and the target is {TARGET_MS} ms")


if __name__ == "__main__":
    main()
