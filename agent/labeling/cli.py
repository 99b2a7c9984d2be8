"""The `ids-agent label` command: option validation, the confirmation prompt, and dispatch to the labeling service."""

import json
import re
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import typer

from agent.config import GatewayConfig
from agent.labeling import formatting
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.service import LabelingService
from agent.store.status_file import ServiceStatus
from agent.store.verdict_log import VerdictRecord
from common.class_labels import BENIGN, parse_class_name
from common.errors import ConfigError, NotFoundError, OperationFailedError
from common.packets.addresses import IpNetworks, parse_networks
from common.runtime.process import get_username
from common.text import split_list
from common.time_parsing import parse_time_range

_MAX_PORT = 65535


@dataclass(frozen=True)
class LabelRequest:
    """The command's arguments, validated to describe one operation at most."""

    files: list[Path]
    confirm: str | None  # this and the next two are incident id prefixes
    dismiss: str | None
    rename: str | None
    undo: str | None  # a verdict id, or "last"
    label: str | None
    flow_filter: FlowFilter
    overwrite: bool = False

    def __post_init__(self) -> None:
        options = [f"--{name}" for name in ("confirm", "dismiss", "rename", "undo") if getattr(self, name) is not None]
        if len(options) + self.selects_flows > 1:
            raise ConfigError(f"{options[0]} takes one value, and no other verdict, file, host, port or time")
        if self.label is None and (self.rename is not None or (self.selects_flows and not self.files)):
            raise ConfigError("name the class with --as, such as --as benign or --as exfiltration")
        if self.label is not None and self.rename is None and not self.selects_flows:
            raise ConfigError("--as requires --rename, files, --host, --port, --since or --until")
        if self.overwrite and not (self.selects_flows and self.label):
            raise ConfigError("--overwrite requires --as benign, and files, --host, --port, --since or --until")

    @property
    def selects_flows(self) -> bool:
        return bool(self.files) or self.flow_filter != FlowFilter()

    @property
    def incident_id(self) -> str | None:
        return next((prefix for prefix in (self.confirm, self.dismiss, self.rename) if prefix is not None), None)


class _CommandOutput(NamedTuple):
    lines: list[str]
    json_object: dict[str, Any]
    success_message: str


def parse_flow_filter(
    hosts: list[str], peers: list[str], ports: list[str], since: str | None, until: str | None
) -> FlowFilter:
    since_us, until_us = parse_time_range(since, until, datetime.now().astimezone())
    return FlowFilter(
        hosts=_parse_network_option("--host", hosts),
        peers=_parse_network_option("--peer", peers),
        ports=tuple(map(_parse_port, _split_option_values("--port", ports))),
        since=since_us,
        until=until_us,
    )


def _split_option_values(option: str, raw_values: list[str]) -> list[str]:
    """An empty value, as from an unset shell variable, is an error because it would widen the filter."""
    item_lists = [split_list(raw_value) for raw_value in raw_values]
    if not all(item_lists):
        raise ConfigError(f"{option} is empty")
    return [item for items in item_lists for item in items]


def _parse_network_option(option: str, raw_values: list[str]) -> IpNetworks:
    try:
        return parse_networks(option, _split_option_values(option, raw_values))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _parse_port(raw_value: str) -> int:
    if re.fullmatch(r"[0-9]{1,5}", raw_value) and int(raw_value) <= _MAX_PORT:
        return int(raw_value)
    with suppress(OSError, ValueError):
        return socket.getservbyname(raw_value.lower())
    raise ConfigError(f"--port {raw_value!r}: give a number from 0 to {_MAX_PORT}, or a service name")


def run_label_command(
    request: LabelRequest, config: GatewayConfig, skip_confirmation: bool, dry_run: bool, show_all: bool, as_json: bool
) -> None:
    """Run `request`, or print the listing if it is empty. On a terminal, show a dry run and ask for confirmation."""
    if not config.state_dir.is_dir() and not request.files:
        raise NotFoundError(
            f"{config.state_dir}: there is no gateway here; run `ids-agent start`, or pass its --config or --state-dir"
        )
    with LabelingService(_inherit_max_flows(config), get_username()) as service:
        if request.undo is not None:
            # Resolved once, so that "last" cannot change between the preview and the undo.
            run_operation = partial(_undo_verdict, service, service.find_verdict_to_undo(request.undo))
        elif request.incident_id is not None or request.selects_flows:
            run_operation = partial(_apply_verdict, service, request)
        else:
            _print_listing(service, show_all, as_json)
            return
        is_interactive = sys.stdin.isatty() and sys.stderr.isatty() and not (skip_confirmation or dry_run)
        if is_interactive:
            print(*run_operation(dry_run=True).lines, sep="\n", file=sys.stderr)
            if not typer.confirm("Go ahead?", err=True):
                raise OperationFailedError("nothing was changed")
        output = run_operation(dry_run=dry_run)
    if as_json:
        print(json.dumps(output.json_object))
    else:
        lines = [] if is_interactive else output.lines
        print(*lines, "Nothing was changed." if dry_run else output.success_message, sep="\n")


def _inherit_max_flows(config: GatewayConfig) -> GatewayConfig:
    """If `store.max_flows` is not set, use the service's value, since a lower one would evict flows permanently."""
    status = ServiceStatus.read(config.state_dir)
    if "max_flows" in config.store.model_fields_set or not (status and status.max_flows):
        return config
    return config.model_copy(update={"store": config.store.model_copy(update={"max_flows": status.max_flows})})


def _print_listing(service: LabelingService, show_all: bool, as_json: bool) -> None:
    listing = formatting.build_listing(service)
    print(json.dumps(listing) if as_json else "\n".join(formatting.format_listing(listing, show_all)))


def _apply_verdict(service: LabelingService, request: LabelRequest, dry_run: bool) -> _CommandOutput:
    label = "" if request.label is None else parse_class_name(request.label)
    if request.incident_id is not None:
        result = service.label_incident(request.incident_id, label if request.dismiss is None else BENIGN, dry_run)
    elif request.files:
        result = service.import_files(request.files, request.flow_filter, label, dry_run, request.overwrite)
    else:
        result = service.label_matching_flows(request.flow_filter, label, dry_run, request.overwrite)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    verdict_id = result.insert_stats.verdict_id
    return _CommandOutput(
        formatting.format_labeling_result(result),
        formatting.serialize_labeling_result(result, dry_run),
        f"Recorded as verdict {verdict_id}; `ids-agent label --undo {verdict_id}` takes it back.",
    )


def _undo_verdict(service: LabelingService, verdict: VerdictRecord, dry_run: bool) -> _CommandOutput:
    remaining_label_counts = service.undo_verdicts([verdict], dry_run)
    return _CommandOutput(
        formatting.format_undo_result(verdict, remaining_label_counts),
        formatting.serialize_undo_result(verdict, remaining_label_counts, dry_run),
        "Undone.",
    )
