"""The ground-truth manifest, or label file: a CSV whose rules assign classes to the flows of captures."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from common.class_labels import BENIGN, normalize_label, sanitize_label
from common.errors import InvalidDataError, LimitExceededError
from common.ground_truth.manifest_columns import COLUMN_NAMES, UNKNOWN_COLUMN, is_manifest_header, resolve_columns
from common.packets.addresses import IpNetworks, match_networks, parse_networks
from common.packets.records import RecordArray
from common.tables.csv_reader import ENCODING_NAMES, CsvReader
from common.tables.dialects import normalize_header
from common.text import split_list
from common.time_parsing import format_utc, parse_timestamp

MANIFEST_FILE_NAMES = ("manifest.csv", "labels.csv")
MANIFEST_FORMAT_DESCRIPTION = f"CSV in {ENCODING_NAMES}, with the columns path, label, attacker_ips and victim_ips"
MAX_RULES_PER_CAPTURE = 1000
_PROTOCOL_NUMBERS = {"icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "gre": 47, "esp": 50, "ah": 51, "sctp": 132}
_PROTOCOL_NUMBERS |= dict.fromkeys(("icmpv6", "icmp6", "ipv6-icmp"), 58)
_WILDCARDS = ("", "*", "any", "all")


@dataclass(frozen=True)
class LabelRule:
    """One row of a manifest. Empty `attackers` or `victims` match any address.

    A benign rule with `attackers` is an exception rule: it labels every flow except those that its endpoints match.
    """

    label: str  # the class
    raw_label: str
    attackers: IpNetworks = ()
    victims: IpNetworks = ()
    is_weak: bool = False
    start: int | None = None  # bounds on the time of a flow's first packet, in µs
    end: int | None = None
    port: int | None = None  # the victim's
    attacker_port: int | None = None
    protocol: int | None = None
    location: str = field(default="", compare=False)  # the manifest path and line number; empty if not from a file

    @property
    def is_reliable(self) -> bool:
        return self.label == BENIGN or not self.is_weak

    @property
    def is_exception(self) -> bool:
        return self.label == BENIGN and bool(self.attackers)

    def match_flows(self, rows: RecordArray) -> NDArray[np.bool_]:
        return (self.match_endpoints(rows) ^ self.is_exception) & self.match_time_range(rows)

    def match_endpoints(self, rows: RecordArray) -> NDArray[np.bool_]:
        mask = self._match_direction(rows, "src", "dst") | self._match_direction(rows, "dst", "src")
        return mask if self.protocol is None else mask & (rows["protocol"] == self.protocol)

    def match_time_range(self, rows: RecordArray) -> NDArray[np.bool_]:
        mask = np.ones(len(rows), bool)
        if self.start is not None:
            mask &= rows["timestamp"] >= self.start
        if self.end is not None:
            mask &= rows["timestamp"] <= self.end
        return mask

    def _match_direction(self, rows: RecordArray, attacker_endpoint: str, victim_endpoint: str) -> NDArray[np.bool_]:
        mask = match_networks(rows, attacker_endpoint, self.attackers) & match_networks(
            rows, victim_endpoint, self.victims
        )
        for endpoint, port in (victim_endpoint, self.port), (attacker_endpoint, self.attacker_port):
            if port is not None:
                mask &= rows[f"{endpoint}_port"] == port
        return mask


@dataclass(frozen=True)
class LabeledCapture:
    path: Path
    source: str  # captures of one source are not independent of each other
    rules: tuple[LabelRule, ...]  # including weak ones

    @property
    def attack_rules(self) -> tuple[LabelRule, ...]:
        """The attack rules that are not weak."""
        return tuple(rule for rule in self.rules if rule.label != BENIGN and not rule.is_weak)

    @property
    def is_benign(self) -> bool:
        return all(rule.label == BENIGN for rule in self.rules)

    def get_rule_indices(self, rows: RecordArray) -> NDArray[np.intp]:
        """Return the index of the rule that labels each flow record, or -1.

        An attack rule takes precedence over a benign one, even if it is weak and so leaves the flow unlabeled. Among
        equals, the first rule wins.
        """
        rule_indices = np.full(len(rows), -1)
        for index, rule in sorted(enumerate(self.rules), key=lambda item: _get_precedence(item[1]))[::-1]:
            rule_indices[rule.match_flows(rows)] = index if rule.is_reliable else -1
        return rule_indices

    def label_flows(self, rows: RecordArray) -> NDArray[np.str_]:
        """Return the class of each flow record, or "" if it is unlabeled."""
        return np.array([*(rule.label for rule in self.rules), ""])[self.get_rule_indices(rows)]


class RuleCoverage:
    """Finds the rules that match no flow of a capture. Pass `update` every flow, before any filtering.

    A rule counts as matched even where another takes precedence. Weak rules and exceptions must match too,
    because each keeps an attack from being labeled benign.
    """

    def __init__(self, capture: LabeledCapture) -> None:
        self._path = capture.path
        self._unmatched_rules = [rule for rule in capture.rules if rule.location]
        self._unmatched_exceptions = [rule for rule in self._unmatched_rules if rule.is_exception]
        self._time_range: list[int] = []

    def update(self, rows: RecordArray) -> None:
        if not len(rows):
            return
        timestamps = [*self._time_range, int(rows["timestamp"].min()), int(rows["timestamp"].max())]
        self._time_range = [min(timestamps), max(timestamps)]
        self._unmatched_rules = [
            rule
            for rule in self._unmatched_rules
            if not (rule.match_time_range(rows) if rule.is_exception else rule.match_flows(rows)).any()
        ]
        self._unmatched_exceptions = [
            rule for rule in self._unmatched_exceptions if not rule.match_endpoints(rows).any()
        ]

    def check_matches(self) -> list[str]:
        """Raise `InvalidDataError` for an unmatched rule. If the capture has no flows, return warnings instead."""
        if not self._time_range:
            return [f"{rule.location}: {self._path.name} has no flows to label" for rule in self._unmatched_rules]
        first_time, last_time = map(format_utc, self._time_range)
        for subject, rules in ("rule", self._unmatched_rules), ("benign rule's exception", self._unmatched_exceptions):
            if rules:
                raise InvalidDataError(
                    f"{rules[0].location}: the {subject} matches no flow of {self._path.name}, whose flows start from "
                    f"{first_time} to {last_time} UTC; correct its addresses, ports, protocol or times, or remove it"
                )
        return []


def _get_precedence(rule: LabelRule) -> tuple[bool, bool]:
    """Return a sort key that is lowest for the rule that wins."""
    return rule.label == BENIGN, rule.is_weak


def load_labeled_captures(path: Path) -> list[LabeledCapture]:
    """Return the labeled captures for `path`, which is a manifest, a directory or one capture.

    Manifests are searched for in the directory, its subdirectories and its ancestors. If several list a capture, the
    one nearest to it applies.
    """
    if path.is_file() and (reader := _open_manifest(path)):
        return _read_manifest(reader)
    path = path.absolute().parent.resolve() / path.name if path.is_file() else path.resolve(strict=True)
    subdirectories = [path, *sorted(filter(Path.is_dir, path.rglob("*")))] if path.is_dir() else []
    captures_by_path: dict[Path, LabeledCapture] = {}
    for directory in (*reversed(path.parents), *subdirectories):
        for manifest_path in filter(Path.is_file, map(directory.joinpath, MANIFEST_FILE_NAMES)):
            if reader := _open_manifest(manifest_path):
                captures_by_path |= {capture.path: capture for capture in _read_manifest(reader, path)}
            elif any(capture_path.is_relative_to(directory) for capture_path in captures_by_path):
                # The unreadable file may be intended to override the labels of those captures.
                raise InvalidDataError(
                    f"{manifest_path}: not a label file ({MANIFEST_FORMAT_DESCRIPTION}); correct or rename it"
                )
    return list(captures_by_path.values())


def is_manifest_file(path: Path) -> bool:
    return _open_manifest(path) is not None


def _open_manifest(path: Path) -> CsvReader | None:
    return CsvReader.detect_format(path, is_manifest_header)


def _read_manifest(reader: CsvReader, root: Path | None = None) -> list[LabeledCapture]:
    """Return the captures that the manifest lists, or only those at or below `root`."""
    column_names = resolve_columns(reader.first_row)
    _reject_duplicate_columns(reader, column_names)
    path_header = normalize_header(reader.first_row[column_names.index("path")])
    directory = reader.path.absolute().parent.resolve()
    captures: dict[Path, LabeledCapture] = {}
    for line_number, cells in reader.iter_records():
        record = dict.fromkeys(COLUMN_NAMES, "") | dict(zip(column_names, cells, strict=False))
        label = normalize_label(record["label"])
        listed_path = PurePosixPath(record["path"].replace("\\", "/").replace("\0", ""))
        path = (directory / listed_path).parent.resolve() / listed_path.name
        if label is None or (root and not path.is_relative_to(root)):
            continue
        location = f"{reader.path}, line {line_number}"
        if normalize_header(record["path"]) == path_header:  # concatenated files repeat their header
            if resolve_columns(cells)[: len(column_names)] != column_names:
                raise InvalidDataError(f"{location}: a second header has other columns than the first")
            continue
        try:
            _reject_unknown_cells(reader.first_row, column_names, cells)
            rule = _parse_rule(label, record, location)
        except ValueError as error:
            raise InvalidDataError(f"{location}: for {record['path']!r}, {error}") from None
        capture = captures.get(path) or LabeledCapture(path, record["source"] or _infer_source(listed_path), ())
        if len(capture.rules) == MAX_RULES_PER_CAPTURE:
            raise LimitExceededError(f"{reader.path}: {record['path']!r} has over {MAX_RULES_PER_CAPTURE:,} lines")
        captures[path] = LabeledCapture(path, capture.source, (*capture.rules, rule))
    return list(captures.values())


def _reject_duplicate_columns(reader: CsvReader, column_names: list[str]) -> None:
    duplicate_names = {name for name in COLUMN_NAMES if column_names.count(name) > 1}
    if {"attacker_ips", "source_ips"} <= {*column_names}:
        duplicate_names |= {"attacker_ips", "source_ips"}
    if cells := [cell for cell, name in zip(reader.first_row, column_names, strict=True) if name in duplicate_names]:
        raise InvalidDataError(f"{reader.path}: the header has duplicate columns: {', '.join(map(repr, cells[:4]))}")


def _reject_unknown_cells(header: list[str], column_names: list[str], cells: list[str]) -> None:
    if any(cells[len(header) :]):
        raise ValueError("there are more cells than the header has; separate addresses with spaces")
    for index, (header_cell, name, cell) in enumerate(zip(header, column_names, cells, strict=False)):
        is_row_index = index == 0 and not header_cell and cell.isdecimal()  # as pandas and R write it
        if name == UNKNOWN_COLUMN and cell and not is_row_index:
            raise ValueError(
                f"the column {header_cell or index + 1!r} is unknown and might narrow the rule; rename it to start, "
                "end, port, attacker_port, protocol, attacker_ips or victim_ips, or start its header with # to "
                "ignore it"
            )


def _infer_source(listed_path: PurePosixPath) -> str:
    """Return SOURCE from `attack/SOURCE/x.pcap` or `SOURCE/x.pcap`. A bare file name is its own source."""
    if listed_path.is_absolute():
        return listed_path.parent.name
    return listed_path.parts[1] if len(listed_path.parts) > 2 else listed_path.parts[0]


def _parse_rule(label: str, record: dict[str, str], location: str) -> LabelRule:
    if not PurePosixPath(record["path"]).name:
        raise ValueError("the path is missing")
    confidence = record["label_confidence"].lower() or "strong"
    if confidence not in ("strong", "weak"):
        raise ValueError(f"label_confidence must be strong or weak, not {confidence!r}")
    start, end = _parse_time_bounds(record)
    if label == BENIGN and record["source_ips"].lower() not in _WILDCARDS:
        raise ValueError(
            "a source address on a benign line is ambiguous; put a benign host in victim_ips, "
            "or a host whose flows are not benign in attacker_ips"
        )
    record["attacker_ips"] = record["attacker_ips"] or record["source_ips"]
    if not record["attacker_ips"] and re.match(r"\d+(\.\d+){3}|[\da-fA-F]*:[\da-fA-F]*:", record["source"]):
        raise ValueError("the column 'source' names who recorded a capture; put addresses in attacker_ips")
    if label == BENIGN:
        record |= {column: record[column] or "*" for column in ("attacker_ips", "victim_ips")}
    return LabelRule(
        label=label,
        raw_label=sanitize_label(record["label"]),
        attackers=_parse_network_column(record, "attacker_ips"),
        victims=_parse_network_column(record, "victim_ips"),
        is_weak=confidence == "weak",
        start=start,
        end=end,
        port=_parse_number(record, "port", 65535, {}),
        attacker_port=_parse_number(record, "attacker_port", 65535, {}),
        protocol=_parse_number(record, "protocol", 255, _PROTOCOL_NUMBERS),
        location=location,
    )


def _parse_time_bounds(record: dict[str, str]) -> tuple[int | None, int | None]:
    """Return the start and the end in µs. Each may be one cell, or a date cell and a time cell."""
    bounds = []
    for bound in "start", "end":
        date = record[f"{bound}_date"] or (record["date"] if record[bound] else "")
        bounds.append(parse_timestamp(text) if (text := f"{date} {record[bound]}".strip()) else None)
    start, end = bounds
    if record["date"] and (start is None or end is None):
        raise ValueError("the column 'date' needs both start and end; start its header with # to ignore it")
    if record["duration"] and (start is None) != (end is None):
        raise ValueError("the column 'duration' does not bound a rule; give both start and end")
    if start is not None and end is not None and end < start:
        raise ValueError("end is before start")
    return start, end


def _parse_number(record: dict[str, str], column: str, maximum: int, numbers_by_name: dict[str, int]) -> int | None:
    text = record[column].lower().removesuffix(".0")
    if text in _WILDCARDS:
        return None
    if text in numbers_by_name:
        return numbers_by_name[text]
    if not (text.isdecimal() and int(text) <= maximum):
        alternatives = f" or one of {', '.join(numbers_by_name)}" if numbers_by_name else ""
        raise ValueError(f"{column} must be a number from 0 to {maximum}{alternatives}, not {record[column]!r}")
    return int(text)


def _parse_network_column(record: dict[str, str], column: str) -> IpNetworks:
    entries = split_list(record[column])
    if not entries:
        raise ValueError(f"{column} is missing; give addresses or networks, or * for any address")
    return () if any(entry.lower() in _WILDCARDS for entry in entries) else parse_networks(column, entries)
