"""The NSL-KDD format: connection records without a header, which share no column with flow tables."""

import polars as pl

from common.class_labels import BENIGN, normalize_label

FIELDS = """
    duration protocol_type service flag src_bytes dst_bytes land wrong_fragment urgent hot num_failed_logins logged_in
    num_compromised root_shell su_attempted num_root num_file_creations num_shells num_access_files num_outbound_cmds
    is_host_login is_guest_login count srv_count serror_rate srv_serror_rate rerror_rate srv_rerror_rate same_srv_rate
    diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count dst_host_same_srv_rate dst_host_diff_srv_rate
    dst_host_same_src_port_rate dst_host_srv_diff_host_rate dst_host_serror_rate dst_host_srv_serror_rate
    dst_host_rerror_rate dst_host_srv_rerror_rate label difficulty
""".split()  # noqa: SIM905

CATEGORICAL_VALUES = {
    "protocol_type": "icmp tcp udp",
    "flag": "oth rej rsto rstos0 rstr s0 s1 s2 s3 sf sh",
    "service": """
        aol auth bgp courier csnet_ns ctf daytime discard domain domain_u echo eco_i ecr_i efs exec finger ftp ftp_data
        gopher harvest hostnames http http_2784 http_443 http_8001 imap4 irc iso_tsap klogin kshell ldap link login mtp
        name netbios_dgm netbios_ns netbios_ssn netstat nnsp nntp ntp_u other pm_dump pop_2 pop_3 printer private red_i
        remote_job rje shell smtp sql_net ssh sunrpc supdup systat telnet tftp_u tim_i time urh_i urp_i uucp uucp_path
        vmnet whois x11 z39_50
    """,
}
NUMERIC_FIELDS = tuple(field for field in FIELDS[:41] if field not in CATEGORICAL_VALUES)

# A model's inputs: the numeric fields, and one-hot encodings of the others, which are null for an unknown category.
INPUT_COLUMNS = {name: pl.col(name) for name in NUMERIC_FIELDS} | {
    f"{field}_{category}": pl.col(field).cast(pl.Enum(categories.split()), strict=False) == category
    for field, categories in CATEGORICAL_VALUES.items()
    for category in categories.split()
}

_ATTACKS_BY_CLASS = {
    "dos": "apache2 back land mailbomb neptune pod processtable smurf teardrop udpstorm",
    "probe": "ipsweep mscan nmap portsweep saint satan",
    "r2l": """ftp_write guess_passwd imap multihop named phf sendmail snmpgetattack snmpguess spy warezclient
              warezmaster worm xlock xsnoop""",
    "u2r": "buffer_overflow httptunnel loadmodule perl ps rootkit sqlattack xterm",
}
_CLASS_BY_ATTACK = {attack: name for name, attacks in _ATTACKS_BY_CLASS.items() for attack in attacks.split()}
CLASSES = (BENIGN, *_ATTACKS_BY_CLASS)


def is_record(cells: list[str]) -> bool:
    """Return whether `cells` is an NSL-KDD record.

    One valid categorical field suffices, so that a first record with an error in the other is not skipped as preamble.
    """
    return 41 <= len(cells) <= len(FIELDS) and any(
        cells[FIELDS.index(field)].strip().lower() in CATEGORICAL_VALUES[field].split()
        for field in ("protocol_type", "flag")
    )


def normalize_attack_label(label: str) -> str | None:
    """Map the name of an attack to its class in `CLASSES`. An unknown name is its own class."""
    name = normalize_label(label)
    return _CLASS_BY_ATTACK.get(name or "", name)
