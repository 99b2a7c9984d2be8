"""The accepted column headers of a manifest. An unknown column might narrow a rule, so it is never ignored."""

import re
from collections.abc import Sequence

from common.tables.dialects import detect_dialect

UNKNOWN_COLUMN, DESCRIPTIVE_COLUMN = "unknown", "descriptive"

# Fragments of regular expressions.
_ADDRESS = "(ip(v[46])?)?(addr|address|addresses|host|net|network|subnet|cidr)?s?"
_SOURCE, _DESTINATION = "(src|source|orig|idorig)", "(dst|dest|destination|resp|idresp)"
_START = "(start(ed|s)?|begin(s|ning)?|from|since|first(seen|packet)?)"
_END = "(end(ed|s)?|stop(ped)?|finish(ed)?|to|until|till|last(seen|packet)?)"
_TIME = "(date(and)?time|time(stamp)?|ts|epoch)"
_PORT = "ports?(number|num|no)?"
# Tried in order, as full matches of a normalized header cell.
_HEADER_PATTERNS = {
    "path": "path|(file|capture|pcap)(file)?(name|path)?",
    "label": "labels?|class(name)?|attack(type|name|class|label)?",
    "label_confidence": "(label)?confidence",
    "source": "source",
    "attacker_ips": f"attackers?{_ADDRESS}|attackips?",
    "source_ips": f"{_SOURCE}(h|{_ADDRESS})|ipsrc|saddr|sip",
    "victim_ips": f"(victims?|targets?|{_DESTINATION})(h|{_ADDRESS})|ipdst|daddr|dip",
    "port": f"(victim|target|server|service|d|{_DESTINATION})?{_PORT}|idrespp|dpt",
    "attacker_port": f"(attacker|client|s|{_SOURCE}){_PORT}|idorigp|spt",
    "protocol": "(ip|l4|transport)?(proto|protocols?)(number|name)?|transport",
    "date": "date|day",
    "start_date": f"({_START}(date|day)|date{_START})(utc|gmt)?",
    "end_date": f"({_END}(date|day)|date{_END})(utc|gmt)?",
    "start": f"((attack)?{_START}({_TIME}|at)?|{_TIME}{_START}|stime)(utc|gmt)?",
    "end": f"((attack)?{_END}({_TIME}|at)?|{_TIME}{_END}|[el]time)(utc|gmt)?",
    "duration": "duration(s|secs?|seconds)?",
    DESCRIPTIVE_COLUMN: "(label|attack)?(description|desc|comment|note|remark|detail|reason|basis)s?|(id|index|row|no)"
    "|summary|title|name|kind|category|family|tags?|tool|scenario|severity|author|analyst|labell?edby|owner|ticket"
    "|references?|url|link|cve|repo|repository|repopath|commit|dataset|licen[cs]e|sha\\d+|md5|hash|checksum"
    "|packets|filesize|unnamed0",
}
COLUMN_NAMES = tuple(name for name in _HEADER_PATTERNS if name != DESCRIPTIVE_COLUMN)
_REQUIRED_COLUMNS = {"path", "label"}


def resolve_columns(header: Sequence[str]) -> list[str]:
    """Map each header cell to one of `COLUMN_NAMES`, `DESCRIPTIVE_COLUMN` or `UNKNOWN_COLUMN`."""
    normalized_cells = ["".join(filter(str.isalnum, cell.casefold())) for cell in header]
    exact_names = _REQUIRED_COLUMNS & {*normalized_cells}
    columns = []
    for cell, key in zip(header, normalized_cells, strict=True):
        name = next((name for name, pattern in _HEADER_PATTERNS.items() if re.fullmatch(pattern, key)), UNKNOWN_COLUMN)
        is_secondary = name in exact_names and key != name  # such as `attack_type` beside `label`
        columns.append(
            DESCRIPTIVE_COLUMN if is_secondary or (cell.startswith("#") and name == UNKNOWN_COLUMN) else name
        )
    return columns


def is_manifest_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` has the required columns and is not the header of a flow table, which may too."""
    return _REQUIRED_COLUMNS.issubset(resolve_columns(cells)) and not detect_dialect(cells)
