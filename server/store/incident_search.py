"""Builds the full-text index terms of an incident, and the match expression of a query.

Search words and filters are both terms of one FTS5 index, so any combination of them is fast. Prefixes of names and
addresses are indexed as separate terms, because an FTS5 prefix query reads every term that it covers.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from ipaddress import ip_address
from typing import Literal

from common.errors import ConfigError
from common.events.eve import get_protocol_name
from common.events.incident_report import IncidentReport

TOKENIZER = "ascii tokenchars '.:_-='"  # part of the released schema
MAX_QUERY_WORDS = 8
MIN_PREFIX_LENGTH = 3  # characters


class TriageStatus(StrEnum):
    """The result of an incident's latest verdict."""

    UNTRIAGED = "none"
    CONFIRMED = "confirmed"
    DISMISSED = "dismissed"
    RECLASSIFIED = "renamed"


@dataclass(frozen=True)
class IncidentQuery:
    text: str = ""
    gateway: str | None = None
    kind: str | None = None
    state: Literal["open", "closed"] | None = None
    verdict: TriageStatus | None = None
    since: float | None = None  # bounds on `IncidentRecord.reported_at`, in Unix seconds
    until: float | None = None

    def build_match_expression(self) -> str:
        """Return an FTS5 MATCH expression, which is empty if only times are set. No term contains a quote."""
        terms = dict.fromkeys(term for word in self.text.split() for term in _parse_query_word(word))
        if len(terms) > MAX_QUERY_WORDS:
            raise ConfigError(f"search for {MAX_QUERY_WORDS} words at most")
        if self.text.strip() and not terms:
            raise ConfigError("search for an address, a port, a name or a word of the evidence")
        filters = _build_filter_terms(gateway=self.gateway, kind=self.kind, state=self.state, verdict=self.verdict)
        return " ".join(f'"{term}"' for term in (*terms, *filters))


def build_index_terms(gateway: str, report: IncidentReport, verdict: TriageStatus, label: str | None) -> str:
    """Return the incident's terms, separated by spaces."""
    terms = {report.id, report.model.casefold()}
    if report.has_flow:
        terms |= {str(report.port), get_protocol_name(report.protocol).casefold()}
    terms.update(_tokenize_text(report.evidence))
    example_hosts = (report.example.src_ip, report.example.dest_ip) if report.example else ()
    for address in map(str, {*report.sources, *report.targets, *example_hosts}):
        first_group, *prefixes = (address[: boundary.start()] for boundary in re.finditer(r"\b[.:]|$", address))
        terms.update(prefixes)
        terms.add(address[: len(first_group) + 1])  # `10.`, which differs from the port or the count `10`
    for name in _tokenize_text(f"{gateway} {report.kind} {label or ''}"):
        for part in {name, *re.split(r"[._-]", name)}:
            terms.update(part[:end].rstrip(".:-") for end in range(MIN_PREFIX_LENGTH, len(part)))
            terms.add(part)
    untrusted_terms = " ".join(terms).replace("=", " ")  # so that text from a gateway cannot inject a filter term
    filters = _build_filter_terms(gateway=gateway, kind=report.kind, state=report.state, verdict=verdict)
    return " ".join([untrusted_terms, *filters])


def _build_filter_terms(**values: str | None) -> list[str]:
    return [f"{name}={value.encode().hex()}" for name, value in values.items() if value]


def _tokenize_text(text: str) -> list[str]:
    """Split `text` into words, numbers and addresses, without case or thousands separators."""
    normalized_text = re.sub(r"(?<=\d),(?=\d{3}\b(?![.:]\d))", "", text.casefold())
    return re.findall(r"(?:::)?\w(?:[\w.:-]*\w)?(?:::(?!\w))?", normalized_text)


def _parse_query_word(word: str) -> list[str]:
    """Return the terms for one word of a query: `10.1` for 10.1.0.0/16, and an address and a port for 10.0.0.5:80."""
    word = word.replace("[.]", ".")  # a defanged address, as in threat reports
    if re.fullmatch(r"[0-9a-fA-F]+[.:][0-9a-fA-F.:]*/\d{1,3}", word):
        address, _, prefix_length = word.partition("/")
        if ":" in address or prefix_length not in ("8", "16", "24", "32"):
            raise ConfigError(f"{word}: search for an IPv4 /8, /16 or /24, or for the beginning of an address")
        word = ".".join(address.split(".")[: int(prefix_length) // 8]) + "."
    if first_octet := re.fullmatch(r"(\d{1,3}\.)[.*]*", word):
        return [first_octet[1]]
    with suppress(ValueError):
        word = str(ip_address(word))  # the canonical form of an IPv6 address
    if word == "::":  # the only address without a digit
        return [word]
    return _tokenize_text(re.sub(r"(\.\d+):(\d+)$", r"\1 \2", word))
