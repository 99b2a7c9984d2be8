"""Which alerts an incident's signature matches."""

import numpy as np

from agent.suppression.signature import FlowMatchKeys, IncidentSignature
from common.detection.observations import CLOSED, ESTABLISHED, NEW_FLOW, OBSERVATION
from common.packets.records import SECOND_US, TCP


def make_connections(sources, seconds, ports=80):
    """One observation for each of `sources`, spread evenly over `seconds`."""
    observations = np.zeros(len(sources), OBSERVATION)
    observations["src_lo"], observations["dst_lo"], observations["dst_port"], observations["protocol"] = (
        sources,
        9999,
        ports,
        TCP,
    )
    observations["state_flags"], observations["sent_packets"] = NEW_FLOW | ESTABLISHED, 5
    observations["clock"] = np.linspace(0, seconds * SECOND_US, len(sources))
    return observations


def build_signature(observations):
    return IncidentSignature.from_json(
        IncidentSignature.create_empty().merge_observations(["dos"], observations).to_json()
    )


def matches_alert(signature, observations):
    return signature.matches_alert(observations, FlowMatchKeys.from_flows(observations), is_scan=False)


def test_signature_of_many_clients_rejects_one_heavy_client():
    signature = build_signature(make_connections(np.arange(4000) % 400, 60))
    assert matches_alert(signature, make_connections(np.arange(8000) % 400, 60))
    assert not matches_alert(signature, make_connections(np.full(500, 7), 60))


def test_signature_of_burst_matches_sustained_rate_only_if_extrapolated():
    burst, sustained = build_signature(make_connections(np.ones(60), 30)), make_connections(np.ones(1600), 800)
    assert not matches_alert(burst, sustained)
    assert matches_alert(burst.extrapolate_rate(30 * SECOND_US), sustained)


def test_signature_of_short_connections_rejects_long_lived_ones():
    short_lived, long_lived = make_connections(np.ones(200), 60), make_connections(np.ones(200), 60)
    long_lived["last_seen"] = 10 * SECOND_US
    assert (
        matches_alert(build_signature(short_lived), long_lived),
        matches_alert(build_signature(long_lived), long_lived),
    ) == (False, True)


def make_logins(count, request_bytes, response_bytes, exchange_count):
    observations = make_connections(np.ones(count), 60, ports=22)
    observations["request_bytes"], observations["response_bytes"], observations["exchange_count"] = (
        request_bytes,
        response_bytes,
        exchange_count,
    )
    observations["state_flags"] |= CLOSED
    return observations


def test_signature_of_logins_rejects_password_guesses():
    jobs, guesses = make_logins(40, 3500, 2900, 17), make_logins(6, 2000, 2100, 6)
    assert matches_alert(build_signature(jobs), make_logins(60, 3900, 2700, 19))
    assert not matches_alert(build_signature(jobs), guesses)
    assert not matches_alert(build_signature(jobs), np.concatenate([jobs, guesses]))


def test_signature_rejects_rare_size_that_becomes_frequent():
    mostly_jobs = np.concatenate([make_logins(40, 3500, 2900, 17), make_logins(1, 2000, 2100, 6)])
    assert matches_alert(build_signature(mostly_jobs), mostly_jobs)
    assert not matches_alert(build_signature(mostly_jobs), make_logins(20, 2000, 2100, 6))


def test_signature_generalizes_ephemeral_ports_but_not_fixed_port():
    passive_ftp = build_signature(make_connections(np.ones(50), 30, ports=40000 + np.arange(50)))
    assert matches_alert(passive_ftp, make_connections(np.ones(50), 30, ports=50000 + np.arange(50)))
    assert not matches_alert(passive_ftp, make_connections(np.ones(50), 30, ports=22))
    assert not matches_alert(
        build_signature(make_connections(np.ones(50), 30, ports=47808)), make_connections(np.ones(50), 30, ports=44818)
    )
