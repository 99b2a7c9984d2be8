"""Benchmark a deployed fleet with Mosquitto: python -m benchmarks.fleet [faults] [kills] [scale] [load]

It needs root, mosquitto, iproute2 and nmap, and exits with a non-zero status if a target is missed.
"""

import argparse
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from benchmarks.fleet.deployment import deploy_fleet
from benchmarks.fleet.faults import FaultInjector, build_fault_schedule
from benchmarks.fleet.kills import KillTrials
from benchmarks.fleet.load import STORED_FLOW_COUNT, measure_load
from benchmarks.fleet.scale import ResourceUsage, ScaleResult, SimulatedGateways
from benchmarks.report import Report

GATEWAY_COUNT, INCIDENT_COUNT = 1000, 100_000
SCALE_FACTOR = 10  # between the small load and the full load
MAX_GROWTH_FACTOR = 12  # of time and memory: linear in SCALE_FACTOR, with a 20% tolerance


def _format_violations(report: Report, violations: dict[str, int]) -> list[list[str]]:
    return [[name, f"{count}", report.check_target(name, "0", count == 0)] for name, count in violations.items()]


def run_fault_benchmark(report: Report, directory: Path, options: argparse.Namespace) -> None:
    with deploy_fleet(directory / "faults", isolate_hosts=True) as deployment:
        injector = FaultInjector(deployment, options.seed)
        injector.inject_faults(build_fault_schedule(options.faults, options.seed))
        result = injector.wait_for_recovery()
    has_progress = result.version_count > 1 and result.update_count > 0 and result.incident_count > 0
    rows = [
        ["faults", ", ".join(f"{count} {fault}" for fault, count in sorted(result.fault_counts.items())), ""],
        ["jobs", ", ".join(f"{count} {state}" for state, count in sorted(result.job_counts.items())), ""],
        ["job failures", "; ".join(result.job_failures) or "none", ""],
        ["model versions", f"{result.version_count}", ""],
        ["updates sent", f"{result.update_count}, and {result.resend_count} resends", ""],
        ["incidents at the SOC", f"{result.incident_count}", ""],
        [
            "the fleet made progress",
            "yes" if has_progress else "no",
            report.check_target("progress", "yes", has_progress),
        ],
        *_format_violations(report, result.violations),
    ]
    report.print_table(f"{options.faults} faults, seed {options.seed}", ["what", "count", "target"], rows)


def run_kill_benchmark(report: Report, directory: Path, options: argparse.Namespace) -> None:
    with deploy_fleet(directory / "kills") as deployment:
        trials = KillTrials(deployment, options.seed)
        trials.run_trials(options.kills)
        violations = trials.count_violations()
    title = f"{trials.attack_counts.total()} kills at an incident's opening or closing, seed {options.seed}"
    report.print_table(title, ["what", "count", "target"], _format_violations(report, violations))


def _compute_median_usage(usages: Iterable[ResourceUsage]) -> ResourceUsage:
    return ResourceUsage._make(map(statistics.median, zip(*usages, strict=True)))


def _compute_median_result(results: list[ScaleResult]) -> ScaleResult:
    return ScaleResult(
        _compute_median_usage(result.round_usage for result in results),
        statistics.median(result.rollout_seconds for result in results),
        _compute_median_usage(result.ingestion_usage for result in results),
    )


def _format_usage(name: str, usage: ResourceUsage, target: str = "", rollout_seconds: float | None = None) -> list[str]:
    rollout = "" if rollout_seconds is None else f"; all have the model after {rollout_seconds:.1f} s"
    wall_time = f"{usage.wall_seconds:.1f} s{rollout}"
    return [name, wall_time, f"{usage.cpu_seconds:.2f} s", f"{usage.peak_memory_mb:.0f} MB", target]


def _format_growth(report: Report, name: str, small: ResourceUsage, full: ResourceUsage) -> list[str]:
    factors = [full_value / small_value for small_value, full_value in zip(small, full, strict=True)]
    is_met = max(factors) <= MAX_GROWTH_FACTOR
    target = report.check_target(f"{SCALE_FACTOR}× the {name}", f"at most {MAX_GROWTH_FACTOR}×", is_met)
    return ["growth", *(f"{factor:.1f}×" for factor in factors), target]


