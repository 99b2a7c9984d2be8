"""Implements `ids-agent replay`: runs the detection pipeline on capture files, and prints the incidents."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from agent.offline.signals import defer_first_sigint
from common.capture.reader import CaptureReader
from common.cli.progress import track_progress
from common.detection.allowlist import AllowRule
from common.detection.pipeline import DetectionPipeline
from common.errors import ConfigError, FedidsError, format_error
from common.events.eve import format_eve_time
from common.events.incident import Incident
from common.flows.capture_stats import print_capture_stats
from common.model.artifact import Model
from common.packets.addresses import parse_networks
from common.text import format_count, split_list


def replay_captures(
    paths: Sequence[Path], model_path: Path | None, allowed_networks: Sequence[str], as_json: bool
) -> bool:
    """Print the incidents of each capture, continuing after errors. Return whether all were read without error."""
    model = Model.load(model_path)
    try:
        allow_rules = [
            AllowRule(network) for network in parse_networks("--allow", split_list(" ".join(allowed_networks)))
        ]
    except ValueError as error:
        raise ConfigError(str(error)) from None
    defer_first_sigint(paths)
    is_successful = True
    for path in paths:
        pipeline = DetectionPipeline(model, allow_rules, seed=0)  # a fixed seed makes the incidents reproducible
        try:
            _replay_capture(path, pipeline, as_json)
        except BrokenPipeError:
            raise
        except (FedidsError, OSError) as error:
            print(f"ids-agent: {format_error(error)}", file=sys.stderr)
            is_successful = False
        del pipeline  # free its memory before the next pipeline is allocated
    return is_successful


def _replay_capture(path: Path, pipeline: DetectionPipeline, as_json: bool) -> None:
    closed_incidents = []
    with track_progress(path) as on_progress:
        capture = CaptureReader(path, on_progress)
        for incident in pipeline.replay_capture(capture):
            if as_json:
                print(json.dumps(incident.to_eve() | {"pcap_filename": capture.name}), flush=True)
            elif incident.state == "closed":
                closed_incidents.append(incident)
    if not as_json:
        _print_incident_table(capture, closed_incidents)
    print_capture_stats(capture, pipeline.meter.counters)
    capture.raise_for_error()


def _print_incident_table(capture: CaptureReader, incidents: list[Incident]) -> None:
    if not incidents:
        print(f"{capture.name}: no incidents", flush=True)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("first seen (UTC)", "kind", "sources", "targets", "flows", "confidence"):
        table.add_column(heading, justify="right" if heading in ("flows", "confidence") else "left", overflow="fold")
    table.add_column("evidence")
    for incident in sorted(incidents, key=lambda incident: incident.first_seen):
        table.add_row(
            format_eve_time(incident.first_seen)[:19].replace("T", " "),
            incident.kind,
            _format_addresses(incident.sources),
            _format_addresses(incident.targets),
            f"{incident.flows:,}",
            f"{incident.confidence:.2f}",
            incident.evidence,
        )
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 300)
    print(f"{capture.name}: {format_count(len(incidents), 'incident')}")
    console.print(table)


def _format_addresses(addresses: Sequence[str]) -> str:
    """Format at most two addresses, followed by an ellipsis if there are more."""
    return ", ".join(addresses) if len(addresses) < 3 else f"{addresses[0]}, {addresses[1]}, …"
