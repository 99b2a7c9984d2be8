"""The report of `ids-agent status`, as JSON values and as text. None of it is sent to the SOC."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.capture.sensor import SensorStatus
from agent.config import GatewayConfig
from agent.fleet.enrollment import read_identity
from agent.store import incident_journal, labeled_flows
from agent.store.outbox import Outbox
from agent.store.status_file import ServiceStatus
from common.errors import NotFoundError
from common.messaging.credentials import Identity
from common.messaging.tls import format_expiry_warning, get_certificate_expiry
from common.model.artifact import Model
from common.privacy.accounting import compute_epsilon, compute_mu_squared
from common.privacy.formatting import format_epsilon
from common.storage.lock import is_service_running
from common.storage.state_directory import is_disk_full
from common.text import format_count

BUDGET_EXHAUSTED_FRACTION = 0.999  # of the μ² limit, from which a flow counts as having no budget left


def build_status_report(config: GatewayConfig, has_config_file: bool) -> dict[str, Any]:
    """Without a config file, or while the service runs, the privacy limit is the one that the service started with."""
    state_directory = config.state_dir
    if not state_directory.is_dir():
        raise NotFoundError(
            f"{state_directory}: there is no gateway here; run `ids-agent start`, or pass its --config or --state-dir"
        )
    is_running = is_service_running(state_directory)
    status, identity = ServiceStatus.read(state_directory), read_identity(state_directory)
    epsilon, delta = config.privacy.epsilon, config.privacy.delta
    if status and (is_running or not has_config_file):
        epsilon, delta = status.epsilon_limit, status.delta
    usages, dismissals = [], []
    if (state_directory / labeled_flows.FLOW_STORE_FILENAME).exists():
        with labeled_flows.FlowStore(state_directory) as store:
            usages = store.get_budget_usage(BUDGET_EXHAUSTED_FRACTION * compute_mu_squared(epsilon, delta))
            dismissals = store.verdict_log.list_active_dismissals()
    known_classes = status.classes + status.job_classes if status else Model.load(config.model).classes
    labels = {
        usage.label: {
            "flows": usage.flow_count,
            "with_budget_left": usage.eligible_count,
            "epsilon_spent": compute_epsilon(usage.max_mu_squared_spent, delta),
        }
        for usage in usages
        if usage.label != labeled_flows.UNLABELED
    }
    has_journal = (state_directory / incident_journal.JOURNAL_FILENAME).exists()
    return {
        "running": is_running,
        "state_dir": str(state_directory),
        "name": identity and identity.name,
        "broker": identity and str(identity.broker),
        "queued": Outbox(state_directory).count_pending() if has_journal else 0,
        "warnings": _collect_warnings(state_directory, identity, status if is_running else None),
        **(status.model_dump(exclude={"format", "connection_warnings", "sensor"}) if status else {}),
        **(status.sensor if status and is_running else SensorStatus()).model_dump(),
        "epsilon_limit": epsilon,
        "delta": delta,
        "epsilon_spent": compute_epsilon(max((usage.max_mu_squared_spent for usage in usages), default=0), delta),
        "labels": labels,
        "unused_labels": [label for label in labels if label not in known_classes],
        "dismissals": [{"verdict": verdict.verdict_id, "subject": verdict.description} for verdict in dismissals],
    }


def _collect_warnings(state_directory: Path, identity: Identity | None, live_status: ServiceStatus | None) -> list[str]:
    warnings = ["the disk is full"] if is_disk_full(state_directory) else []
    if live_status:
        if sensor_warning := live_status.sensor.format_warning(live_status.source):
            warnings.append(sensor_warning)
        warnings += live_status.connection_warnings
    if identity and (expiry_warning := format_expiry_warning(get_certificate_expiry(identity.certificate))):
        warnings.append(f"the gateway's certificate {expiry_warning}; ask the SOC's operator to renew it")
    return warnings


def format_status(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the (heading, text) lines for a result of `build_status_report`."""
    return [
        *_format_service_lines(report),
        *_format_soc_lines(report),
        *_format_privacy_lines(report),
        *(("Suppressed", "repeats of {subject} (verdict {verdict})".format(**rule)) for rule in report["dismissals"]),
        *(("Warning", warning) for warning in report["warnings"]),
    ]


def _format_service_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Gateway", f"{'running' if report['running'] else 'not running'}, in {report['state_dir']}"
    if "source" in report:
        packets = f"{format_count(report['packets'], 'packet')}, {report['drops']:,} dropped by the kernel"
        yield "Traffic", f"{report['source']}: {packets}, {format_count(report['incidents'], 'incident')}"
        origin = format_model_origin(report["model_version"], report["personal"])
        yield "Model", f"{origin} ({report['model']}): {', '.join(report['classes'])}"
    if report["link_up"] is not None:
        yield "Link", f"{'up' if report['link_up'] else 'down'}, {report['packet_rate']:,.1f} packets/s"


def format_model_origin(version: int, is_personalized: bool) -> str:
    return f"version {version}{', personal' * is_personalized}" if version else "local"


def _format_soc_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if report["name"]:
        parts = [f"enrolled as {report['name']} at {report['broker']}"]
        if report["running"] and "source" in report:
            parts.append(report.get("link_problem") or "connected")
        if report["queued"]:
            parts.append(f"{report['queued']:,} incident reports are queued")
        yield "SOC", "; ".join(parts)
    else:
        yield "SOC", "none; join one with `ids-agent enroll BUNDLE`"
    if rejection_counts := report.get("refused"):
        yield "Rejected", ", ".join(f"{count:,} {reason}" for reason, count in rejection_counts.items())


def _format_privacy_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    limit = f"{report['epsilon_limit']:g}, at δ = {report['delta']:g}"
    yield "Privacy", f"the most that any flow has spent is ε = {format_epsilon(report['epsilon_spent'])} of {limit}"
    for label, usage in report["labels"].items():
        counts = f"{usage['flows']:,} flows, {usage['with_budget_left']:,} with budget left"
        yield "Labels", f"{label}: {counts}, ε = {format_epsilon(usage['epsilon_spent'])} spent at most"
    if not report["labels"]:
        yield "Labels", "none; add some with `ids-agent label`"
    if unused_labels := ", ".join(report["unused_labels"]):
        yield "Unused", f"no job uses {unused_labels}; only the SOC's operator can add a class, with add_classes"
