"""Benchmark fedids against other flow meters, print Markdown tables, and exit non-zero if a target is missed."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import live
from benchmarks.processes import IDS_AGENT, Command, Measurement, compare_commands, measure_command
from benchmarks.report import Report

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
WORKLOADS = {  # name: (traffic profile of make_load.py, packet count)
    "mix": ("mix", 10_000_000),
    "flood": ("flood", 1_000_000),
    "flood10": ("flood", 10_000_000),
    "mix200k": ("mix", 200_000),
    "mix10k": ("mix", 10_000),
}
PEER_PACKAGES = {"argus": "argus-server", "suricata": "suricata"}  # program: Debian package
REPLAY, CSV, PARQUET = "`replay`", "`flows -o FILE.csv`", "`flows -o FILE.parquet`"
MIN_SPEEDUPS = {REPLAY: 3, CSV: 2}  # relative to the fastest peer
MAX_MEMORY_MB = 250
MAX_SMALL_REPLAY_SECONDS = 1.5
MAX_HELP_SECONDS = 0.3
SUITES = ("peers", "limits", "python-peers", "live")


def ensure_capture(workload: str, directory: Path) -> Path:
    """Return the path of the capture for `workload`, generating it if it does not exist."""
    path = directory / f"{workload}.pcap"
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        directory.mkdir(parents=True, exist_ok=True)
        profile, packet_count = WORKLOADS[workload]
        generator_path = BENCHMARKS_DIRECTORY / "make_load.py"
        temporary_path = path.with_suffix(".part")
        subprocess.run(
            [sys.executable, generator_path, profile, temporary_path, f"--packets={packet_count}"], check=True
        )
        temporary_path.rename(path)
    return path


def build_fedids_commands(capture: Path) -> dict[str, Command]:
    return {
        REPLAY: [IDS_AGENT, "replay", "--json", capture],
        CSV: [IDS_AGENT, "flows", capture, "-o", "flows.csv"],
        PARQUET: [IDS_AGENT, "flows", capture, "-o", "flows.parquet"],
    }


def build_peer_commands(capture: Path) -> dict[str, Command]:
    flows_only_options = "--runmode single --disable-detection -k none --set unix-command.enabled=no"
    return {
        "argus": ["argus", "-X", "-r", capture, "-w", "flows.argus"],
        "Suricata, detection off": ["suricata", "-r", capture, "-l", ".", *flows_only_options.split()],
    }


def warm_caches(capture: Path) -> int:
    """Load `capture` into the page cache and fill the JIT cache. Return the capture's packet count."""
    print(capture.name, file=sys.stderr)
    measure_command(build_fedids_commands(capture)[REPLAY])
    output = measure_command([IDS_AGENT, "flows", capture, "-o", os.devnull]).output
    match = re.search(r"([\d,]+) packets?:", output)
    return int(match[1].replace(",", "")) if match else 0


def benchmark_speed(
    report: Report, capture: Path, peer_commands: dict[str, Command], run_count: int, min_speedups: dict[str, int]
) -> None:
    packet_count = warm_caches(capture)
    measurements = compare_commands(peer_commands | build_fedids_commands(capture), run_count)
    fastest_peer_seconds = min(measurements[name].cpu_seconds for name in peer_commands)

    def build_row(name: str, measurement: Measurement) -> list[str]:
        speedup = fastest_peer_seconds / measurement.cpu_seconds
        cells = [
            name,
            f"{measurement.cpu_seconds:.2f}",
            f"{packet_count / measurement.cpu_seconds:,.0f}",
            f"{speedup:.2f}×",
            f"{measurement.peak_memory_mb:,.0f}",
        ]
        if name in min_speedups:
            target = min_speedups[name]
            return [*cells, report.check_target(f"{name} on {capture.stem}", f"{target}×", speedup >= target)]
        return [*cells, ""] if min_speedups else cells

    header = ["program", "CPU s", "packets per CPU s", "against the faster peer", "peak MB"]
    if min_speedups:
        header.append("target")
    rows = [build_row(name, measurement) for name, measurement in measurements.items()]
    report.print_table(f"{capture.stem}: {packet_count:,} packets", header, rows)


