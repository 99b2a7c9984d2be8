"""The text and JSON output of `ids-agent label`: the listing of incidents and verdicts, and a verdict's result."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from agent.labeling.service import LabelingResult, LabelingService, format_endpoints
from agent.store.labeled_flows import UNLABELED
from agent.store.verdict_log import VerdictRecord
from agent.suppression.signature import VOLUME_TOLERANCE
from common.class_labels import BUILTIN_ATTACK_CLASSES, sanitize_label
from common.events.eve import format_eve_time
from common.text import format_count
from common.time_parsing import format_utc

DEFAULT_LISTING_LIMIT = 20  # incidents, and verdicts, shown without --all

_PAST_TENSE_BY_ACTION = {"confirm": "confirmed", "dismiss": "dismissed", "rename": "renamed"}


def build_listing(service: LabelingService) -> dict[str, Any]:
    """Return the output of `label --json`."""
    verdicts = service.flow_store.verdict_log.list_verdicts()
    suppression_stats = service.flow_buffer.get_suppression_stats()
    suppressing_ids = {verdict.verdict_id for verdict in service.flow_store.verdict_log.list_active_dismissals()}
    latest_verdict_ids = {verdict.incident_id: verdict.verdict_id for verdict in verdicts if verdict.undone_by is None}
    flow_count, first_us, last_us = service.flow_buffer.get_flow_extent()
    return {
        "incidents": [
            incident.to_eve()["incident"] | {"verdict": latest_verdict_ids.get(incident.id)}
            for incident in service.flow_buffer.list_incidents()
        ],
        "verdicts": [
            _serialize_verdict(
                verdict, verdict.verdict_id in suppressing_ids, *suppression_stats.get(verdict.verdict_id, (0, 0))
            )
            for verdict in verdicts
        ],
        "recent_flows": {
            "flows": flow_count,
            "first": format_eve_time(first_us) if flow_count else None,
            "last": format_eve_time(last_us) if flow_count else None,
        },
    }


def _serialize_verdict(
    verdict: VerdictRecord, is_suppressing: bool, suppressed_count: int, last_suppressed_us: int
) -> dict[str, Any]:
    return {
        "number": verdict.verdict_id,
        "action": verdict.action,
        "label": verdict.label,
        "incident": verdict.incident_id,
        "subject": verdict.description,
        "by": verdict.actor,
        "flows": verdict.flow_count,
        "undone_by": verdict.undone_by,
        "given": format_eve_time(verdict.created_at),
        "quiets": is_suppressing,
        "repeats": suppressed_count,
        "last_repeat": format_eve_time(last_suppressed_us) if suppressed_count else None,
    }


def format_listing(listing: dict[str, Any], show_all: bool) -> Iterator[str]:
    """Yield the lines for the output of `build_listing`. An active dismissal is shown however old it is."""
    start_index = 0 if show_all else -DEFAULT_LISTING_LIMIT
    incidents = listing["incidents"][start_index:]
    recent_verdict_ids = {verdict["number"] for verdict in listing["verdicts"][start_index:]}
    verdicts = [each for each in listing["verdicts"] if each["quiets"] or each["number"] in recent_verdict_ids]
    verdicts_by_id = {verdict["number"]: verdict for verdict in listing["verdicts"]}

    yield "Incidents (UTC)" if incidents else "No incidents yet."
    for incident in incidents:
        lines = _format_incident(incident, verdicts_by_id.get(incident["verdict"]))
        yield from _format_listing_entry(incident["id"][:8], lines)
    yield ""
    yield "Verdicts (UTC)" if verdicts else "No verdicts yet."
    for verdict in verdicts:
        yield from _format_listing_entry(str(verdict["number"]), _format_verdict(verdict))
    yield ""
    if hidden_count := len(listing["incidents"]) + len(listing["verdicts"]) - len(incidents) - len(verdicts):
        yield f"--all shows {hidden_count:,} earlier ones."
    if (extent := listing["recent_flows"])["flows"]:
        period = f"from {_shorten_eve_time(extent['first'])} to {_shorten_eve_time(extent['last'])} UTC"
        yield f"{format_count(extent['flows'], 'recent flow')}, {period}, can be labeled."
    yield "`ids-agent label --help` shows how to give a verdict."


def _format_incident(incident: dict[str, Any], verdict: dict[str, Any] | None) -> Iterator[str]:
    endpoints = format_endpoints(incident["sources"], incident["targets"])
    state_suffix = ", still open" if incident["state"] == "open" else ""
    yield f"{_shorten_eve_time(incident['first_seen'])}, {incident['kind']} {endpoints}{state_suffix}"
    yield incident["evidence"]
    if verdict:
        yield f"{_PAST_TENSE_BY_ACTION[verdict['action']]} by verdict {verdict['number']}"


def _format_verdict(verdict: dict[str, Any]) -> Iterator[str]:
    label_suffix = f" as {verdict['label']}" if verdict["label"] else ""
    flows = format_count(verdict["flows"], "flow")
    yield f"{_shorten_eve_time(verdict['given'])}, by {verdict['by']}, {flows}{label_suffix}"
    yield f"{verdict['action']} {verdict['subject']}"
    if verdict["undone_by"] is not None:
        yield f"undone by {verdict['undone_by']}"
    if verdict["quiets"]:
        time_suffix = f", the last at {_shorten_eve_time(verdict['last_repeat'])}" if verdict["repeats"] else ""
        yield f"suppresses repeats: {verdict['repeats']:,} so far{time_suffix}"


def _format_listing_entry(entry_id: str, lines: Iterable[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield f"{'' if index else entry_id:10}{sanitize_label(line)}"


def _shorten_eve_time(eve_time: str) -> str:
    return eve_time[:19].replace("T", " ")


def serialize_labeling_result(result: LabelingResult, dry_run: bool) -> dict[str, Any]:
    stats = result.insert_stats
    return {
        "verdict": None if dry_run else stats.verdict_id,
        "new": stats.new_counts,
        "known": stats.existing_count,
        "changed": stats.relabeled_counts,
        "spared": stats.preserved_count,
        "spent": stats.exhausted_count,
        "evicted": stats.evicted_count,
        "ambiguous": stats.shared_budget_count,
        "inherited": stats.inherited_count,
        "action": result.verdict.action,
        "left_out": +result.skipped_counts,
        "more_to_come": result.has_pending_flows,
    }


def format_labeling_result(result: LabelingResult) -> list[str]:
    verdict, stats = result.verdict, result.insert_stats
    label_suffix = f" as {verdict.label}" if verdict.label and verdict.action not in ("confirm", "dismiss") else ""
    new_suffix = f": {_format_label_counts(stats.new_counts)}" if stats.new_counts else ""
    relabeled = _format_label_counts(stats.relabeled_counts)
    relabeled_suffix = f", of which {relabeled} change class" if relabeled else ""
    outcomes = (
        (stats.shared_budget_count, "of them may be copies of stored flows, and share their privacy budget"),
        (stats.inherited_count, "may have been used in rounds that the ledger lacks, and are charged for them"),
        (stats.existing_count, f"stored already{relabeled_suffix}; their privacy spending is unchanged"),
        (stats.preserved_count, "keep their attack label; --overwrite replaces it"),
        (stats.exhausted_count, "were trained on before and evicted, and cannot be used again"),
        (stats.evicted_count, "that were trained on are evicted"),
        *((count, f"{reason} are skipped") for reason, count in result.skipped_counts.items()),
    )
    details = [f"{format_count(stats.new_counts.total(), 'new flow')}{new_suffix}"]
    details += [f"{count:,} {outcome}" for count, outcome in outcomes if count]
    if result.has_pending_flows:
        details.append("flows that are not stored yet take the label when they are, about two minutes after they begin")
    if verdict.action in ("label", "import") and verdict.label in BUILTIN_ATTACK_CLASSES:
        details.append(f"to train on an attack that was missed, the SOC's job needs add_classes: [{verdict.label}]")
    if signature := result.suppression_signature:
        details.append(f"repeats are suppressed: {signature}, if similar and up to {VOLUME_TOLERANCE} times the size")
    heading = f"{verdict.action.capitalize()} {sanitize_label(verdict.description)}{label_suffix}"
    return [heading, *(f"  {detail}" for detail in details)]


def serialize_undo_result(
    verdict: VerdictRecord, remaining_label_counts: Counter[str], dry_run: bool
) -> dict[str, Any]:
    return {
        "undone": None if dry_run else verdict.verdict_id,
        "unlabelled": remaining_label_counts[UNLABELED],
        "left_as": {label: count for label, count in remaining_label_counts.items() if label != UNLABELED},
    }


def format_undo_result(verdict: VerdictRecord, remaining_label_counts: Counter[str]) -> list[str]:
    summary = f"{verdict.action} {sanitize_label(verdict.description)}"
    lines = [f"Undo verdict {verdict.verdict_id} of {format_utc(verdict.created_at)} UTC: {summary}"]
    for label, count in remaining_label_counts.most_common():
        lines.append(f"  {format_count(count, 'flow')} left {'with no label' if label == UNLABELED else f'as {label}'}")
    if verdict.action == "dismiss":
        lines.append("  it no longer suppresses repeats")
    return [*lines, "  privacy spending is unchanged"]


def _format_label_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.most_common())
