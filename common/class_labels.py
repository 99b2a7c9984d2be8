"""Class names, and the normalization of each dataset's labels to them."""

import re
import unicodedata
from collections.abc import Sequence

from common.errors import ConfigError

BENIGN = "benign"
MAX_CLASS_NAME_LENGTH = 64
# The classes of the aggregate detector, in the order of its outputs. The flow classifier's pre-trained output for one
# of these has too many false positives to raise an incident alone. Federated training under the same name therefore
# uses a second output, whose name ends in FEDERATED_SUFFIX. No label normalizes to such a name.
BUILTIN_ATTACK_CLASSES = ("portscan", "ddos", "dos", "bruteforce")
FEDERATED_SUFFIX = "+"

# Tried in order, as full matches of a label's lowercase words joined by single spaces. None means unlabeled.
_LABEL_PATTERNS: dict[str | None, str] = {
    # An "Attempted" flow of the corrected CICIDS2017 belongs to an attack but carries no attack payload.
    None: r"|no ?label|need ?manual ?label|unlabell?ed|nan|null|none|n a|.* attempted",
    BENIGN: r"benign|normal",
    "portscan": r"(infiltration )?(nmap )?port ?scan",
    "webattack": r"web ?attacks?( .*)?|brute force (web|xss)|sql injection|xss",
    "ddos": r"(web)?ddos|drdos .*|ddos( attacks?)? (hoic|loi[ct]( http| udp)?)"
    r"|syn|udp( ?lag)?|tftp|portmap|ldap|mssql|netbios",
    "dos": r"dos|dos( attacks?)? (hulk|golden ?eye|slowloris|slowhttptest)",
    "bruteforce": r"((ftp|ssh) )?(patator|brute ?force)",
    "botnet": r"bot|botnet( ares)?",
    "infiltration": r"infilte?ration( .*)?",
}
# CICIDS2017's web attack labels contain a Windows-1252 dash, which copies have replaced or double-encoded.
_CORRUPT_DASH = re.compile(r"\s*(?:ï¿½|â€“|Â?\x96|[\ufffd–—])+\s*|\s+\?+\s+")


def sanitize_label(label: str) -> str:
    """Return `label` with its spelling intact, but without extra whitespace, control characters or corrupt dashes."""
    characters = unicodedata.normalize("NFKC", _CORRUPT_DASH.sub(" - ", " ".join(label.split())))
    return " ".join("".join(character if character.isprintable() else " " for character in characters).split())


def get_output_label(output: str) -> str:
    """Return the class that the model output named `output` predicts."""
    return output.removesuffix(FEDERATED_SUFFIX)


def map_labels_to_outputs(classes: Sequence[str]) -> dict[str, int]:
    """Map each label to its index in `classes`. A class with two outputs maps to the later one."""
    return {label: index for index, name in enumerate(classes) for label in (name, get_output_label(name))}


def normalize_label(label: str) -> str | None:
    """Return the class of a dataset's `label`, or None if it means unlabeled. An unknown label is its own class."""
    words = re.findall(r"[^\W_]+", sanitize_label(label).casefold())
    for name, pattern in _LABEL_PATTERNS.items():
        if re.fullmatch(pattern, " ".join(words)):
            return name
    return _slugify(label)


def parse_class_name(raw_name: str) -> str:
    """Parse a class name that a user entered. Unlike `normalize_label`, this applies no dataset-specific patterns.

    Letter case is ignored, and so are separators in the name of a built-in class: "Port scan" is `portscan`.
    """
    name = _slugify(raw_name)
    if not name or len(name) > MAX_CLASS_NAME_LENGTH:
        raise ConfigError(
            f"{raw_name!r} cannot be the name of a class; use up to {MAX_CLASS_NAME_LENGTH} letters and digits"
        )
    compact_name = re.sub(r"[_-]", "", name)
    return compact_name if compact_name in _LABEL_PATTERNS else name


def _slugify(label: str) -> str:
    return re.sub(r"[^\w-]+", "_", sanitize_label(label).casefold()).strip("_-")
