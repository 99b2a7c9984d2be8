"""Records scenarios concurrently, and adds each capture that passes verification to the manifest."""

import asyncio
import csv
import inspect
import io
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE

from common.storage.atomic_write import open_atomic
from lab import sandbox
from lab.scenario import CaptureSpec, LabError, Scenario, ScenarioRandom
from lab.synthetic import SyntheticFlood
from lab.verification import verify_capture

START_INTERVAL_SECONDS = 0.5  # startup is CPU-intensive, and CPU contention distorts other scenarios' timing
COLUMNS = ["path", "label", "attacker_ips", "victim_ips", "source", "description"]


class Manifest:
    """manifest.csv. Rows of earlier runs are kept, and each update is atomic, so a run can be interrupted."""

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / "manifest.csv"
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._rows = {row["path"]: list(row.values()) for row in csv.DictReader(lines)}

    def add(self, scenario: Scenario, spec: CaptureSpec) -> None:
        addresses = ["", ""] if scenario.label == "benign" else [" ".join(spec.clients), " ".join(spec.servers)]
        self._rows[scenario.path] = [scenario.path, scenario.label, *addresses, "lab", spec.description]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([COLUMNS, *sorted(self._rows.values())])
        with open_atomic(self._path) as file:
            file.write(text.getvalue().encode())


async def record_scenarios(scenarios: list[Scenario], output_directory: Path, seed: int, jobs: int = 1) -> list[str]:
    """Record up to `jobs` scenarios at a time, and return the names of those that failed."""
    manifest, semaphore, failed = Manifest(output_directory), asyncio.Semaphore(jobs), []

    async def record_one(scenario: Scenario) -> None:
        capture = output_directory / scenario.path
        capture.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = capture.with_suffix(".part")
        try:
            spec = (
                await _record_live(scenario, seed, temporary_path)
                if is_live(scenario)
                else _write_synthetic(scenario, seed, temporary_path)
            )
            metrics = verify_capture(spec, temporary_path)
            temporary_path.replace(capture)
            summary = f"{metrics['packets']} packets sent in {metrics['seconds']:.3g} s"
            manifest.add(scenario, replace(spec, description=f"{spec.description}; {summary}"))
            print(f"{scenario.path}: {summary}", file=sys.stderr)
        except LabError as error:
            failed.append(scenario.name)
            print(f"{scenario.path}: FAILED: {error}", file=sys.stderr)
        finally:
            temporary_path.unlink(missing_ok=True)
            semaphore.release()

    async with asyncio.TaskGroup() as group:
        for scenario in scenarios:
            await semaphore.acquire()
            group.create_task(record_one(scenario))
            await asyncio.sleep(START_INTERVAL_SECONDS if is_live(scenario) else 0)
    return failed


def is_live(scenario: Scenario) -> bool:
    return inspect.iscoroutinefunction(scenario.script)


def _write_synthetic(scenario: Scenario, seed: int, capture: Path) -> CaptureSpec:
    flood = SyntheticFlood(ScenarioRandom(scenario, seed))
    spec = scenario.script(flood)
    flood.save(capture)
    return spec


async def _record_live(scenario: Scenario, seed: int, capture: Path) -> CaptureSpec:
    # A minimal environment hides the user's proxy, keys and settings from the tools.
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parents[1]), "HOME": "/run/lab"}
    command = sandbox.build_command(scenario, seed, capture)
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, process_group=0
    )
    try:
        stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()
    if process.returncode:
        raise LabError(stderr.decode(errors="replace").strip())
    return CaptureSpec(**json.loads(stdout))