def benchmark_limits(report: Report, input_directory: Path, run_count: int) -> None:
    """Measure peak memory on a flood, and start-up time."""
    small_capture = ensure_capture("mix10k", input_directory)
    flood_capture = ensure_capture("flood10", input_directory)
    warm_caches(small_capture)
    startup = compare_commands(
        {"replay": build_fedids_commands(small_capture)[REPLAY], "help": [IDS_AGENT, "--help"]}, max(run_count, 5)
    )
    flood = measure_command(build_fedids_commands(flood_capture)[REPLAY])
    incidents = [json.loads(line)["incident"] for line in flood.output.splitlines() if line.startswith("{")]
    flow_count = sum(incident["flows"] for incident in incidents if incident["state"] == "closed")
    memory_metric = f"peak memory of `replay` on a flood, {flow_count:,} flows in its incident"
    results = [
        (memory_metric, flood.peak_memory_mb, MAX_MEMORY_MB, "MB"),
        ("`replay` of 10,000 packets, wall time", startup["replay"].wall_seconds, MAX_SMALL_REPLAY_SECONDS, "s"),
        ("`ids-agent --help`, wall time", startup["help"].wall_seconds, MAX_HELP_SECONDS, "s"),
    ]
    rows = [
        [metric, f"{value:.3g} {unit}", report.check_target(metric, f"{limit} {unit}", value <= limit)]
        for metric, value, limit, unit in results
    ]
    report.print_table("Memory and start-up", ["metric", "measured", "target"], rows)


def benchmark_python_peers(report: Report, interpreter: Path | None, input_directory: Path, run_count: int) -> None:
    if not interpreter:
        print("skipping nfstream and cicflowmeter: pass --python with an interpreter that has them", file=sys.stderr)
        return
    for tool, workload in (("nfstream", "mix200k"), ("cicflowmeter", "mix10k")):
        capture = ensure_capture(workload, input_directory)
        script_path = BENCHMARKS_DIRECTORY / "python_peers.py"
        command: Command = [interpreter.absolute(), "-I", script_path, tool, capture, "flows.csv"]
        benchmark_speed(report, capture, {tool: command}, run_count, {})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--inputs", type=Path, default=Path("build/loads"), help="cache directory for captures (4 GB)")
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=3, help="runs per program, for the median")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--capture", type=Path, action="append", default=[], help="also benchmark this capture")
    parser.add_argument("--python", type=Path, help="an interpreter that has nfstream and cicflowmeter")
    return parser.parse_args()


def main() -> None:
    options, report = parse_arguments(), Report()
    input_directory = options.inputs.resolve()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has cached bytecode
    os.environ["PATH"] += ":/usr/sbin"  # where Debian puts argus and hping3
    missing_packages = [package for program, package in PEER_PACKAGES.items() if not shutil.which(program)]
    if missing_packages and ("peers" in options.only or options.capture):
        sys.exit(f"The comparison needs argus and Suricata. On Debian: apt-get install {' '.join(missing_packages)}")
    if "peers" in options.only:
        for capture in (ensure_capture("mix", input_directory), ensure_capture("flood", input_directory)):
            benchmark_speed(report, capture, build_peer_commands(capture), options.runs, MIN_SPEEDUPS)
    for capture in map(Path.resolve, options.capture):
        benchmark_speed(report, capture, build_peer_commands(capture), options.runs, {})
    if "limits" in options.only:
        benchmark_limits(report, input_directory, options.runs)
    if "python-peers" in options.only:
        benchmark_python_peers(report, options.python, input_directory, options.runs)
    if "live" in options.only:
        live.benchmark_live_capture(report)
    report.exit_if_targets_missed()


if __name__ == "__main__":
    main()