def run_scale_benchmark(report: Report, directory: Path, options: argparse.Namespace) -> None:
    """Alternate between the two loads, each time on a new SOC, so that drift affects both equally."""
    results: dict[int, list[ScaleResult]] = {SCALE_FACTOR: [], 1: []}
    for run_index, divisor in itertools.product(range(options.runs), results):
        with (
            deploy_fleet(directory / f"scale-{run_index}-{divisor}") as deployment,
            closing(SimulatedGateways(deployment, GATEWAY_COUNT // divisor)) as gateways,
        ):
            result = ScaleResult(*gateways.measure_round(), gateways.measure_ingestion(INCIDENT_COUNT // divisor))
        results[divisor].append(result)
        print(f"  1/{divisor} of the load: {result}", file=sys.stderr)
    small, full = map(_compute_median_result, results.values())
    round_target = report.check_target("a round", "10 s", full.round_usage.wall_seconds <= 10)
    memory_target = report.check_target("the SOC's memory", "1 GB", full.ingestion_usage.peak_memory_mb <= 1000)
    rows = [
        _format_usage(
            f"{GATEWAY_COUNT // SCALE_FACTOR:,} gateways' round", small.round_usage, "", small.rollout_seconds
        ),
        _format_usage(f"{GATEWAY_COUNT:,} gateways' round", full.round_usage, round_target, full.rollout_seconds),
        _format_growth(report, "gateways", small.round_usage, full.round_usage),
        _format_usage(f"{INCIDENT_COUNT // SCALE_FACTOR:,} incidents", small.ingestion_usage),
        _format_usage(f"{INCIDENT_COUNT:,} incidents", full.ingestion_usage, memory_target),
        _format_growth(report, "incidents", small.ingestion_usage, full.ingestion_usage),
    ]
    header = ["what", "wall time", "the SOC's CPU", "the SOC's peak memory", "target"]
    report.print_table(f"Scale, medians of {options.runs} runs", header, rows)


def run_load_benchmark(report: Report, directory: Path, _: argparse.Namespace) -> None:
    with deploy_fleet(directory / "load") as deployment:
        result = measure_load(deployment)
    lost_count = max(result.dropped_count, result.sent_count - result.captured_count)
    packet_rate = result.sent_count / result.duration_seconds
    idle_target = report.check_target("idle", "under 1%", result.idle_cpu_fraction < 0.01)
    rows = [
        ["idle", f"{result.idle_cpu_fraction:.2%} of a core", idle_target],
        [
            f"training on {STORED_FLOW_COUNT:,} flows, in {result.trainer_memory_mb:.0f} MB",
            f"{lost_count:,} of {result.sent_count:,} packets lost, at {packet_rate:,.0f} a second",
            report.check_target("packets lost while training", "0", lost_count == 0),
        ],
    ]
    report.print_table("A live gateway", ["while", "measured", "target"], rows)


BENCHMARKS = {
    "faults": run_fault_benchmark,
    "kills": run_kill_benchmark,
    "scale": run_scale_benchmark,
    "load": run_load_benchmark,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--faults", type=int, default=200, help="the number of faults to inject")
    parser.add_argument("--kills", type=int, default=5, help="kills for each packet source and transition")
    parser.add_argument("--runs", type=int, default=5, help="runs of each load, for `scale`")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty directory in which to keep the logs")
    options = parser.parse_args()
    if unknown_parts := {*options.parts} - {*BENCHMARKS}:
        parser.error(f"unknown part: {unknown_parts.pop()}")
    if os.geteuid() or not all(map(shutil.which, ("mosquitto", "ip", "nmap"))):
        sys.exit("This needs root, and Debian's mosquitto, iproute2 and nmap.")
    report, started_at = Report(), time.monotonic()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in options.parts or BENCHMARKS:
            BENCHMARKS[name](report, (options.keep or Path(temporary_directory)).resolve(), options)
    minutes = (time.monotonic() - started_at) / 60
    print(f"It took {minutes:.1f} minutes;", report.check_target("the whole run", "under 25", minutes < 25))
    report.exit_if_targets_missed()


if __name__ == "__main__":
    main()
